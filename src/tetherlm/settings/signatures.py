"""Gives the public functions a keyword for each of their settings, for type checkers, editors and `help`."""

import inspect
import textwrap
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar, cast

from tetherlm.settings.base import Settings, option
from tetherlm.settings.training import TrainerSettings
from tetherlm.settings.types import Accepts, Parsed

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Keywords = ParamSpec("Keywords")
Result = TypeVar("Result")


class TokenizerKeyword(Settings):
    tokenizer: Parsed["PreTrainedTokenizerBase | None", Any] = option(None, "A loaded model's tokenizer.")


class TrainerKeywords(TokenizerKeyword, TrainerSettings): ...


def signature_of(
    keywords: Callable[Keywords, Settings],
) -> Callable[[Callable[..., Result]], Callable[Keywords, Result]]:
    """Declares that a function with `**options` takes the fields of the class `keywords`."""
    return lambda function: _documented(function, cast(type[Settings], keywords))


def init_signature_of(
    keywords: Callable[Keywords, Settings],
) -> Callable[[Callable[..., None]], Callable[Concatenate[Any, Keywords], None]]:
    """`signature_of` for a class's `__init__`."""
    return lambda function: _documented(function, cast(type[Settings], keywords))


def _documented(function: Any, keywords: type[Settings]) -> Any:
    signature, fields = inspect.signature(function), keywords.model_fields
    parameters = {
        name: one for name, one in signature.parameters.items() if one.kind is one.POSITIONAL_OR_KEYWORD
    }
    for name, field in sorted(fields.items(), key=lambda item: not item[1].is_required()):
        accepted = next(
            (one.annotation for one in field.metadata if isinstance(one, Accepts)), field.annotation
        )
        default = inspect.Parameter.empty if field.is_required() else field.default
        keyword = inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default)
        parameters[name] = parameters.get(name, keyword).replace(annotation=accepted)
    function.__signature__ = signature.replace(parameters=list(parameters.values()))
    lines = "\n".join(f"{name}: {fields[name].description}" for name in parameters if name in fields)
    function.__doc__ = (
        f"{inspect.cleandoc(function.__doc__ or '')}\n\nArgs:\n{textwrap.indent(lines, '    ')}"
    )
    return function
