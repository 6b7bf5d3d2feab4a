"""A Hugging Face sequence classifier as a reward. torch is imported only once the model is needed."""

import math
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

from tetherlm.errors import InputError
from tetherlm.files import expand_home
from tetherlm.rewards.reward import Reward, RewardBatch, RewardLog
from tetherlm.text import first_line

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_TOKENS_PER_PASS_ON_CPU, _TOKENS_PER_PASS_ON_GPU = 1024, 4096
_WIDTH_STEP = 16
# The classifier's tokenizer may cut a text finer than the trained model's does.
_TOKENS_PER_POLICY_TOKEN = 4
# Kernels' scratch space and caches, and the library code that a first pass pages in.
_FIXED_BYTES = 128 * 2**20


class Classifier(Reward):
    """`MODEL:LABEL` is that label's probability for the completion; `MODEL` scores prompt and completion."""

    def __init__(self, argument: str, max_completion_length: int, trust_remote_code: bool) -> None:
        super().__init__("classifier", f"classifier:{argument}")
        has_label = ":" in argument and not Path(argument).is_dir()
        self._source, self._class = argument.rsplit(":", 1) if has_label else (argument, "")
        if not self._source or (has_label and not self._class):
            raise InputError(f"The reward {self.label!r} is incomplete. Write classifier:MODEL[:LABEL].")
        self._trust_remote_code = trust_remote_code
        self._max_completion_length = max_completion_length
        self._model: PreTrainedModel = None

    def prepare(self, device: str) -> None:
        if self._model is None:
            self._model = self._load(device)
        self._model.to(device)
        self._tokens_per_pass = _TOKENS_PER_PASS_ON_CPU if device == "cpu" else _TOKENS_PER_PASS_ON_GPU
        # Weights are mapped from their file. Until they are read, they do not count as memory in use.
        for weight in self._model.parameters():
            weight.sum()

    def working_bytes(self, longest_prompt: int | None) -> int:
        """Counts one layer's tensors in the largest pass twice, since allocators keep what was freed."""
        prompt = 0 if self._class else self._limit if longest_prompt is None else longest_prompt
        length = min(self._limit, _TOKENS_PER_POLICY_TOKEN * (prompt + self._max_completion_length))
        config = self._model.config.get_text_config()
        widths = [
            max(weight.shape[-2:])
            for module in self._model.modules()
            if "Embedding" not in type(module).__name__
            for weight in module.parameters(recurse=False)
            if weight.dim() > 1
        ]
        experts = getattr(config, "num_experts_per_tok", None) or 1
        hidden = self._model.get_input_embeddings().weight.shape[1]
        activations = (8 * hidden + 3 * max(widths) * experts) * self._model.dtype.itemsize
        # Fused attention holds only a mask. The plain kind holds each head's scores, in several copies.
        heads = 3 * getattr(config, "num_attention_heads", 1) if config._attn_implementation == "eager" else 0
        return _FIXED_BYTES + 2 * max(length, self._tokens_per_pass) * (
            activations + 4 * length * (1 + heads)
        )

    def __call__(self, batch: RewardBatch, log: RewardLog) -> list[float | InputError]:
        texts = [self._encode(*pair) for pair in zip(batch.prompts, batch.replies(), strict=True)]
        rows = [part for parts in texts for part in parts]
        scores: dict[int, float] = {}
        for chunk in self._chunks(rows):
            scores.update(zip(chunk, self._score([rows[index] for index in chunk]), strict=True))
        in_order = (scores[index] for index in range(len(rows)))
        return [self._combined(parts, list(islice(in_order, len(parts)))) for parts in texts]

    def _load(self, device: str) -> "PreTrainedModel":
        from transformers import AutoModelForSequenceClassification, AutoTokenizer

        source = str(expand_home(self._source)) if self._source.startswith("~") else self._source
        try:
            model, report = AutoModelForSequenceClassification.from_pretrained(
                source,
                dtype="float32" if device == "cpu" else "auto",
                use_safetensors=True,
                use_kernels=False,  # They are code from the Hub.
                output_loading_info=True,
                trust_remote_code=self._trust_remote_code,
            )
            self._tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=self._trust_remote_code)
        except Exception as error:
            reason = first_line(error)
            raise InputError(
                f"The reward {self.label!r} cannot load {self._source!r}. Give the name or folder of a "
                f"sequence classifier saved as safetensors. ({reason})"
            ) from error
        if report["missing_keys"]:
            raise InputError(
                f"The reward {self.label!r} would be random: {self._source!r} has no weights for "
                f"{min(report['missing_keys'])}. Use a model that was trained as a sequence classifier."
            )
        self._output = self._find_output(model.config.id2label)
        config = model.config.get_text_config()
        config.use_cache = False  # A decoder would keep every layer's keys and values.
        self._pad_id = getattr(config, "pad_token_id", None)
        self._limit = min(
            self._tokenizer.model_max_length, getattr(config, "max_position_embeddings", None) or 2**31
        )
        return model.eval().requires_grad_(False)

    def _find_output(self, labels: dict[int, str]) -> int:
        choices = ", ".join(labels.values())
        if not self._class:
            if len(labels) == 1:
                return 0
            raise InputError(f"The reward {self.label!r} needs a label. Add :LABEL, one of {choices}.")
        exact = [index for index, label in labels.items() if label == self._class]
        found = exact or [index for index, label in labels.items() if label.lower() == self._class.lower()]
        if not found:
            raise InputError(f"The reward {self.label!r} names no label of its model. Use one of {choices}.")
        return found[0]

    def _encode(self, prompt: Any, completion: str) -> list[list[int]]:
        """The text's ids, in as many parts as the model's context calls for."""
        tokenizer = self._tokenizer
        text, add_specials = (completion, True) if self._class else self._dialogue(prompt, completion)
        ids = tokenizer(text, add_special_tokens=add_specials, verbose=False)["input_ids"]
        if len(ids) > self._limit:
            options = {"truncation": True, "max_length": self._limit, "return_overflowing_tokens": True}
            return tokenizer(text, add_special_tokens=add_specials, **options)["input_ids"]
        # A model cannot run on no tokens, so an empty text is read as its end token.
        return [ids or [tokenizer.eos_token_id or 0]]

    def _combined(self, parts: list[list[int]], scores: list[float]) -> float | InputError:
        """A label's probability is the mean over a long text's parts. A reward model must read it whole."""
        if len(parts) > 1 and not self._class:
            return InputError(
                f"With its prompt, that is over the {self._limit:,} tokens that this reward model reads. "
                "Lower --max-completion-length, shorten the prompts"
            )
        return fmean(scores, weights=list(map(len, parts)))

    def _dialogue(self, prompt: Any, completion: str) -> tuple[str, bool]:
        """Returns a reward model's input, and whether it still lacks the tokenizer's special tokens."""
        tokenizer = self._tokenizer
        if isinstance(prompt, str):
            return prompt + completion, not (tokenizer.bos_token and prompt.startswith(tokenizer.bos_token))
        messages = [*prompt, {"role": "assistant", "content": completion}]
        if tokenizer.chat_template:
            return tokenizer.apply_chat_template(messages, tokenize=False), False
        return "\n".join(message["content"] for message in messages), True

    def _chunks(self, rows: list[list[int]]) -> Iterator[list[int]]:
        """Yields row numbers in batches of similar length. A model with no pad id takes one row at a time."""
        order = sorted(range(len(rows)), key=lambda index: -len(rows[index]))
        while order:
            size = 1 if self._pad_id is None else max(1, self._tokens_per_pass // self._width(rows[order[0]]))
            yield order[:size]
            order = order[size:]

    def _width(self, longest: list[int]) -> int:
        """Rounds the length up, since a CPU's kernels keep memory for each shape that they have seen."""
        step = 1 if self._pad_id is None else _WIDTH_STEP
        return min(self._limit, math.ceil(len(longest) / step) * step)

    def _score(self, rows: list[list[int]]) -> list[float]:
        import torch

        width, device = self._width(max(rows, key=len)), self._model.device
        ids = torch.tensor([row + [self._pad_id] * (width - len(row)) for row in rows], device=device)
        mask = torch.tensor([[1] * len(row) + [0] * (width - len(row)) for row in rows], device=device)
        with torch.inference_mode():
            scores = self._model(input_ids=ids, attention_mask=mask).logits.float()
        if self._class:
            multi_label = self._model.config.problem_type == "multi_label_classification"
            scores = scores.sigmoid() if multi_label or scores.shape[1] == 1 else scores.softmax(-1)
        return scores[:, self._output].tolist()
