"""Sampling from a vLLM server, by token ids. The server batches the requests and caches their prefixes."""

import threading
from collections.abc import Sequence
from queue import Empty, SimpleQueue

from tetherlm.ops.sampling import sample_key
from tetherlm.rollout.generation import Generation
from tetherlm.rollout.sampler import Grow, Rollout, Sampler
from tetherlm.rollout.sampling import SamplingParams, StopStrings
from tetherlm.rollout.scheduler import Capacity
from tetherlm.rollout.vllm_client import VllmClient

# A long turn takes several requests. That bounds a request's time, what a restart loses, and what is
# sampled in vain after a stop that only we can see.
TOKENS_PER_REQUEST = 512
# vLLM's own default batch is no smaller, and a process may have as few as 1,024 open files.
_MOST_REQUESTS = 256
# `collect` returns this often, so that tools' results and agents' requests get in.
_POLL_SECONDS = 0.005
# A request that leaves one of these out gets the value in the model's generation_config.json.
_NEUTRAL = {"min_p": 0.0, "repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}

Reply = tuple[list[int], list[float]] | Exception


class VllmSampler(Sampler):
    def __init__(self, client: VllmClient) -> None:
        self.client = client

    def begin(
        self, params: SamplingParams, capacity: Capacity | None = None, grow: Grow | None = None
    ) -> "VllmRollout":
        return VllmRollout(self.client, params)

    def release(self) -> None:
        """The cache is the server's."""


class VllmRollout(Rollout):
    """Threads only wait for replies. Generations are changed in `collect`, on the caller's thread."""

    def __init__(self, client: VllmClient, params: SamplingParams) -> None:
        self._client, self._params = client, params
        self._replies: SimpleQueue[tuple[Generation, Reply]] = SimpleQueue()
        self._waiting: list[Generation] = []
        self._running = 0

    def submit(self, prompt_ids: Sequence[int], key: int, params: SamplingParams | None = None) -> Generation:
        generation = Generation(tuple(prompt_ids), key, params or self._params)
        self._waiting.append(generation)
        return generation

    def collect(self) -> list[Generation] | None:
        while self._waiting and self._running < _MOST_REQUESTS:
            self._running += 1
            # Unlike a pool's threads, these do not keep the process from ending while the server hangs.
            threading.Thread(target=self._fetch, args=[self._waiting.pop(0)], daemon=True).start()
        if not self._running:
            return None
        try:
            generation, reply = self._replies.get(timeout=_POLL_SECONDS)
        except Empty:
            return []
        self._running -= 1
        if isinstance(reply, Exception):
            raise reply
        for token, logprob in zip(*reply, strict=True):
            generation.add_sampled(token, logprob)
        if generation.stop:
            return [generation]
        self._waiting.append(generation)  # The request's limit ended it, or one of the server's own.
        return []

    def extend(self, generation: Generation, token_ids: Sequence[int]) -> None:
        generation.add_given(token_ids)
        if not generation.stop:
            self._waiting.append(generation)

    def finish(self, generation: Generation, keep_cache: bool = False) -> None:
        """A generation that has stopped holds nothing on the server."""

    def _fetch(self, generation: Generation) -> None:
        try:
            self._replies.put((generation, self._client.complete(_request(generation))))
        except Exception as error:
            self._replies.put((generation, error))


def _request(generation: Generation) -> dict[str, object]:
    params, prompt = generation.sampling, [*generation.prompt, *generation.ids]
    return {
        "prompt": prompt,
        "max_tokens": min(generation.tokens_left, TOKENS_PER_REQUEST),
        # With one seed, each turn would draw the first turn's random numbers again.
        "seed": sample_key(generation.key, len(prompt)) % 2**63,
        "temperature": params.temperature,
        "top_k": params.top_k,
        "top_p": params.top_p,
        **_NEUTRAL,
        "watermarking": False,
        # The run's end tokens hold, not the model's.
        "ignore_eos": True,
        "stop_token_ids": params.end_ids,
        "stop": params.stops.strings if isinstance(params.stops, StopStrings) else [],
        "skip_special_tokens": False,
        "logprobs": 0,
        "return_token_ids": True,
    }
