"""The types of options that accept more than they keep, such as a `Path` that is kept as text."""

import json
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Generic, Literal, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field

if TYPE_CHECKING:
    from torch.nn import Module
    from transformers import PretrainedConfig

    from tetherlm.corpus.corpus import Corpus

# A much larger factor overflows float32.
LARGEST = 1e30
_BYTE_UNITS = {"k": 1, "m": 2, "g": 3, "t": 4}

Given = TypeVar("Given", contravariant=True)
Kept = TypeVar("Kept", covariant=True)


@dataclass(frozen=True)
class Accepts:
    """The type that an option's keyword accepts, as `inspect.signature` shows it."""

    annotation: object


@dataclass(frozen=True)
class Metavar:
    """What --help calls a flag's value. The flag passes the value on as text."""

    name: str


class Parsed(Generic[Given, Kept]):
    """An option whose keyword accepts `Given`, and whose attribute holds `Kept`.

    Type checkers take the two types from a descriptor's methods. pydantic sees only `Kept`, so `Given` may be
    a string that names classes which are slow to import.
    """

    if TYPE_CHECKING:

        def __get__(self, settings: object, owner: object) -> Kept: ...
        def __set__(self, settings: object, value: Given) -> None: ...

    def __class_getitem__(cls, types: tuple[object, object]) -> object:
        given, kept = types
        return Annotated[kept, Accepts(given)]


def _size_in_bytes(value: object) -> object:
    if value is None or (isinstance(value, int | float) and value >= 2**20):
        return value
    size = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*([kmgt])(i?b)?\s*", str(value).lower())
    if not size:
        raise ValueError("give a size with a unit, such as 6GiB or 800MB")
    return int(float(size[1]) * (1000 if size[3] == "b" else 1024) ** _BYTE_UNITS[size[2]])


def _json_object(value: object) -> object:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError:
        raise ValueError('give a JSON object, such as {"enable_thinking": false}') from None


def _path_text(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _as_list(value: object) -> object:
    return value if value is None or isinstance(value, list | tuple) else [value]


def _usable_temperature(value: float) -> float:
    if 0 < value < 1e-30:
        raise ValueError("dividing by it would overflow; 0 is greedy")
    return value


def _known_device(value: str) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", value):
        raise ValueError("give auto, cpu, cuda or cuda:N")
    return value


def _on_or_off(value: object) -> object:
    return ("on" if value else "off") if isinstance(value, bool) else value


StrPath = str | os.PathLike[str]
Spec = str | Callable[..., object]
Switch = Literal["auto", "on", "off"]
Tracker = Literal["tensorboard", "wandb", "none"]
_AS_TEXT, _AS_LIST = BeforeValidator(_path_text), BeforeValidator(_as_list)
_Text = Annotated[str, Field(min_length=1)]
_Path = Annotated[_Text, _AS_TEXT]

PathText = Annotated[Parsed[StrPath, _Path], Metavar("PATH")]
OptionalPath = Annotated[Parsed[StrPath | None, _Path | None], Metavar("PATH")]
Paths = Annotated[Parsed[StrPath | Iterable[StrPath], list[_Path]], _AS_LIST, Metavar("PATH")]
Model = Annotated[Parsed["StrPath | Module", Any], _AS_TEXT, Metavar("MODEL")]
ModelOrConfig = Annotated[Parsed["StrPath | Module | PretrainedConfig", Any], _AS_TEXT, Metavar("MODEL")]
Reference = Annotated[Parsed["StrPath | Module | None", Any], _AS_TEXT, Metavar("MODEL")]
ReferenceOrFalse = Annotated[Parsed["StrPath | Module | Literal[False] | None", Any], _AS_TEXT]
Data = Annotated[Parsed["StrPath | Iterable[object] | Corpus", Any], _AS_TEXT, Metavar("PATH")]
Rows = Annotated[Parsed["StrPath | Iterable[object] | Corpus", Any], _AS_TEXT, Metavar("PATH...")]
OptionalRows = Annotated[
    Parsed["StrPath | Iterable[object] | Corpus | None", Any], _AS_TEXT, Metavar("PATH...")
]
Prompt = Annotated[Parsed[str | Sequence[Mapping[str, object]], Any], Metavar("TEXT")]
Function = Annotated[Parsed[Spec | None, Any], Metavar("SPEC")]
Functions = Annotated[Parsed[Spec | Sequence[Spec] | None, list[Any] | None], _AS_LIST, Metavar("SPEC")]
Command = Annotated[Parsed[str | Sequence[str] | None, str | list[str] | None], Metavar("COMMAND")]
Texts = Annotated[Parsed[str | Sequence[str] | None, list[_Text] | None], _AS_LIST]
Numbers = Annotated[Parsed[float | Sequence[float] | None, list[float] | None], _AS_LIST]
Trackers = Annotated[Parsed[Tracker | Sequence[Tracker] | None, list[Tracker] | None], _AS_LIST]
Size = Annotated[Parsed[str | float | None, int | None], BeforeValidator(_size_in_bytes), Metavar("SIZE")]
JsonObject = Annotated[
    Parsed[Mapping[str, object] | str | None, dict[str, Any] | None],
    BeforeValidator(_json_object),
    Metavar("JSON"),
]
FileOrObject = Annotated[Parsed[StrPath | Mapping[str, object] | None, Any], _AS_TEXT, Metavar("PATH")]
OnOrOff = Annotated[Parsed[Switch | bool, Switch], BeforeValidator(_on_or_off)]
Device = Annotated[str, AfterValidator(_known_device)]
Temperature = Annotated[float, AfterValidator(_usable_temperature)]
SaveDtype = Literal["float32", "bfloat16", "float16"]
Schedule = Literal["constant", "linear", "cosine"]
StopOrSkip = Literal["stop", "skip"]
