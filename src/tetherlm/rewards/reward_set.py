"""Calls a run's rewards on a batch, checks what they return, and sums them."""

import hashlib
import inspect
import logging
import threading
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import chain, count, product
from typing import Any, NamedTuple

from tetherlm.errors import InputError, RewardError
from tetherlm.rewards.answers import AnswerReward
from tetherlm.rewards.builtin import load_reward
from tetherlm.rewards.calling import Worker, await_all, call_here, in_background
from tetherlm.rewards.failure import USER_ERRORS, TimedOut, describe_exception, describe_value, user_line
from tetherlm.rewards.function import EnvironmentReward, UserFunction, shape_hint
from tetherlm.rewards.loading import LoadedFiles
from tetherlm.rewards.reward import Reward, RewardBatch, RewardLog
from tetherlm.rewards.tags import SpecialTokens
from tetherlm.rewards.values import as_list, as_number
from tetherlm.settings import TaskOptions
from tetherlm.text import excerpt

__all__ = ["RewardBatch", "RewardScores", "RewardSet", "SpecialTokens"]

logger = logging.getLogger(__name__)

# Anything larger is infinite in float32.
_LARGEST_REWARD = 3.4e38
# A gradient's norm is a sum of squares in float32, which much larger weights overflow.
_LARGEST_WEIGHT = 1e15


@dataclass(frozen=True)
class RewardScores:
    """Lists have one entry per completion, and None is unscored. `by_function` is before weighting."""

    total: list[float | None]
    by_function: dict[str, list[float | None]]
    metrics: dict[str, float]
    extras: dict[str, list[Any]]


class _Call(NamedTuple):
    """What a reward returned or raised for `part` of a batch, which starts at row `first`."""

    reward: int
    first: int
    part: RewardBatch
    outcome: Any
    log: RewardLog


class RewardSet:
    """The rewards of `options`. Making one checks their specs, and loads no model until `prepare`.

    `environment_rewards` are the environment classes that have `get_reward`. `files` are those that the
    job has run already, for its tools.
    """

    def __init__(
        self,
        options: TaskOptions,
        *,
        environment_rewards: Sequence[type] = (),
        files: LoadedFiles | None = None,
    ) -> None:
        files = {} if files is None else files
        self._rewards = [load_reward(spec, options, files) for spec in options.reward or ()]
        self._rewards += map(EnvironmentReward, dict.fromkeys(environment_rewards))
        # A row needs its answer only if no other reward could score it.
        answer_rewards = [reward for reward in self._rewards if isinstance(reward, AnswerReward)]
        for reward in answer_rewards:
            reward.requires_answer = len(answer_rewards) == len(self._rewards)
        weights = _checked(options.reward_weights or [])
        self._weights = weights + [1.0] * (len(self._rewards) - len(weights))
        self._has_environments = bool(environment_rewards or getattr(options, "environment_factory", None))
        self._timeout = options.reward_timeout
        self._concurrency, self._is_closed = options.reward_concurrency, False
        self._threads = threading.Semaphore(self._concurrency)
        self._plain = [
            index for index, one in enumerate(self._rewards) if not (one.is_built_in or one.is_async)
        ]
        self._skips_errors = options.on_reward_error == "skip"
        self._warned_of_tags = False
        self._failures: Counter[str] = Counter()
        self.names = _unique([reward.name for reward in self._rewards])
        self.are_built_in = all(reward.is_built_in for reward in self._rewards)
        self.labels = [reward.label for reward in self._rewards]
        digests = b"".join(hashlib.sha256(reward.code).digest() for reward in self._rewards)
        self.fingerprint = hashlib.sha256(digests).hexdigest()

    def prepare(self, device: str) -> None:
        for reward in self._rewards:
            reward.prepare(str(device))

    def close(self) -> None:
        """Ends the processes that the rewards started, and makes no more calls in the background."""
        self._is_closed = True
        for reward in self._rewards:
            reward.close()

    def working_bytes(self, longest_prompt: int | None = None) -> int:
        """Returns the most that built-in rewards allocate on the device while they run. Call `prepare` first.

        Without `longest_prompt`, in tokens, a reward model is taken to get texts as long as it can read.
        """
        return max((reward.working_bytes(longest_prompt) for reward in self._rewards), default=0)

    def check_columns(self, names: Collection[str]) -> None:
        """Call it once `check_row` has seen all of a prompt set's rows."""
        for reward in self._rewards:
            wants_environments = self._has_environments and isinstance(reward, UserFunction)
            reward.check_columns({*names, "environments"} if wants_environments else names)

    def check_row(self, columns: Mapping[str, Any], location: str) -> None:
        for reward in self._rewards:
            reward.check_row(columns, location)

    def __call__(self, batch: RewardBatch) -> RewardScores:
        """A row's total is the weighted sum of its scores; None if it has none, or a reward failed on it."""
        plain = self._plain if self._concurrency > 1 else []
        others = [index for index in range(len(self._rewards)) if index not in plain]
        return self._scores(batch, chain(self._in_threads(batch, plain), self._here(batch, others)))

    def deferred(self, batch: RewardBatch) -> Callable[[], RewardScores]:
        """Computes the built-in rewards, which may use the device. Any thread can then do the rest."""
        kinds = list(enumerate(self._rewards))
        built_in = list(self._here(batch, [index for index, one in kinds if one.is_built_in]))
        awaited = [index for index, one in kinds if one.is_async]
        return lambda: self._scores(
            batch, chain(built_in, self._in_threads(batch, self._plain), self._here(batch, awaited))
        )

    def _scores(self, batch: RewardBatch, calls: Iterable[_Call]) -> RewardScores:
        rows = len(batch.completions)
        if not self._rewards:
            return RewardScores([0.0] * rows, {}, {}, {})
        self._warn_of_lost_tags(batch)
        by_function: dict[str, list[float | None]] = {name: [None] * rows for name in self.names}
        log = RewardLog(rows)
        failed: set[int] = set()
        for index, first, part, outcome, own_log in calls if rows else ():
            name, end = self.names[index], first + len(part.completions)
            if problem := self._problem_with_call(outcome, own_log, end - first):
                where = f"{_span(part)}.{shape_hint(outcome, part)}"
                self._fail(name, f"{problem[0]} for {where}", problem[1], outcome)
                failed.update(range(first, end))
                continue
            log.merge(own_log, slice(first, end))
            by_function[name][first:end], bad_rows = self._numbers(index, outcome, part)
            failed.update(first + row for row in bad_rows)
        total = [
            None if row in failed else self._weighted_sum(values)
            for row, values in enumerate(zip(*by_function.values(), strict=True))
        ]
        return RewardScores(total, by_function, log.metrics(), log.extras)

    def _warn_of_lost_tags(self, batch: RewardBatch) -> None:
        for name, reward in zip(self.names, self._rewards, strict=True):
            if not self._warned_of_tags and (tag := reward.lost_tag(batch)):
                self._warned_of_tags = True
                logger.warning(
                    f"The reward {name!r} does not see special tokens such as {tag!r}, which the model "
                    "writes. To show them, turn skip_special_tokens off (--no-skip-special-tokens)."
                )

    def _here(self, batch: RewardBatch, indices: list[int]) -> Iterator[_Call]:
        """Calls these rewards on this thread: plain ones in turn, then async ones side by side."""
        rows = len(batch.completions)
        logs = [RewardLog(rows) for _ in self._rewards]
        awaitables = {}
        try:
            for index in indices:
                outcome = self._attempt(partial(_call, self._rewards[index], batch, logs[index]))
                if inspect.isawaitable(outcome):
                    awaitables[index] = outcome
                else:
                    yield _Call(index, 0, batch, outcome, logs[index])
        except BaseException:
            for coroutine in filter(inspect.iscoroutine, awaitables.values()):
                coroutine.close()
            raise
        if awaitables:
            outcomes = await_all(list(awaitables.values()), self._timeout)
            for index, outcome in zip(awaitables, outcomes, strict=True):
                yield _Call(index, 0, batch, self._attempt(partial(_listed, outcome, rows)), logs[index])

    def _in_threads(self, batch: RewardBatch, indices: list[int]) -> Iterator[_Call]:
        """At most `reward_concurrency` calls are under way, over all batches."""
        parts = map(batch.only, range(len(batch.completions))) if self._concurrency > 1 else [batch]
        started: deque[Future[_Call]] = deque()
        for (first, part), index in product(enumerate(parts), indices):
            self._threads.acquire()
            started.append(in_background(partial(self._call_in_thread, index, first, part)))
            started[-1].add_done_callback(lambda _: self._threads.release())
            # So that a failure ends the batch without all its other calls being made.
            while started and started[0].done():
                yield started.popleft().result()
        yield from (call.result() for call in started)

    def _call_in_thread(self, index: int, first: int, part: RewardBatch) -> _Call:
        if self._is_closed:
            raise RewardError("The run has stopped.")
        log = RewardLog(rows := len(part.completions))
        try:
            with closing(Worker(self._timeout)) as worker:
                outcome = _listed(worker.call(partial(_call, self._rewards[index], part, log)), rows)
        except USER_ERRORS as error:
            outcome = error
        return _Call(index, first, part, outcome, log)

    def _attempt(self, call: Callable[[], object]) -> object:
        try:
            return call_here(call, self._timeout)
        except USER_ERRORS as error:
            return error

    def _problem_with_call(self, outcome: object, log: RewardLog, rows: int) -> tuple[str, str] | None:
        """Returns what went wrong with the call as a whole, and the fix."""
        one_each = "Return a list with one number or None per completion"
        if isinstance(outcome, TimedOut):
            return f"timed out after {self._timeout:g} s{user_line(outcome)}", "Raise --reward-timeout"
        if isinstance(outcome, BaseException):
            return f"raised {describe_exception(outcome)}", "Fix the function"
        if not isinstance(outcome, list):
            return f"returned {describe_value(outcome)}, not a list,", one_each
        if len(outcome) != rows:
            return f"returned {len(outcome)} values, not {rows},", one_each
        for column, values in log.extras.items():
            if len(values) != rows:
                return f"gave log_extra {len(values)} values of {column!r}", "Give one per completion"
        return None

    def _numbers(
        self, index: int, values: list[object], batch: RewardBatch
    ) -> tuple[list[float | None], list[int]]:
        """Returns the values as floats, and the rows that have a bad one."""
        numbers, failed = [as_number(value) for value in values], []
        scale = max(1.0, abs(self._weights[index]))
        for row, (value, number) in enumerate(zip(values, numbers, strict=True)):
            if value is not None and (number is None or not abs(number) * scale <= _LARGEST_REWARD):
                where = f"{batch.locations[row]} (completion {excerpt(batch.completions[row])})"
                what, fix = (
                    f"returned {describe_value(value)}",
                    "Return a finite number, or None for no score",
                )
                if isinstance(value, InputError):  # A built-in reward could not read the text.
                    what, fix = "has no score", str(value)
                elif isinstance(value, BaseException):
                    what, fix = f"raised {describe_exception(value)}", "Fix the function"
                elif number is not None and abs(number) <= _LARGEST_REWARD:
                    fix = "Times its weight, that is too large for float32. Lower --reward-weights"
                self._fail(self.names[index], f"{what} for {where}.", fix, value)
                failed.append(row)
                numbers[row] = None
        return numbers, failed

    def _fail(self, name: str, what: str, fix: str, cause: object = None) -> None:
        message = f"The reward {name!r} {what}"
        if not self._skips_errors:
            error = RewardError(
                f"{message} {fix}, or use --on-reward-error skip to leave such rows unscored."
            )
            raise error from (cause if isinstance(cause, BaseException) else None)
        self._failures[name] += 1
        failures = self._failures[name]
        # The 1st, 2nd, 4th, 8th...: a flaky grader stays visible without flooding the terminal.
        if failures.bit_count() == 1:
            logger.warning(f"{message} Left unscored (failure {failures} of this reward).")

    def _weighted_sum(self, values: tuple[float | None, ...]) -> float | None:
        terms = [w * value for w, value in zip(self._weights, values, strict=True) if value is not None]
        return sum(terms) if terms else None


def _checked(weights: list[float]) -> list[float]:
    for weight in weights:
        if abs(weight) > _LARGEST_WEIGHT:
            raise InputError(
                f"reward_weights (--reward-weights) has {weight:g}, which would overflow float32. "
                f"Keep weights between -{_LARGEST_WEIGHT:g} and {_LARGEST_WEIGHT:g}; near 1 is usual."
            )
    return weights


def _call(reward: Reward, batch: RewardBatch, log: RewardLog) -> object:
    result = reward(batch, log)
    return result if inspect.isawaitable(result) else _listed(result, len(batch.completions))


def _listed(result: object, rows: int) -> object:
    values = as_list(result, rows + 1)
    return result if values is None else values


def _span(batch: RewardBatch) -> str:
    locations = list(dict.fromkeys(map(str, batch.locations)))
    more = f" and {len(locations) - 3} more rows" if len(locations) > 3 else ""
    which = "a completion" if len(batch.completions) == 1 else f"the {len(batch.completions)} completions"
    return f"{which} of {'; '.join(locations[:3])}{more}"


def _unique(names: list[str]) -> list[str]:
    unique: list[str] = []
    for name in names:
        numbered = (f"{name}_{number}" for number in count(2))
        free = (option for option in numbered if option not in unique and option not in names)
        unique.append(next(free) if name in unique else name)
    return unique
