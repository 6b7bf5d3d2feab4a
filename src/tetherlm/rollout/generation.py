"""A completion while it is being sampled."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import torch
from torch import Tensor

from tetherlm.errors import RunError
from tetherlm.models.forward.language_model import LanguageModel
from tetherlm.ops.episode import Episode
from tetherlm.ops.sampling import shifted_key
from tetherlm.ops.tree import Ids
from tetherlm.rollout.sampling import SamplingParams

# At an end token, where `SamplingParams.stops` said so, or at the length limit.
Stop = Literal["end", "asked", "length"]


@dataclass(eq=False)
class Generation:
    """`key` (`ops.sampling.sample_key`) seeds its random numbers. `logps` are of the sampled tokens."""

    prompt: Ids
    key: int
    sampling: SamplingParams
    ids: list[int] = field(default_factory=list)
    mask: list[bool] = field(default_factory=list)
    logps: list[float] = field(default_factory=list)
    turn_start: int = 0
    stop: Stop | None = None

    @property
    def turn(self) -> list[int]:
        """The tokens sampled since the start, or since tokens were last given."""
        return self.ids[self.turn_start :]

    @property
    def tokens_left(self) -> int:
        return self.sampling.max_length - len(self.ids)

    @property
    def episode(self) -> Episode:
        return Episode(self.prompt, self.ids, self.mask, self.logps)

    def add_sampled(self, token: int, logp: float) -> None:
        """A batch may run on past this episode's stop. Those tokens are dropped."""
        if self.stop:
            return
        if not logp > -math.inf:
            raise RunError(
                "The model's logits are not finite. Try --dtype float32, or a lower learning rate."
            )
        self.ids.append(token)
        self.mask.append(True)
        self.logps.append(logp)
        if token in self.sampling.end_ids:
            self.stop = "end"
        elif self.sampling.stops and self.sampling.stops(self.turn):
            self.stop = "asked"
        elif not self.tokens_left:
            self.stop = "length"

    def add_given(self, tokens: Sequence[int]) -> None:
        assert self.stop and len(tokens) <= self.tokens_left
        self.ids += tokens
        self.mask += [False] * len(tokens)
        self.turn_start, self.stop = len(self.ids), None if self.tokens_left else "length"

    def take_over(self, earlier: "Generation", room: int) -> bool:
        """Becomes the next turn of `earlier`, if the prompt continues that and all fits in `room` tokens.

        It samples the same tokens either way.
        """
        given = list(self.prompt[len(earlier.prompt) :])
        max_length = len(given) + self.sampling.max_length
        continues = given[: len(earlier.ids)] == earlier.ids
        if not (continues and max_length <= room and self.prompt[: len(earlier.prompt)] == earlier.prompt):
            return False
        self.prompt, self.ids, self.mask = earlier.prompt, given, [False] * len(given)
        self.key, self.turn_start = shifted_key(self.key, len(given)), len(given)
        self.sampling = replace(self.sampling, max_length=max_length)
        return True


def sample_next(model: LanguageModel, raw: Tensor, episodes: Sequence[Generation]) -> Tensor:
    """Adds a token to each episode, from its row of `raw` logits, and returns those tokens."""
    keys, places = torch.tensor([(one.key, len(one.ids)) for one in episodes], device=raw.device).T
    tokens, logps = episodes[0].sampling.choose(model, raw, keys, places)
    for generation, token, logp in zip(episodes, tokens.tolist(), logps.tolist(), strict=True):
        generation.add_sampled(token, logp)
    return tokens
