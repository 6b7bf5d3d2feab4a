"""Predicts the next token from the concatenated embeddings of the last few, with one hidden layer."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput

from tetherlm.errors import InputError

FORMAT_VERSION = 1


class NgramConfig(PreTrainedConfig):
    model_type = "tetherlm-ngram"

    def __init__(
        self,
        vocab_size: int = 2,
        context: int = 3,
        embedding_size: int = 64,
        hidden_size: int = 512,
        eos_token_id: int = 0,
        unknown_id: int | None = None,
        format_version: int = FORMAT_VERSION,
        **kwargs: Any,
    ) -> None:
        if format_version > FORMAT_VERSION:
            raise InputError(
                f"This n-gram model has format version {format_version}, and this tetherlm reads up to "
                f"version {FORMAT_VERSION}. Upgrade tetherlm."
            )
        self.vocab_size, self.context, self.format_version = vocab_size, context, format_version
        self.embedding_size, self.hidden_size = embedding_size, hidden_size
        self.eos_token_id, self.unknown_id = eos_token_id, unknown_id
        super().__init__(**kwargs)

    def to_diff_dict(self) -> dict[str, Any]:
        # Defaults are written too, so that a saved model does not depend on them.
        return self.to_dict()


class NgramModel(PreTrainedModel, GenerationMixin):
    config_class = NgramConfig

    def __init__(self, config: NgramConfig) -> None:
        super().__init__(config)
        self.embed_tokens = nn.Embedding(config.vocab_size, config.embedding_size)
        self.up = nn.Linear(config.context * config.embedding_size, config.hidden_size)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size)
        self.post_init()

    def hidden(self, windows: Tensor) -> Tensor:
        """`(..., hidden_size)` for ids `(..., context)`. Ids before an end token become end tokens."""
        end = self.config.eos_token_id
        earlier_document = (windows == end).flip(-1).cumsum(-1).flip(-1) > 0
        embedded = self.embed_tokens(windows.masked_fill(earlier_document, end)).flatten(-2)
        return self.up(embedded).relu()

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        logits_to_keep: int = 0,
        **_: Any,
    ) -> CausalLMOutput:
        """A text starts as a document does, after end tokens. Padding reads as end tokens."""
        end, context = self.config.eos_token_id, self.config.context
        if attention_mask is not None:
            input_ids = input_ids.masked_fill(attention_mask == 0, end)
        windows = functional.pad(input_ids, (context - 1, 0), value=end).unfold(1, context, 1)
        logits = self.lm_head(self.hidden(windows[:, -logits_to_keep:]))
        loss = None if labels is None else functional.cross_entropy(logits[:, :-1].mT.float(), labels[:, 1:])
        return CausalLMOutput(loss=loss, logits=logits)

    def prepare_inputs_for_generation(self, input_ids: Tensor, **kwargs: Any) -> dict[str, Any]:
        mask, last = kwargs.get("attention_mask"), slice(-self.config.context, None)
        mask = None if mask is None else mask[:, last]
        return {"input_ids": input_ids[:, last], "attention_mask": mask, "logits_to_keep": 1}

    @classmethod
    def _supports_default_dynamic_cache(cls) -> bool:
        return False

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        # transformers' own deviation of 0.02 suits deep residual networks, and stalls this one.
        if isinstance(module, nn.Linear):
            module.reset_parameters()
        elif isinstance(module, nn.Embedding):
            nn.init.normal_(module.weight, std=0.3)
