"""How tokens are chosen. Nothing in the model's own generation config takes part."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from tetherlm.chat.text_codec import TextCodec
from tetherlm.models.forward.language_model import LanguageModel
from tetherlm.ops.logits import LogitTransform
from tetherlm.ops.sampling import keep_likeliest


@dataclass(frozen=True)
class SamplingParams:
    """`max_length` covers a whole completion. `stops` sees a turn's tokens so far, and may end it there."""

    max_length: int
    end_ids: tuple[int, ...]
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    stops: Callable[[Sequence[int]], bool] | None = None

    def chooses_like(self, other: "SamplingParams") -> bool:
        """Whether the two can be sampled in one batch."""
        return (self.temperature, self.top_k, self.top_p) == (other.temperature, other.top_k, other.top_p)

    def choose(
        self, model: LanguageModel, raw: Tensor, keys: Tensor, places: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Tokens and log-probs `(B,)`, for these places in their completions. Temperature 0 is greedy."""
        transform = model.transform(self.temperature or 1.0)
        if self.temperature == 0:
            logps, tokens = transform(raw).log_softmax(1).max(1)
            return tokens, logps
        if self.top_k or self.top_p < 1:
            raw, transform = keep_likeliest(transform(raw), self.top_k, self.top_p), LogitTransform()
        return model.route.backend.sample(raw, keys, places, transform)


@dataclass(frozen=True)
class StopStrings:
    """True once a turn's text holds one. It is asked after every token, so it reads only the last few."""

    strings: tuple[str, ...]
    codec: TextCodec

    def __call__(self, turn: Sequence[int]) -> bool:
        text = self.codec.decode(turn[-self._tokens :], skip_special_tokens=False)
        return any(string in text for string in self.strings)

    @cached_property
    def _tokens(self) -> int:
        return max(len(string.encode()) for string in self.strings) + 1
