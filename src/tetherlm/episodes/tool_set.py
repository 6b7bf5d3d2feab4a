"""A job's tools and environments, loaded and checked before any model is."""

import hashlib
import inspect
from collections.abc import Callable, Collection, Mapping
from contextlib import closing
from functools import cache
from typing import Any

from tetherlm.errors import InputError
from tetherlm.prompts.prompt_set import Prompt
from tetherlm.rewards.calling import Worker
from tetherlm.rewards.failure import USER_ERRORS, describe_exception
from tetherlm.rewards.fingerprint import code_of
from tetherlm.rewards.loading import LoadedFiles, load_object
from tetherlm.settings import TaskOptions
from tetherlm.text import listed

Function = Callable[..., object]

_NOT_TOOLS = ("reset", "get_reward", "user_reply", "close")
# More than any token of ordinary text has.
_CHARACTERS_A_TOKEN = 256


class ToolSet:
    """`factories` and `classes` are keyed by a row's `environment` column, or by None if there is one."""

    def __init__(self, options: TaskOptions, files: LoadedFiles) -> None:
        self.timeout = options.tool_timeout
        self.longest_result = options.max_completion_length * _CHARACTERS_A_TOKEN
        tools = [load_object(spec, "tool", files) for spec in options.tools or ()]
        given = options.environment_factory
        specs = given if isinstance(given, Mapping) else {} if given is None else {None: given}
        factories = {name: load_object(spec, "environment", files) for name, spec in specs.items()}
        self.tools = {getattr(tool.value, "__name__", tool.name): tool.value for tool in tools}
        self._functions = [tool.value for tool in tools]
        self.factories = {name: factory.value for name, factory in factories.items()}
        self.classes = {name: self._class_made_by(one.value, one.label) for name, one in factories.items()}
        labels = {name: factory.label for name, factory in factories.items()}
        self.labels = {
            "tools": [tool.label for tool in tools] or None,
            "environment_factory": labels.get(None, labels or None),
        }
        code = [*(one.code for one in (*tools, *factories.values())), *map(code_of, self.classes.values())]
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
        return self.factories[self.name_for(prompt)]

    def new_worker(self) -> Worker:
        return Worker(self.timeout)

    def schemas_for(self, prompt: Prompt) -> list[dict[str, Any]]:
        """Returns the JSON schemas of the tools that this row's episodes can call."""
        cls = self.classes.get(self.name_for(prompt))
        methods = [getattr(cls, name) for name in tool_names(cls)] if cls else []
        schemas = list(map(_schema_of, [*self._functions, *methods]))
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
        raise InputError(
            f"The tool {getattr(function, '__qualname__', function)!r} cannot be described to the model: "
            f"{str(error).rstrip('.')}. Give a function with type hints, and a docstring whose Args: section "
            "describes each argument. Start a method's name with _ if it is no tool."
        ) from error
