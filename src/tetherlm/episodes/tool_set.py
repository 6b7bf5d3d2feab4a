"""A job's tools and environments, loaded and checked before any model is."""

import hashlib
import inspect
import json
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack, closing
from functools import cache, partial, update_wrapper
from typing import Any

from tetherlm.episodes.call_monitor import CallMonitor
from tetherlm.episodes.isolation import ForkServer
from tetherlm.episodes.mcp_tools import connect, read_servers
from tetherlm.episodes.watchdog import Watchdog
from tetherlm.errors import InputError
from tetherlm.prompts.prompt_set import Prompt
from tetherlm.rewards.calling import Worker
from tetherlm.rewards.failure import USER_ERRORS, describe_exception
from tetherlm.rewards.fingerprint import code_of
from tetherlm.rewards.loading import LoadedFiles, UserObject, load_object
from tetherlm.settings import TaskOptions
from tetherlm.text import listed
from tetherlm.trainer.runtime import returning_freed_memory

Function = Callable[..., object]

_NOT_TOOLS = ("reset", "get_reward", "user_reply", "close")
# More than any token of ordinary text has.
_CHARACTERS_A_TOKEN = 256


class ToolSet:
    """`factories` and `classes` are keyed by a row's `environment` column, or by None if there is one.

    `stack` ends the processes and connections that it starts.
    """

    def __init__(self, options: TaskOptions, files: LoadedFiles, stack: ExitStack) -> None:
        self.timeout = options.tool_timeout
        self.longest_result = options.max_completion_length * _CHARACTERS_A_TOKEN
        self.monitor = stack.enter_context(closing(CallMonitor()))
        tools = [load_object(spec, "tool", files) for spec in options.tools or ()]
        given = options.environment_factory
        specs = given if isinstance(given, Mapping) else {} if given is None else {None: given}
        factories = {name: load_object(spec, "environment", files) for name, spec in specs.items()}
        self._functions = [_as_tool(tool) for tool in tools]
        self.factories = {name: factory.value for name, factory in factories.items()}
        self.classes = {name: self._class_made_by(one.value, one.label) for name, one in factories.items()}
        self._watchdog = stack.enter_context(closing(Watchdog(self.timeout)))
        self._fork_server = None
        if options.isolate_tools:
            functions = [*self._functions, *self.factories.values()]
            self._fork_server = ForkServer(functions, self.timeout, options.reward_timeout)
            stack.callback(self._fork_server.close)
        servers = read_servers(options.mcp_config)
        mcp_tools = connect(servers, self.timeout, stack)
        self._mcp_schemas = [tool.schema for tool in mcp_tools]
        self.tools = {function.__name__: self._isolated(function) for function in self._functions}
        self.tools |= {tool.schema["function"]["name"]: tool.call for tool in mcp_tools}
        labels = {name: factory.label for name, factory in factories.items()}
        self.labels = {
            "tools": [tool.label for tool in tools] or None,
            "environment_factory": labels.get(None, labels or None),
            "mcp_config": list(servers) or None,  # The rest of it may be secret.
        }
        code = [*(one.code for one in (*tools, *factories.values())), *map(code_of, self.classes.values())]
        code += [json.dumps(schema).encode() for schema in self._mcp_schemas]
        self.fingerprint = hashlib.sha256(repr(code).encode()).hexdigest() if code else None

    @property
    def has_tools(self) -> bool:
        return bool(self.tools) or any(map(tool_names, self.classes.values()))

    @property
    def has_replies(self) -> bool:
        return any(hasattr(cls, "user_reply") for cls in self.classes.values())

    @property
    def rewarding_kinds(self) -> list[type]:
        return [cls for cls in self.classes.values() if hasattr(cls, "get_reward")]

    def name_for(self, prompt: Prompt) -> str | None:
        """Returns the key of this row's environment."""
        name = None if None in self.factories or not self.factories else prompt.columns.get("environment")
        if self.factories and name not in list(self.factories):
            raise InputError(
                f"{prompt.location}: the column 'environment' is {name!r}. "
                f"Give one of environment_factory's names: {', '.join(map(repr, self.factories))}."
            )
        return name

    def factory_for(self, prompt: Prompt, seed: int) -> Function:
        """Returns the function that makes this row's environment."""
        name = self.name_for(prompt)
        if self._fork_server:
            return partial(self._fork_server.make_environment, self.factories[name], self.classes[name], seed)
        return self.factories[name]

    def new_worker(self) -> Worker:
        # An isolated call cannot hold this process's GIL, so it must not be blamed for what does.
        return Worker(self.timeout) if self._fork_server else _WatchedWorker(self.timeout, self._watchdog)

    def schemas_for(self, prompt: Prompt) -> list[dict[str, Any]]:
        """Returns the JSON schemas of the tools that this row's episodes can call."""
        cls = self.classes.get(self.name_for(prompt))
        methods = [getattr(cls, name) for name in tool_names(cls)] if cls else []
        schemas = [*map(_schema_of, self._functions), *self._mcp_schemas, *map(_schema_of, methods)]
        names = [schema["function"]["name"] for schema in schemas]
        if twice := next((name for name in names if names.count(name) > 1), None):
            raise InputError(f"Two tools are named {twice!r}, so a call could mean either. Rename one.")
        return schemas

    def check_columns(self, names: Collection[str]) -> None:
        for cls in self.classes.values():
            for parameter in list(inspect.signature(cls.reset).parameters.values())[1:]:  # type: ignore[attr-defined]
                is_named = parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
                if (
                    is_named
                    and parameter.default is parameter.empty
                    and parameter.name not in {*names, "prompt", "seed"}
                ):
                    raise InputError(
                        f"{cls.__name__}.reset needs the argument {parameter.name!r}, but the columns are "
                        f"{listed(['prompt', *names])}. Add that column, or rename the argument."
                    )

    def _isolated(self, tool: Function) -> Function:
        return partial(self._fork_server.call_tool, tool) if self._fork_server else tool

    def _class_made_by(self, factory: Function, label: str) -> type:
        """A factory that is not itself the class is called once more, to see what it makes."""
        cls = factory if isinstance(factory, type) else None
        if cls is None:
            try:
                with closing(Worker(self.timeout)) as worker:
                    trial = worker.call(factory)
                    cls = type(trial)
                    worker.call(getattr(trial, "close", lambda: None))
            except USER_ERRORS as error:
                raise InputError(
                    f"The environment {label!r} raised {describe_exception(error)}. Fix its code."
                ) from error
        if not callable(getattr(cls, "reset", None)):
            raise InputError(
                f"The environment {label!r} makes a {cls.__name__}, which has no reset(). Add that method."
            )
        return cls


class _WatchedWorker(Worker):
    def __init__(self, seconds: float, watchdog: Watchdog) -> None:
        super().__init__(seconds)
        self._watchdog = watchdog

    def call(self, function: Callable[[], object]) -> object:
        named = function.func if isinstance(function, partial) else function
        name = getattr(named, "__name__", type(named).__name__)
        # glibc gives each thread a heap, and each would otherwise keep the room that a huge result took.
        with self._watchdog.watching(name), returning_freed_memory():
            return super().call(function)


def _as_tool(loaded: UserObject) -> Function:
    """A `functools.partial` is described by its function, less the arguments that it has bound."""
    bound = loaded.value
    if hasattr(bound, "__name__"):
        return bound
    if not isinstance(bound, partial):
        raise InputError(f"The tool {loaded.name!r} is an object, not a function. Give one of its methods.")

    def tool(**arguments: object) -> object:
        if fixed := arguments.keys() & bound.keywords.keys():
            raise TypeError(f"{loaded.name}() got an unexpected keyword argument {min(fixed)!r}")
        return bound(**arguments)

    signature = inspect.signature(bound)
    free = [one for one in signature.parameters.values() if one.name not in bound.keywords]
    update_wrapper(tool, bound.func)
    tool.__name__ = loaded.name
    tool.__signature__ = signature.replace(parameters=free)  # type: ignore[attr-defined]
    shown = {"return", *(one.name for one in free)}
    tool.__annotations__ = {name: hint for name, hint in tool.__annotations__.items() if name in shown}
    return tool


def tool_names(cls: type) -> list[str]:
    """Returns an environment's public methods in alphabetical order, as TRL does."""
    methods = inspect.getmembers(cls, inspect.isfunction)
    return [name for name, _ in methods if not name.startswith("_") and name not in _NOT_TOOLS]


@cache
def _schema_of(function: Function) -> dict[str, Any]:
    from transformers.utils import get_json_schema

    try:
        return get_json_schema(function)
    except Exception as error:  # Its errors share no base class.
        name = getattr(function, "__qualname__", function.__name__)
        raise InputError(
            f"The tool {name!r} cannot be described to the model: "
            f"{str(error).rstrip('.')}. Give a function with type hints, and a docstring whose Args: section "
            "describes each argument. Start a method's name with _ if it is no tool."
        ) from error
