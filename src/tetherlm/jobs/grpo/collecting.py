"""A step's groups: each process plays and rewards its share of the prompts, and all get every group."""

import math
import time
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from tetherlm.distributed.world import World
from tetherlm.episodes.groups import Group, mean_of
from tetherlm.episodes.rewarding import TrainerState, reward_groups
from tetherlm.episodes.runner import EpisodeRunner, Round
from tetherlm.prompts.prompt_set import PromptSet
from tetherlm.rewards.reward_set import RewardSet

_PHASES = ("rollout_seconds", "waiting_seconds", "reward_seconds")


class Collected(NamedTuple):
    """`metrics` are of the playing itself, and `logged` is what the rewards gave to `log_metric`."""

    groups: list[Group]
    metrics: dict[str, float | None]
    logged: dict[str, float]
    # Since the run began, over all epochs.
    prompts_drawn: int


class _Share(NamedTuple):
    groups: list[Group]
    logged: dict[str, float]
    seconds: tuple[float, float, float]


@dataclass(frozen=True)
class Collector:
    """With `extra_draws`, groups whose rewards tie are replaced by those of the next prompts."""

    prompts: PromptSet
    player: EpisodeRunner
    judge: RewardSet
    world: World
    seed: int
    prompts_per_step: int
    extra_draws: int

    @property
    def rollouts_an_epoch(self) -> int:
        return math.ceil(len(self.prompts) / self.prompts_per_step)

    def drawn_before(self, rollout_number: int) -> int:
        """If no group was ever replaced."""
        epoch, place = divmod(rollout_number, self.rollouts_an_epoch)
        return epoch * len(self.prompts) + place * self.prompts_per_step

    def collect(self, round: Round, drawn: int, state: TrainerState) -> Collected:
        """From the prompt after the first `drawn`. A draw stops at an epoch's end."""
        groups: list[Group] = []
        draws: list[list[_Share]] = []
        tied: list[Group] = []
        while not draws or (tied and len(draws) <= self.extra_draws):
            # A row may come again in the next epoch, and must then get other random numbers.
            this = round._replace(stream=(*round.stream, "again", len(draws))) if draws else round
            draws.append(self._draw(drawn, len(tied) or self.prompts_per_step, this, state))
            new = [group for share in draws[-1] for group in share.groups]
            groups, drawn = (
                [one for one in groups if not any(one is old for old in tied[: len(new)])] + new,
                drawn + len(new),
            )
            tied = [group for group in groups if group.is_tied]

        seconds = [
            sum(max(share.seconds[phase] for share in draw) for draw in draws)
            for phase in range(len(_PHASES))
        ]
        metrics: dict[str, float | None] = dict(zip(_PHASES, seconds, strict=True))
        if not self.player.rules.turns:
            del metrics["waiting_seconds"]
        if self.extra_draws:
            every = [group for draw in draws for share in draw for group in share.groups]
            metrics["replaced_groups"] = len(every) - len(groups)
            metrics["drawn_reward"] = mean_of(one.total for group in every for one in group.rewards)
        logged = [share.logged for draw in draws for share in draw]
        means = {name: fmean(one[name] for one in logged if name in one) for each in logged for name in each}
        return Collected(groups, metrics, means, drawn)

    def _draw(self, drawn: int, count: int, round: Round, state: TrainerState) -> list[_Share]:
        epoch, start = divmod(drawn, len(self.prompts))

        def own_share() -> _Share:
            prompts = self.world.share(self.prompts.batch(count, seed=self.seed, epoch=epoch, start=start))
            if not prompts:
                return _Share([], {}, (0.0, 0.0, 0.0))
            started = time.perf_counter()
            with self.player.playing(prompts, round) as played:
                played_at = time.perf_counter()
                groups, logged = reward_groups(
                    self.judge, self.player.rules.codec, prompts, played, round, state
                )
            return _Share(
                groups, logged, (played_at - started, played.waiting_seconds, time.perf_counter() - played_at)
            )

        return self.world.gather(own_share)
