"""Rewards that users write: a function with TRL's signature, or an environment's `get_reward()`."""

import asyncio
import difflib
import inspect
import re
from collections.abc import Awaitable, Callable, Collection, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

from tetherlm.errors import InputError
from tetherlm.rewards.fingerprint import code_of
from tetherlm.rewards.reward import Reward, RewardBatch, RewardLog

_KEYWORDS = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")
_HOW_TO_SUPPLY = {
    "answer": "Name the answer's column with --answer-column.",
    "environments": "It is given only with --environment-factory.",
    "agent_result": "It is given only with --agent or --agent-command.",
}


@dataclass
class TrainerState:
    """The fields of transformers' `TrainerState` that reward functions read."""

    global_step: int
    max_steps: int


class UserFunction(Reward):
    is_built_in = False

    def __init__(self, function: Callable[..., Any], name: str, label: str, code: bytes) -> None:
        super().__init__(name, label, code)
        self._function = function
        self.is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
        self._known_columns: set[str] = set()
        parameters = self._parameters()
        named = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
        self._takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self._accepted = {p.name for p in named if p.kind is not p.POSITIONAL_ONLY}
        self._required = [p.name for p in named if p.default is p.empty]
        if not (self._takes_all or self._accepted) or not self._accepted.issuperset(self._required):
            raise InputError(
                f"The reward {label!r} must take its arguments by keyword. "
                "Write it as: def reward(completions, **kwargs)."
            )

    def __call__(self, batch: RewardBatch, log: RewardLog) -> object:
        keywords: dict[str, object] = {
            "prompts": [deepcopy(prompt) for prompt in batch.prompts] if self._takes("prompts") else None,
            "completions": _completions(batch) if self._takes("completions") else None,
            "completion_ids": [list(ids) for ids in batch.completion_ids],
            "trainer_state": TrainerState(batch.step, batch.max_steps),
            "log_metric": log.log_metric,
            "log_extra": log.log_extra,
        }
        if batch.environments is not None:
            keywords["environments"] = list(batch.environments)
        if batch.agent_results is not None:
            keywords["agent_result"] = list(batch.agent_results)
        # Entries are copied one by one, since the completions of a prompt share their row.
        for name in sorted(self._known_columns.union(*batch.columns).difference(keywords)):
            if self._takes(name):
                keywords[name] = [deepcopy(row.get(name)) for row in batch.columns]
        return self._function(**{name: value for name, value in keywords.items() if self._takes(name)})

    def lost_tag(self, batch: RewardBatch) -> str | None:
        if not self._takes("completions"):
            return None
        for row, tag in enumerate(batch.dropped_tags()):
            text = batch.completions[row]
            # Tags that were parsed into a turn's fields, such as its tool calls, are not lost.
            if tag and (batch.messages is None or any(m.get("content") == text for m in batch.messages[row])):
                return tag
        return None

    def check_columns(self, names: Collection[str]) -> None:
        # Remembered, so that a column arrives, as None, in a batch whose rows all lack it.
        self._known_columns.update(names)
        offered = [*_KEYWORDS, *sorted(names)]
        for name in self._required:
            if name in offered:
                continue
            close = difflib.get_close_matches(name, offered, n=1, cutoff=0.7)
            fix = f"Did you mean {close[0]!r}?" if close else "Add the column, or rename the argument."
            fix = _HOW_TO_SUPPLY.get(name, fix)
            raise InputError(
                f"The reward {self.label!r} needs the argument {name!r}, but the prompts have no such column "
                f"(columns: {', '.join(map(repr, sorted(names))) or 'none'}). {fix}"
            )

    def _takes(self, name: str) -> bool:
        return self._takes_all or name in self._accepted

    def _parameters(self) -> list[inspect.Parameter]:
        try:
            own = list(inspect.signature(self._function, follow_wrapped=False).parameters.values())
        except (TypeError, ValueError):
            own = []
        # A decorator that forwards **kwargs accepts what the function inside it accepts.
        if own and not any(p.kind is p.VAR_KEYWORD for p in own):
            return own
        try:
            return list(inspect.signature(self._function).parameters.values())
        except (TypeError, ValueError):
            return []


class EnvironmentReward(Reward):
    """An environment's `get_reward()`. As in TRL, it has the class's name, and scores only that class.

    An exception takes the place of its own episode's score, so that it costs the others nothing.
    """

    is_built_in = False

    def __init__(self, cls: type) -> None:
        super().__init__(cls.__name__, f"environment:{cls.__name__}", code_of(cls))
        self._class: Any = cls
        method = getattr(cls, "get_reward", None)
        if not callable(method):
            raise InputError(f"The environment {cls.__name__} has no method get_reward(). Add one.")
        self.is_async = inspect.iscoroutinefunction(method)

    def __call__(self, batch: RewardBatch, log: RewardLog) -> object:
        environments: Sequence[Any] = batch.environments or [None] * len(batch.completions)
        methods = [one.get_reward if one.__class__ is self._class else None for one in environments]
        return _gather(methods) if self.is_async else [method and _outcome(method) for method in methods]


def _outcome(method: Callable[[], object]) -> object:
    try:
        return method()
    except Exception as error:
        return error


async def _gather(methods: list[Callable[[], Awaitable[object]] | None]) -> list[object]:
    async def reward(method: Callable[[], Awaitable[object]] | None) -> object:
        return await method() if method else None

    return await asyncio.gather(*map(reward, methods), return_exceptions=True)


def shape_hint(error: object, batch: RewardBatch) -> str:
    """Explains an error that comes from treating strings as messages, or messages as strings."""
    if not isinstance(error, AttributeError | TypeError | IndexError):
        return ""
    are_strings = [batch.messages is None and isinstance(prompt, str) for prompt in batch.prompts]
    if any(are_strings) and re.match("string ind|'str' object has no attribute 'get'", str(error)):
        return (
            " Completions are strings here, because the prompts are. Use each as it is, or to get messages, "
            'write each prompt as [{"role": "user", "content": ...}].'
        )
    if not all(are_strings) and "'list'" in str(error):
        turn = 0 if batch.messages is None else -1
        return f" Completions are lists of messages here, and the text is completion[{turn}]['content']."
    return ""


def _completions(batch: RewardBatch) -> list[object]:
    if batch.messages is not None:
        return [deepcopy(list(turns)) for turns in batch.messages]
    return [
        text if isinstance(prompt, str) else [{"role": "assistant", "content": text}]
        for prompt, text in zip(batch.prompts, batch.completions, strict=True)
    ]
