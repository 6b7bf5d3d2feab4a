"""The plain path's runners. They keep no cache between turns."""

import copy
from collections import defaultdict

import torch
from torch import Tensor
from transformers import Cache, GenerationConfig, LogitsProcessorList, StoppingCriteriaList
from transformers.utils import ModelOutput

from tetherlm.models.forward.hook import ForwardPass
from tetherlm.models.forward.language_model import LanguageModel
from tetherlm.ops.tree import Ids
from tetherlm.rollout.generation import Generation, sample_next
from tetherlm.rollout.scheduler import Slot


class NgramRunner:
    """An n-gram model needs only each episode's last few tokens."""

    def __init__(self, model: LanguageModel) -> None:
        self._model = model

    def advance(self, running: list[Slot]) -> None:
        ngram, generations = self._model.stock, [slot.generation for slot in running]
        last, start = slice(-ngram.config.context, None), [ngram.config.eos_token_id] * ngram.config.context
        windows = [[*start, *one.prompt[last], *one.ids[last]][last] for one in generations]
        hidden = ngram.hidden(torch.tensor(windows, device=self._model.device))
        sample_next(self._model, self._model.raw_logits(hidden), generations)


class StockRunner:
    """`generate` runs the model and its cache for a whole turn, and we choose the tokens."""

    def __init__(self, model: LanguageModel) -> None:
        self._model = model

    def advance(self, running: list[Slot]) -> None:
        config, every = self._model.config, [slot.generation for slot in running]
        longest = max(len(one.prompt) + one.sampling.max_length for one in every)
        # From `floor_scale` tokens on, Llama 4 scales a query by its index in the row, which counts padding.
        counts_padding = getattr(config, "attn_temperature_tuning", False) and longest >= config.floor_scale
        pads = self._model.route.pads and not counts_padding
        batches = defaultdict(list)
        for generation in every:
            batches[0 if pads else len(generation.prompt) + len(generation.ids)].append(generation)
        for generations in batches.values():
            self._sample_turn(generations)

    def _sample_turn(self, generations: list[Generation]) -> None:
        model, contexts = self._model, [(*one.prompt, *one.ids) for one in generations]
        ids, mask = self._left_padded(contexts)

        def our_choice(_: Tensor, logits: Tensor) -> Tensor:
            tokens = sample_next(model, logits, generations)
            return torch.full_like(logits, -torch.inf).scatter_(1, tokens[:, None], 0)

        def stopped(*_: object, **__: object) -> Tensor:
            return torch.tensor([one.stop is not None for one in generations], device=model.device)

        # Rows that have stopped run on, and must not pass the last position that any row is allowed.
        allowed = max(len(one.prompt) + one.sampling.max_length for one in generations) - ids.shape[1]
        self._generate(
            ids,
            mask,
            min(allowed, max(generation.tokens_left for generation in generations)),
            logits_processor=LogitsProcessorList([our_choice]),
            stopping_criteria=StoppingCriteriaList([stopped]),
            **self._shared_prefill(contexts),
        )

    def _shared_prefill(self, contexts: list[Ids]) -> dict[str, Cache]:
        """For `generate`: the cache of each context but for its last token. Equal ones are computed once."""
        route, rows = self._model.route, {context: row for row, context in enumerate(dict.fromkeys(contexts))}
        if (
            not (route.shares_prefill and route.stock_cache)
            or len(rows) == len(contexts)
            or min(map(len, rows)) < 2
        ):
            return {}
        ids, mask = self._left_padded([context[:-1] for context in rows])
        output = self._generate(ids, mask, 1)
        keyword = "cache" if "cache" in output else "past_key_values"  # It depends on transformers' version.
        output[keyword].reorder_cache(
            torch.tensor([rows[context] for context in contexts], device=ids.device)
        )
        return {keyword: output[keyword]}

    def _left_padded(self, contexts: list[Ids]) -> tuple[Tensor, Tensor]:
        width = max(map(len, contexts))
        ids = torch.tensor([(0,) * (width - len(context)) + context for context in contexts])
        mask = torch.arange(width) >= torch.tensor([[width - len(context)] for context in contexts])
        return ids.to(self._model.device), mask.long().to(self._model.device)

    def _generate(self, ids: Tensor, mask: Tensor, tokens: int, **options: object) -> ModelOutput:
        """Runs `generate` without the model's own settings, such as a repetition penalty."""
        # A shallow copy shares the layers, and leaves those settings in place for other threads.
        stock = copy.copy(self._model.stock)
        stock.generation_config = GenerationConfig(
            max_new_tokens=tokens,
            pad_token_id=0,
            use_cache=self._model.route.stock_cache,
            return_dict_in_generate=True,
        )
        with ForwardPass(None).running():
            return stock.generate(ids, attention_mask=mask, **options)
