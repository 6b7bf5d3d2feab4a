"""Loads a user's function or class from FILE.py:NAME or package.module:NAME, or takes the object itself."""

import hashlib
import importlib
import inspect
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from tetherlm.errors import InputError
from tetherlm.files import expand_home
from tetherlm.rewards.failure import USER_ERRORS, describe_exception
from tetherlm.rewards.fingerprint import code_of
from tetherlm.text import excerpt

# The files that one job has run. Whatever it takes from one file shares that file's variables.
LoadedFiles = dict[Path, ModuleType]

_FORMS = "Write FILE.py:NAME or package.module:NAME."


class UserObject(NamedTuple):
    """`name` is for messages and metrics, `label` for run.json, and `code` for a fingerprint."""

    value: Callable[..., Any]
    name: str
    label: str
    code: bytes


def load_object(spec: object, what: str, files: LoadedFiles | None = None) -> UserObject:
    """`what` names it in messages, such as "tool". Give all of one job's calls the same `files`."""
    if callable(spec):
        return _from_object(spec)
    subject = f"The {what} {excerpt(spec)}"
    if not isinstance(spec, str):
        raise InputError(f"{subject} is neither a function nor a spec. {_FORMS}")
    subject = f"The {what} {spec!r}"
    if not names_an_object(spec):
        raise InputError(f"{subject} names no file or module. {_FORMS}")
    source, _, name = spec.rpartition(":")
    if source.endswith(".py"):
        module = _run_file(subject, source, {} if files is None else files)
    elif spec.endswith(".py"):
        raise InputError(f"{subject} names a file but no function or class. Write {spec}:NAME.")
    else:
        module = _import_module(subject, source)
    value = _member(f"{subject}: {source}", module, name)
    # It may have been imported from another file.
    modules = [module, sys.modules.get(getattr(value, "__module__", ""))]
    paths = [Path(path) for one in modules if (path := getattr(one, "__file__", None))]
    code = b"".join(path.read_bytes() for path in paths if path.is_file()) or code_of(value)
    return UserObject(value, name.rpartition(".")[2], spec, code)


def names_an_object(spec: str) -> bool:
    """Whether the text is meant as a file's or a module's member."""
    source, _, name = spec.rpartition(":")
    is_module = bool(name) and all(part.isidentifier() for part in source.split("."))
    return is_module or source.endswith(".py") or spec.endswith(".py")


def _from_object(value: Callable[..., Any]) -> UserObject:
    named = value
    while isinstance(named, partial) and not hasattr(named, "__name__"):
        named = named.func
    name = str(getattr(named, "__name__", type(named).__name__)).strip("<>")
    return UserObject(value, name, f"python:{name}", code_of(value))


def _member(subject: str, module: ModuleType, name: str) -> Callable[..., Any]:
    value: object = module
    for part in name.split("."):
        value = getattr(value, part, None)
    if callable(value):
        return value
    defined = (key for key, one in vars(module).items() if inspect.isfunction(one) or inspect.isclass(one))
    public = ", ".join(key for key in defined if not key.startswith("_"))
    fix = f"It has: {public}." if public else "It defines none."
    raise InputError(f"{subject} has no function or class {name!r}. {fix}")


def _run_file(subject: str, source: str, files: LoadedFiles) -> ModuleType:
    try:
        path = expand_home(source).resolve()
        text = path.read_bytes()
    except (OSError, ValueError, RuntimeError) as error:
        reason = getattr(error, "strerror", error)
        raise InputError(f"{subject}: cannot read {source!r} ({reason}). Check the path.") from None
    if path not in files:
        # Registered, since dataclasses and process pools look a module up by name.
        module = ModuleType(f"_tetherlm_file_{hashlib.sha256(bytes(path)).hexdigest()[:12]}")
        module.__file__ = str(path)
        sys.modules[module.__name__] = module
        _make_importable(path.parent)
        try:
            # Compiled afresh: a cached .pyc can miss an edit made within the same second.
            exec(compile(text, path, "exec"), vars(module))
        except USER_ERRORS as error:
            raise _failed_to_load(subject, error) from error
        files[path] = module
    return files[path]


def _import_module(subject: str, source: str) -> ModuleType:
    _make_importable(Path.cwd())
    try:
        return importlib.import_module(source)
    except USER_ERRORS as error:
        if isinstance(error, ModuleNotFoundError) and f"{source}.".startswith(f"{error.name}."):
            raise InputError(f"{subject}: there is no module {source!r}. {_FORMS}") from None
        raise _failed_to_load(subject, error) from error


def _make_importable(folder: Path) -> None:
    # Last, so that a user's random.py cannot take the place of a module that is imported later.
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    importlib.invalidate_caches()


def _failed_to_load(subject: str, error: BaseException) -> InputError:
    return InputError(f"{subject} failed to load: {describe_exception(error)}. Fix its code.")
