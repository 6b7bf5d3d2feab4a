"""The HTTP calls to a stock `vllm serve`, and what to do when they fail."""

import http.client
import json
import logging
import os
import shlex
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from urllib.parse import unquote, urlsplit

from tetherlm.errors import InputError, RunError
from tetherlm.text import excerpt

log = logging.getLogger(__name__)

T = TypeVar("T")

# The names of our weights on the server start with this.
NAME_PREFIX = "tetherlm-"
# The only values that --max-lora-rank takes.
_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
_LONGEST_PAUSE = 5.0


class ServerNeeds(NamedTuple):
    """What the server must have been started with. A `lora_rank` of 0 means that every weight is trained."""

    model: str
    dtype: str
    max_length: int
    lora_rank: int
    # An environment's or an agent's prompts are not known yet, so a server may be tried with less than
    # `max_length`, down to this.
    least_length: int = 0

    @property
    def command(self) -> str:
        switch = "VLLM_ALLOW_RUNTIME_LORA_UPDATING" if self.lora_rank else "VLLM_SERVER_DEV_MODE"
        rank = next((rank for rank in _LORA_RANKS if rank >= self.lora_rank), self.lora_rank)
        return (
            f"{switch}=1 vllm serve {shlex.quote(self.model)} --dtype {self.dtype} "
            f"--max-model-len {self.max_length} --logprobs-mode processed_logprobs"
        ) + f" --enable-lora --max-lora-rank {rank}" * bool(self.lora_rank)


class _Unavailable(Exception):
    """The server did not answer, or lost our weights. Another try may work."""


class VllmClient:
    """Any thread may call `complete`. Each call first makes sure that the server has the weights in `folder`.

    The folder's name is also the adapter's name, or the server's weight version.
    """

    def __init__(self, url: str, timeout: float, needs: ServerNeeds) -> None:
        parts = urlsplit(url)
        self._key = unquote(parts.password or parts.username or "") or os.environ.get("VLLM_API_KEY", "")
        if not (self._key.isascii() and self._key.isprintable()):
            raise InputError("The vLLM server's key has a line break or another odd character. Remove it.")
        self._host, self._is_https = parts.netloc.rpartition("@")[2], parts.scheme == "https"
        self._base_path = parts.path.rstrip("/").removesuffix("/v1")
        self.needs, self._timeout = needs, timeout
        self.folder = Path()
        # The model to ask for, and the last weight version that we gave.
        self._model = self._given = ""
        self._loading = threading.Lock()
        self._has_warned = False
        self.cancelled = threading.Event()

    def complete(self, request: dict[str, object]) -> tuple[list[int], list[float]]:
        """The sampled tokens and their log-probs."""

        def attempt() -> tuple[list[int], list[float]]:
            # A restarted server would answer from the starting weights, and say nothing.
            if not self._has_weights():
                self._load_weights()
            # The salt keeps the prefix cache of other weights from being used.
            ours = {"model": self._model, "cache_salt": self.folder.name}
            [choice] = self._call("/v1/completions", request | ours, retried=(404, 500))["choices"]
            if not choice.get("token_ids"):
                raise _Unavailable("it returned no token ids")
            return choice["token_ids"], choice["logprobs"]["token_logprobs"]

        return self._retrying(attempt)

    def load_weights(self) -> None:
        """Gives the server `folder`, and unloads the adapters from beside it, such as a killed run's."""
        self._retrying(self._load_weights)
        self._retrying(lambda: self._unload_adapters(kept=self.folder.name))

    def close(self) -> None:
        self.cancelled.set()
        if self._model:
            with suppress(_Unavailable, RunError):
                self._timeout = min(self._timeout, _LONGEST_PAUSE)
                self._unload_adapters()

    def error(self, problem: str) -> RunError:
        return RunError(f"The vLLM server at {self._host} {problem} This would work: {self.needs.command}")

    def _has_weights(self) -> bool:
        name = self.folder.name
        if self.needs.lora_rank:
            return self._model == name and any(card["id"] == name for card in self._models())
        version = self._call("/weight_info")["weight_version"]
        if self._given == name != version and version.startswith(NAME_PREFIX):
            raise self.error("was given another run's weights. Start a server for each run.")
        return self._given == name == version

    def _load_weights(self) -> None:
        """Another thread or process may have done it already."""
        name, path = self.folder.name, str(self.folder)
        with self._loading:
            base, *adapters = self._models()
            if base["max_model_len"] < self.needs.least_length:
                raise self.error(f"takes only {base['max_model_len']} tokens, too few for this run.")
            if self.needs.lora_rank:
                if all(card["id"] != name for card in adapters):
                    self._load_adapter(name, path)
            elif self._call("/weight_info")["weight_version"] != name:
                self._call("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": path}})
                self._call("/update_weight_version", {"new_version": name})
            self._model, self._given = name if self.needs.lora_rank else base["id"], name

    def _load_adapter(self, name: str, path: str) -> None:
        try:
            self._call("/v1/load_lora_adapter", {"lora_name": name, "lora_path": path})
        except RunError:
            if all(card["id"] != name for card in self._models()):
                raise

    def _unload_adapters(self, kept: str = "") -> None:
        for card in self._models()[1:]:
            if card["id"] != kept and Path(card["root"]).parent == self.folder.parent:
                self._call("/v1/unload_lora_adapter", {"lora_name": card["id"]}, retried=(404,))

    def _models(self) -> list[dict[str, Any]]:
        """The base model comes first."""
        return self._call("/v1/models")["data"]

    def _retrying(self, attempt: Callable[[], T]) -> T:
        pause, deadline = 0.05, None
        while not self.cancelled.is_set():
            try:
                return attempt()
            except _Unavailable as reason:
                deadline = deadline or time.monotonic() + self._timeout
                if time.monotonic() > deadline:
                    raise self.error(
                        f"has failed for {self._timeout:g} s (--vllm-server-timeout): {reason}."
                    ) from None
                if not self._has_warned:
                    self._has_warned = True
                    log.warning("%s", self.error(f"failed, and is being tried again: {reason}."))
            self.cancelled.wait(pause := min(2 * pause, _LONGEST_PAUSE))
        raise RunError("Sampling was interrupted.")

    def _call(self, path: str, body: object = None, retried: tuple[int, ...] = ()) -> Any:
        """The reply's JSON, if it has any. Without a `body` it is a GET."""
        headers = {"Content-Type": "application/json"}
        headers |= {"Authorization": f"Bearer {self._key}"} if self._key else {}
        # Unlike urllib, this follows no redirect and uses no proxy, so the key goes nowhere else.
        kind = http.client.HTTPSConnection if self._is_https else http.client.HTTPConnection
        try:
            with closing(kind(self._host, timeout=self._timeout)) as connection:
                method, content = ("GET", None) if body is None else ("POST", json.dumps(body))
                connection.request(method, self._base_path + path, content, headers)
                response = connection.getresponse()
                text = response.read().decode(errors="replace")
        except (OSError, http.client.HTTPException) as error:
            raise _Unavailable(f"{type(error).__name__} in {path}") from None
        if response.status == 200:
            with suppress(ValueError):
                return json.loads(text)
            if path.endswith("lora_adapter") or path == "/collective_rpc":
                return None
        if response.status in (401, 403):
            raise RunError(f"The vLLM server at {self._host} needs its key. Set VLLM_API_KEY to it.")
        reply = f"{response.status} {excerpt(text.replace(self._key, '***') if self._key else text, 300)}"
        # After its engine has crashed, it answers everything with 500 until it exits.
        if response.status in (*retried, 429, 502, 503, 504) or (body is None and response.status == 500):
            raise _Unavailable(f"{path} gave {reply}")
        raise self.error(
            f"answered {path} with {reply}. It needs this run's model and these flags, and must be able to "
            f"read {self.folder.parent} under that path."
        )
