"""The learner: episodes and a loss in, one optimizer step out."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Generic, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from tetherlm.distributed.world import World
from tetherlm.memory.plan import Plan
from tetherlm.memory.planner import Planner
from tetherlm.models.forward.language_model import LanguageModel, TokenScores
from tetherlm.ops.episode import Episode
from tetherlm.trainer.micro_batches import MicroBatch, least_sharing, micro_batches
from tetherlm.trainer.optimizer import Optimizer, Schedule

Report = TypeVar("Report", covariant=True)


@dataclass(frozen=True)
class Passes:
    """This process's micro-batches for one step."""

    episodes: Sequence[Episode]
    batches: list[MicroBatch]
    temperature: float
    plan: Plan

    def scores(
        self, model: LanguageModel, batches: Sequence[MicroBatch]
    ) -> Iterator[tuple[MicroBatch, TokenScores]]:
        for batch in batches:
            episodes = [self.episodes[index] for index in batch.members]
            checkpointing = batch.tokens > self.plan.checkpoint_above
            yield (
                batch,
                model.score(
                    episodes,
                    self.temperature,
                    self.plan.head_tile,
                    checkpointing,
                    self.plan.keeps_logits and not checkpointing,
                ),
            )


class Loss(Protocol[Report]):
    """A sum over a step's episodes, so that micro-batches and processes simply add up."""

    @property
    def temperature(self) -> float: ...

    def begin(self, passes: Passes) -> None:
        """Makes the passes without gradients that it needs first. A retry calls this again."""

    def has_gradient(self, index: int) -> bool:
        """An episode without one is still scored, but gets no backward pass."""

    def __call__(self, batch: MicroBatch, scores: TokenScores) -> Tensor: ...

    def report(self) -> Report:
        """What this process found out, for the job."""


class Share(NamedTuple, Generic[Report]):
    """One process's part of a step."""

    loss: float
    computed_tokens: int
    report: Report


class Update(NamedTuple, Generic[Report]):
    loss: float
    grad_norm: float
    learning_rate: float
    computed_tokens: int
    reports: list[Report]

    @property
    def metrics(self) -> dict[str, float]:
        return {
            "loss": self.loss,
            "grad_norm": self.grad_norm,
            "learning_rate": self.learning_rate,
            "computed_tokens": self.computed_tokens,
        }


@dataclass(frozen=True)
class Learner:
    """Owns the micro-batches, the precision and the processes. Every process passes it the whole step."""

    model: LanguageModel
    optimizer: Optimizer
    schedule: Schedule
    planner: Planner
    world: World
    # Another model that scores the same micro-batches.
    reference: LanguageModel | None = None

    @contextmanager
    def sampling(self) -> Iterator[None]:
        """Rollouts go inside this, where a sharded model is gathered."""
        with self.model.lending():
            try:
                yield
            finally:
                if self.planner.machine.shards:
                    self.planner.release()  # CUDA graphs hold the gathered weights' addresses.

    def step(
        self, episodes: Sequence[Episode], groups: Sequence[Sequence[int]], loss: Loss[Report]
    ) -> Update[Report]:
        """`groups` index `episodes`. A group stays in one process, and in one pass if it fits."""
        return self.step_with(lambda plan: self._share(episodes, groups, loss, plan))

    def step_with(self, add_gradient: Callable[[Plan], Share[Report]]) -> Update[Report]:
        """For a model whose examples are no episodes. `add_gradient` runs this process's backward passes."""

        def from_zero(plan: Plan) -> Share[Report]:
            self.optimizer.zero_gradient()
            return add_gradient(plan)

        losses, tokens, reports = zip(*self._everywhere(from_zero), strict=True)
        norm, rate = (
            self.optimizer.finish_gradient(sum(losses)),
            self.schedule.rate(self.optimizer.steps or 0),
        )
        self.optimizer.step(rate)
        return Update(sum(losses), norm, rate, sum(tokens), list(reports))

    def measure(self, episodes: Sequence[Episode], loss: Loss[Report]) -> float:
        """The loss, with no step."""
        groups = [[index] for index in range(len(episodes))]
        return self.measure_with(lambda plan: self._share(episodes, groups, loss, plan))

    @torch.no_grad()
    def measure_with(self, share: Callable[[Plan], Share[Report]]) -> float:
        return sum(one.loss for one in self._everywhere(share))

    def _everywhere(self, share: Callable[[Plan], Share[Report]]) -> list[Share[Report]]:
        return self.world.gather(lambda: self.planner.within("update", share))

    def _share(
        self, episodes: Sequence[Episode], groups: Sequence[Sequence[int]], loss: Loss[Report], plan: Plan
    ) -> Share[Report]:
        def batches_of(has_gradient: bool) -> list[MicroBatch]:
            chosen = ([one for one in group if loss.has_gradient(one) == has_gradient] for group in own)
            return micro_batches(
                least_sharing(self.model, self.reference), episodes, list(filter(None, chosen)), plan
            )

        own = self.world.share(groups)
        trained, only_scored = batches_of(True), batches_of(False)
        passes, parts = Passes(episodes, trained + only_scored, loss.temperature, plan), []
        with torch.no_grad():
            loss.begin(passes)
            parts += [loss(*scored) for scored in passes.scores(self.model, only_scored)]
        for batch, scores in passes.scores(self.model, trained):
            part = loss(batch, scores)
            if part.requires_grad:
                part.backward()
            parts.append(part.detach())
        tokens = sum(
            self.model.computed_tokens([episodes[one] for one in batch.members]) for batch in passes.batches
        )
        return Share(sum(part.item() for part in parts), tokens, loss.report())


@dataclass(frozen=True)
class CrossEntropy:
    """The mean, over `tokens` marked tokens in all, of their negative log-probs."""

    tokens: int
    temperature: float = 1.0

    def begin(self, passes: Passes) -> None:
        pass

    def has_gradient(self, index: int) -> bool:
        return True

    def __call__(self, batch: MicroBatch, scores: TokenScores) -> Tensor:
        return -scores.logps.sum() / self.tokens

    def report(self) -> None:
        return None
