"""An environment's own `get_reward()`, as one more reward."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from tetherlm.errors import InputError
from tetherlm.rewards.fingerprint import code_of
from tetherlm.rewards.reward import Reward, RewardBatch, RewardLog


class EnvironmentReward(Reward):
    """As in TRL, it has its class's name, and scores only environments of exactly that class."""

    def __init__(self, kind: type) -> None:
        super().__init__(kind.__name__, f"environment:{kind.__name__}", code_of(kind))
        self._kind: Any = kind
        method = getattr(kind, "get_reward", None)
        if not callable(method):
            raise InputError(f"The environment {kind.__name__} has no method get_reward(). Add one.")
        self._is_async = inspect.iscoroutinefunction(method)

    def __call__(self, batch: RewardBatch, log: RewardLog) -> object:
        environments: Sequence[Any] = batch.environments or [None] * len(batch.completions)
        methods = [one.get_reward if type(one) is self._kind else None for one in environments]
        return _side_by_side(methods) if self._is_async else [method and method() for method in methods]


async def _side_by_side(methods: list[Callable[[], Awaitable[object]] | None]) -> list[object]:
    async def reward(method: Callable[[], Awaitable[object]] | None) -> object:
        return await method() if method else None

    tasks = [asyncio.create_task(reward(method)) for method in methods]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:  # When one fails, gather leaves the others running.
            task.cancel()
