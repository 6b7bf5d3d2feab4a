"""Decodes on one thread, while episodes wait for resets, tools, agents and rewards on others.

An episode is a generator. It yields a `Wait`, and the loop resumes it with that future's result.
"""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple, TypeAlias, TypeVar

from tetherlm.errors import InputError, RunError
from tetherlm.ops.tree import Ids
from tetherlm.progress import note_activity
from tetherlm.rollout.generation import Generation
from tetherlm.rollout.sampler import Rollout
from tetherlm.rollout.sampling import SamplingParams

T = TypeVar("T")

# Episodes that open within this time of each other start in one batch, in their own order. Quick resets
# then cost one prefill, and their timing does not change the rounding.
_GATHERING_SECONDS = 0.1


class Wait(NamedTuple):
    """`cause` is what to blame if the model stands idle meanwhile. The model's own work has none."""

    future: Future[Any]
    cause: str = ""


Steps: TypeAlias = Generator[Wait, Any, T]


class _Request(NamedTuple):
    order: int
    prompt_ids: Ids
    key: int
    stopped: Future[Generation]


class RolloutLoop:
    """`begin` makes a rollout for the first prompts. `waited` has the idle seconds, by cause.

    Only `post`, `interrupt` and `sample` may be called from another thread.
    """

    def __init__(self, begin: Callable[[list[Ids]], Rollout]) -> None:
        self.waited = defaultdict[str, float](float)
        self._begin = begin
        self._rollout: Rollout | None = None
        self._posted: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._causes: dict[int, str] = {}
        self._spawned = self._current = 0
        self._requests: list[_Request] = []
        # For each generation that holds a place, the future of its next stop.
        self._stops: dict[Generation, Future[Generation]] = {}
        self._replies: set[Future[Generation]] = set()

    def post(self, callback: Callable[[], None]) -> None:
        """Has the loop's thread call it, between two decoding steps."""
        self._posted.put(callback)

    def interrupt(self) -> None:
        def fail() -> None:
            raise RunError("Sampling was interrupted.")

        self.post(fail)

    def spawn(self, steps: Steps[object]) -> None:
        self._spawned += 1
        self.post(partial(self._resume, self._spawned, steps, None))

    def generate(self, prompt_ids: Sequence[int], key: int) -> Wait:
        """Gives a new `Generation` when its first turn stops."""
        self._requests.append(_Request(self._current, tuple(prompt_ids), key, Future()))
        return Wait(self._requests[-1].stopped)

    def extend(self, generation: Generation, token_ids: Sequence[int]) -> Wait:
        """Appends the tokens, and gives the generation when it stops again."""
        assert self._rollout
        self._rollout.extend(generation, token_ids)
        stopped = self._stops[generation] = Future()
        if generation.stop:
            stopped.set_result(generation)
        return Wait(stopped)

    def finish(self, generation: Generation, keep_cache: bool = False) -> None:
        assert self._rollout
        self._rollout.finish(generation, keep_cache)
        del self._stops[generation]

    def sample(self, prompt_ids: Ids, key: int, params: SamplingParams, reply: Future[Generation]) -> None:
        """Samples one turn for the chat endpoint. Its cache stays until another prompt needs the slot."""

        def submit() -> None:
            self._replies.add(reply)
            try:
                self._rollout = self._rollout or self._begin([prompt_ids])
                generation = self._rollout.submit(prompt_ids, key, params)
            except InputError as error:  # It is too long for the memory.
                self._settle(reply, error)
            else:
                self._stops[generation] = Future()
                self._stops[generation].add_done_callback(lambda _: deliver(generation))

        def deliver(generation: Generation) -> None:
            self.finish(generation, keep_cache=True)
            self._settle(reply, generation)

        self.post(submit)

    def run(self) -> None:
        """Returns when every generator has ended."""
        try:
            self._run()
        finally:
            self._rollout = None  # Its cache must not live as long as the episodes that refer to this loop.
            self._stops.clear()
            for reply in list(self._replies):
                self._settle(reply, RunError("Sampling was interrupted. Send the request again."))

    def _run(self) -> None:
        self._run_posted()
        while self._rollout is None and any(self._causes.values()) and self._idle(_GATHERING_SECONDS):
            self._run_posted()
        while self._causes:
            self._submit_requests()
            stopped = self._rollout.collect() if self._rollout else None
            if stopped is None:
                self._idle()
            for generation in stopped or ():
                self._stops[generation].set_result(generation)
            self._run_posted()

    def _submit_requests(self) -> None:
        requests, self._requests = sorted(self._requests, key=lambda request: request.order), []
        if requests and self._rollout is None:
            self._rollout = self._begin([request.prompt_ids for request in requests])
        for request in requests:
            assert self._rollout
            self._stops[self._rollout.submit(request.prompt_ids, request.key)] = request.stopped

    def _settle(self, reply: Future[Generation], outcome: Generation | Exception) -> None:
        self._replies.remove(reply)
        with suppress(InvalidStateError):  # It was cancelled.
            reply.set_exception(outcome) if isinstance(outcome, Exception) else reply.set_result(outcome)

    def _idle(self, seconds: float | None = None) -> bool:
        """Waits for a callback and runs it. The time limit holds only while there is a prompt to decode."""
        causes, started = Counter(filter(None, self._causes.values())), time.perf_counter()
        if causes:
            note_activity(f"waiting for {' and '.join(causes)}")
        try:
            callback = self._posted.get(timeout=seconds if self._requests else None)
        except Empty:
            return False
        finally:
            for cause, _ in causes.most_common(1):
                self.waited[cause] += time.perf_counter() - started
        callback()
        return True

    def _run_posted(self) -> None:
        while not self._posted.empty():
            self._posted.get()()

    def _resume(self, number: int, steps: Steps[object], done: Future[object] | None) -> None:
        self._current = number
        self._causes.pop(number, None)
        with suppress(StopIteration):
            error = done and done.exception()
            wait = steps.throw(error) if error else steps.send(done and done.result())
            self._causes[number] = wait.cause
            wait.future.add_done_callback(
                lambda future: self.post(partial(self._resume, number, steps, future))
            )
