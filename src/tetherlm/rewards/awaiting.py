"""Waiting for async rewards, side by side, from plain code."""

import asyncio
import threading
from collections.abc import Awaitable, Sequence
from concurrent.futures import wait
from contextlib import suppress

from tetherlm.rewards.deadline import GRACE_SECONDS, Overdue, call_within
from tetherlm.rewards.event_loop import loop_to_run_here, submit
from tetherlm.rewards.failure import USER_ERRORS


def outcomes_within(seconds: float, awaitables: Sequence[Awaitable[object]]) -> list[object]:
    """For each: its result, the exception that it raised, or `Overdue`."""
    # In the caller's thread a reward can use signals, and a signal can end even a runaway regular expression.
    with loop_to_run_here() as loop:
        if loop:
            return _outcomes_here(loop, seconds, awaitables)
    futures = [submit(_outcome(awaitable)) for awaitable in awaitables]
    try:
        done, _ = wait(futures, min(seconds, threading.TIMEOUT_MAX))
        return [future.result() if future in done else Overdue() for future in futures]
    finally:
        for future in futures:
            future.cancel()


def _outcomes_here(
    loop: asyncio.AbstractEventLoop, seconds: float, awaitables: Sequence[Awaitable[object]]
) -> list[object]:
    def run(tasks: list[asyncio.Task[object]], seconds: float) -> None:
        # asyncio's own timeout cannot fire while a coroutine blocks the loop.
        with suppress(Overdue):
            waiting = asyncio.wait(tasks, timeout=seconds)
            call_within(seconds + GRACE_SECONDS, lambda: loop.run_until_complete(waiting))

    tasks = [loop.create_task(_outcome(awaitable)) for awaitable in awaitables]
    try:
        run(tasks, seconds)
        return [task.result() if task.done() else Overdue() for task in tasks]
    finally:
        if late := [task for task in tasks if task.cancel()]:
            run(late, GRACE_SECONDS)


async def _outcome(awaitable: Awaitable[object]) -> object:
    try:
        return await awaitable
    except (*USER_ERRORS, Overdue) as error:
        return error
