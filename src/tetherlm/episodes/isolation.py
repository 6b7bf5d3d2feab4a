"""Runs each tool call, and each environment, in a child process that a timeout can end.

The children come from a server that is forked before the model is loaded. So they start quickly, hold no
weights, and have the user's functions without pickling, even those of a notebook.
"""

import asyncio
import inspect
import os
import random
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from functools import partial, wraps
from multiprocessing import Pipe, reduction
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import numpy as np
import psutil

from tetherlm.rewards.calling import in_background, submit
from tetherlm.rewards.failure import USER_ERRORS, TimedOut, mask_secrets, user_line

Function = Callable[..., object]

# poll() overflows on much more.
_LONGEST_POLL_SECONDS = 2e6


class ForkServer:
    """Its children can call any of `functions`."""

    def __init__(self, functions: Sequence[Function], timeout: float, reward_timeout: float) -> None:
        self._functions, self._lock = list(functions), threading.Lock()
        self.timeout, self.reward_timeout = timeout, reward_timeout
        self._requests, servers_end = Pipe()
        sys.stdout.flush()  # Or each child would print what is waiting there.
        self._pid = os.fork()
        if not self._pid:
            self._requests.close()
            _fork_on_request(servers_end, self._functions)
        # In a group of their own, the children do not hear Ctrl-C, and can be ended together.
        os.setpgid(self._pid, self._pid)
        servers_end.close()

    def call_tool(self, tool: Function, /, **arguments: object) -> object:
        with closing(self._new_child()) as child:
            return child.ask(self.timeout, "call_tool", self._functions.index(tool), arguments)

    def make_environment(self, factory: Function, cls: type, seed: int) -> object:
        child = self._new_child()
        try:
            child.ask(self.timeout, "make_environment", self._functions.index(factory), seed)
        except BaseException:
            child.close()
            raise
        return _EnvironmentProxy(self, child, cls)

    def close(self) -> None:
        os.killpg(self._pid, signal.SIGKILL)
        os.waitpid(self._pid, 0)
        self._requests.close()

    def _new_child(self) -> "_Child":
        ours, childs_end = Pipe()
        with self._lock, childs_end:
            reduction.send_handle(self._requests, childs_end.fileno(), self._pid)
        return _Child(ours)


class _Child:
    def __init__(self, connection: Connection) -> None:
        self._connection, self._lock = connection, threading.Lock()
        self._process = psutil.Process(connection.recv())

    def ask(self, seconds: float, method: str, *arguments: object) -> Any:
        """Calls that method of the child's `_Host`. A child that gives no answer in time is ended."""
        with self._lock:
            try:
                self._connection.send((method, arguments))
                if not self._connection.poll(min(seconds, _LONGEST_POLL_SECONDS)):
                    raise TimedOut(f"Timed out after {seconds:g} s.")
                failure, result = self._connection.recv()
            except (EOFError, OSError):
                raise ChildProcessError("The call's process has ended.") from None
            except (TimedOut, KeyboardInterrupt):
                self.close()
                raise
        if failure:
            # The user's own exception may not survive pickling, so one of the same name stands for it.
            name, message, line = failure
            base = AttributeError if method == "get" else Exception
            raise type(name, (base,), {"line_in_child": line})(message)
        return result

    def close(self) -> None:
        with suppress(psutil.NoSuchProcess):
            for process in [self._process, *self._process.children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()


class _EnvironmentProxy:
    """Calls an environment's methods in its process, and fetches copies of its attributes for rewards."""

    def __init__(self, server: ForkServer, child: _Child, cls: type) -> None:
        self.__server, self.__child, self.__cls = server, child, cls

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.__cls

    def __getattr__(self, name: str) -> object:
        seconds = self.__server.reward_timeout if name == "get_reward" else self.__server.timeout
        method = getattr(self.__cls, name, None)
        if not inspect.isroutine(method):
            return self.__child.ask(seconds, "get", name)

        def call(*arguments: object, **keywords: object) -> object:
            return self.__child.ask(seconds, "call_method", name, arguments, keywords)

        async def call_async(*arguments: object, **keywords: object) -> object:
            return await asyncio.wrap_future(in_background(partial(call, *arguments, **keywords)))

        return wraps(method)(call_async if inspect.iscoroutinefunction(method) else call)

    def close(self) -> None:
        with closing(self.__child), suppress(ChildProcessError):
            if hasattr(self.__cls, "close"):
                self.__child.ask(self.__server.timeout, "call_method", "close", (), {})


class _Host:
    """What a child does when asked."""

    def __init__(self, functions: Sequence[Function]) -> None:
        self._functions = functions

    def call_tool(self, index: int, arguments: dict[str, object]) -> str:
        _seed_globals(random.getrandbits(32))  # Or every call would draw the same numbers.
        return str(_awaited(self._functions[index](**arguments)))

    def make_environment(self, index: int, seed: int) -> None:
        _seed_globals(seed)
        self._seed, self._environment = seed, _awaited(self._functions[index]())

    def call_method(self, name: str, arguments: tuple[object, ...], keywords: dict[str, object]) -> object:
        if name == "reset":
            _seed_globals(self._seed + 1)
        return _awaited(getattr(self._environment, name)(*arguments, **keywords))

    def get(self, name: str) -> object:
        return getattr(self._environment, name)


def _fork_on_request(requests: Connection, functions: Sequence[Function]) -> NoReturn:
    """When the trainer has gone, however it ended, this ends every child too."""
    try:
        sys.stdout, sys.stderr = (
            sys.__stdout__,
            sys.__stderr__,
        )  # The progress display stays with the trainer.
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(1)  # OpenMP's threads do not survive a fork, and it would wait for them.
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The system then reaps the children.
        while True:
            with Connection(reduction.recv_handle(requests)) as connection:
                if not os.fork():
                    _serve(connection, _Host(functions))
    finally:
        with suppress(OSError):
            os.killpg(os.getpid(), signal.SIGKILL)
        os._exit(0)


def _serve(connection: Connection, host: _Host) -> NoReturn:
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        connection.send(os.getpid())
        while True:
            method, arguments = connection.recv()
            try:
                result = getattr(host, method)(*arguments)
                sys.stdout.flush()
                connection.send((None, result))
            except USER_ERRORS as error:
                connection.send(((type(error).__name__, mask_secrets(str(error)), user_line(error)), None))
    finally:
        os._exit(0)


def _awaited(result: object) -> object:
    return submit(result).result() if inspect.isawaitable(result) else result


def _seed_globals(seed: int) -> None:
    random.seed(seed % 2**32)
    np.random.seed(seed % 2**32)
    if torch := sys.modules.get("torch"):  # Importing it would take each child seconds.
        torch.default_generator.manual_seed(seed % 2**32)
