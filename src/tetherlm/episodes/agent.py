"""A user's agent, which has a loop of its own: a function or a program."""

import hashlib
import inspect
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
from collections.abc import Collection
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from copy import deepcopy
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, NamedTuple

from tetherlm.errors import InputError, missing_extra
from tetherlm.rewards.calling import fill_future, in_background, submit
from tetherlm.rewards.failure import mask_secrets
from tetherlm.rewards.loading import LoadedFiles, UserObject, load_object
from tetherlm.settings import EpisodeOptions
from tetherlm.text import listed

_SCRIPTS = (".py", ".sh", ".js", ".mjs", ".cjs", ".ts", ".rb")
_SECRET_FLAG = re.compile(r"(-(?:key|token|secret|password)[ =])\S+")


class Connection(NamedTuple):
    """What an episode's agent is given, beside its row."""

    base_url: str
    api_key: str
    model: str
    seed: int


class CommandFailedError(Exception):
    """A program's exit status, and the end of its standard error."""


class FunctionAgent:
    """A plain function gets a thread, and an async one runs on the process's event loop."""

    option = "agent"

    def __init__(self, loaded: UserObject) -> None:
        self._function, self.label = loaded.value, loaded.label
        self.fingerprint = hashlib.sha256(loaded.code).hexdigest()
        parameters = inspect.signature(self._function).parameters.values()
        self._takes_all = any(one.kind is one.VAR_KEYWORD for one in parameters)
        self._named = {
            one.name: one for one in parameters if one.kind not in (one.VAR_KEYWORD, one.VAR_POSITIONAL)
        }

    def check_columns(self, names: Collection[str]) -> None:
        offered = [*Connection._fields, "prompt", *sorted(names)]
        for name, parameter in self._named.items():
            if name not in offered and parameter.default is parameter.empty:
                raise InputError(
                    f"The agent {self.label!r} needs the argument {name!r}, but can be given only "
                    f"{listed(offered)}. Add the column, or rename the argument."
                )
        if not (self._takes_all or {"base_url", "api_key"} <= self._named.keys()):
            raise InputError(
                f"The agent {self.label!r} cannot reach the model. Add the arguments base_url and api_key."
            )

    def start(self, connection: Connection, row: dict[str, object], stack: ExitStack) -> Future[object]:
        """Returns the future of its result. Closing `stack` stops it, unless it is a plain function."""
        # As in an environment's `reset`, a row's own seed comes first, since its answer may depend on that.
        seed = connection.seed if row.get("seed") is None else row["seed"]
        offered = (row | connection._asdict() | {"seed": seed}).items()
        keywords = {
            name: deepcopy(value) for name, value in offered if self._takes_all or name in self._named
        }

        def run() -> object:
            result = self._function(**keywords)
            if not inspect.isawaitable(result):
                return result
            stack.callback((future := submit(result)).cancel)
            return future.result()

        return in_background(run)


class CommandAgent:
    """Each episode's process leads a group of its own, so that its children can be ended with it."""

    option = "agent_command"

    def __init__(self, command: str | list[str]) -> None:
        try:
            self._arguments = shlex.split(command) if isinstance(command, str) else command
        except ValueError as error:
            raise InputError(
                f"agent_command (--agent-command) cannot be split into words: {error}."
            ) from None
        self.label = _SECRET_FLAG.sub(r"\1***", mask_secrets(shlex.join(self._arguments)))
        if not (self._arguments and shutil.which(self._arguments[0])):
            raise InputError(
                f"agent_command (--agent-command) is {self.label!r}, which starts with no program that can "
                'be run. It gets no shell: write it as in "python agent.py".'
            )
        scripts = (Path(one) for one in self._arguments if one.endswith(_SCRIPTS))
        code = b"".join(path.read_bytes() for path in scripts if path.is_file())
        self.fingerprint = hashlib.sha256(code).hexdigest()

    def check_columns(self, names: Collection[str]) -> None:
        """A program gets every column."""

    def start(self, connection: Connection, row: dict[str, object], stack: ExitStack) -> Future[object]:
        """Returns the future of its standard output. Closing `stack` ends it."""
        # Files, since a pipe would stay open for as long as any child lives.
        output, errors = (stack.enter_context(TemporaryFile()) for _ in range(2))  # noqa: SIM115
        # Another thread starts it, where Ctrl-C cannot come between its start and our knowing of it.
        process: Future[subprocess.Popen[bytes]] = Future()
        stack.callback(_end_group, process)

        def run() -> str:
            fill_future(process, partial(self._spawn, connection, row, output, errors))
            status = process.result().wait()
            (file := errors if status else output).seek(0)
            text = file.read().decode(errors="replace")
            if status:
                ending = mask_secrets(text.replace(connection.api_key, "***")).strip()[-300:]
                raise CommandFailedError(f"exited with status {status} and the error {ending!r}")
            return text

        return in_background(run)

    def _spawn(
        self, connection: Connection, row: dict[str, object], output: IO[bytes], errors: IO[bytes]
    ) -> subprocess.Popen[bytes]:
        names = ("OPENAI_BASE_URL", "OPENAI_API_KEY", "OPENAI_MODEL")
        env = os.environ | dict(zip(names, connection[:3], strict=True))
        with TemporaryFile() as given:
            given.write(json.dumps(row).encode() + b"\n")
            given.seek(0)
            return subprocess.Popen(
                self._arguments, stdin=given, stdout=output, stderr=errors, env=env, start_new_session=True
            )


Agent = FunctionAgent | CommandAgent


def load_agent(options: EpisodeOptions, files: LoadedFiles) -> Agent | None:
    if options.agent is None and options.agent_command is None:
        return None
    if not (find_spec("starlette") and find_spec("uvicorn")):
        raise missing_extra("An agent", "agents")
    if options.agent_command is not None:
        return CommandAgent(options.agent_command)
    return FunctionAgent(load_object(options.agent, "agent", files))


def _end_group(process: Future[subprocess.Popen[bytes]]) -> None:
    if process.cancel() or process.exception():
        return
    with suppress(ProcessLookupError, PermissionError):  # macOS refuses to signal a group that has ended.
        os.killpg(process.result().pid, signal.SIGKILL)
    process.result().wait()
