"""Finds the source of a function or class, so that a resumed run can tell whether it was edited."""

import inspect
from contextlib import suppress
from functools import partial
from tokenize import TokenError
from types import CodeType, FunctionType


def code_of(function: object) -> bytes:
    """Returns its source, its plain default and partial arguments, and the source of its helpers.

    The rest of its file is left out: that is usually the training script, whose settings may change on
    resume. So are the values of outer variables, which may be counters, clocks or temporary paths.
    """
    return repr(_describe(function, set())).encode()


def _describe(value: object, seen: set[int]) -> object:
    if isinstance(value, str | bytes | int | float | complex):
        return value
    if isinstance(value, tuple):
        return [_describe(item, seen) for item in value]
    if isinstance(value, frozenset):
        return sorted(repr(_describe(item, seen)) for item in value)
    if isinstance(value, CodeType):  # Bytecode stands in where there is no source.
        return _describe((value.co_code, value.co_names, value.co_varnames, value.co_consts), seen)
    if not callable(value) or id(value) in seen:
        return None
    seen.add(id(value))
    if isinstance(value, FunctionType):
        defaults = (value.__defaults__, tuple((value.__kwdefaults__ or {}).items()))
        return _describe((_source(value.__code__), defaults, *_helpers(value)), seen)
    if isinstance(value, partial):
        return _describe((value.func, value.args, *sorted(value.keywords.items())), seen)
    if inspect.ismethod(value):
        return _describe((value.__func__, *_methods(value.__self__)), seen)
    return _describe((getattr(value, "__wrapped__", None), *_methods(value)), seen)


def _source(code: CodeType) -> str | CodeType:
    # A lambda's source is its whole line, which may also hold the run's settings.
    if code.co_name != "<lambda>":
        with suppress(OSError, SyntaxError, TokenError):
            return inspect.getsource(code)
    return code


def _methods(owner: object) -> list[object]:
    """A class is read method by method, since one in a notebook has no source as a whole."""
    cls = owner if isinstance(owner, type) else type(owner)
    members = [member for base in cls.__mro__ for member in vars(base).values()]
    members = [m.__func__ if isinstance(m, staticmethod | classmethod) else m for m in members]
    return [m for m in members if isinstance(m, FunctionType) and m.__module__ == cls.__module__]


def _helpers(function: FunctionType) -> list[object]:
    """Returns the functions that it closes over, and those of its own module that it uses."""
    named = map(function.__globals__.get, _names(function.__code__))
    helpers = [one for one in named if getattr(one, "__module__", None) == function.__module__]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The variable is not assigned yet.
            if isinstance(cell.cell_contents, FunctionType | partial):
                helpers.append(cell.cell_contents)
    return helpers


def _names(code: CodeType) -> list[str]:
    inner = [name for const in code.co_consts if isinstance(const, CodeType) for name in _names(const)]
    return [*code.co_names, *inner]
