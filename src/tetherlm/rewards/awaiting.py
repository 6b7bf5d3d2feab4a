"""Waiting for async rewards, side by side, from plain code."""

import threading
from collections.abc import Awaitable, Sequence
from concurrent.futures import wait

from tetherlm.rewards.deadline import Overdue
from tetherlm.rewards.event_loop import submit
from tetherlm.rewards.failure import USER_ERRORS


def outcomes_within(seconds: float, awaitables: Sequence[Awaitable[object]]) -> list[object]:
    """For each: its result, the exception that it raised, or `Overdue`."""
    futures = [submit(_outcome(awaitable)) for awaitable in awaitables]
    try:
        done, _ = wait(futures, min(seconds, threading.TIMEOUT_MAX))
        return [future.result() if future in done else Overdue() for future in futures]
    finally:
        for future in futures:
            future.cancel()


async def _outcome(awaitable: Awaitable[object]) -> object:
    try:
        return await awaitable
    except (*USER_ERRORS, Overdue) as error:
        return error
