"""Compiles the kernels, in a second or two, and calls them."""

import ctypes
import os
import shlex
import struct
import subprocess
import tempfile
from functools import cache
from importlib import resources
from pathlib import Path

import torch
from torch import Tensor

_SOURCES = (
    "common.h",
    "attention.h",
    "linear.c",
    "tree_attention.c",
    "decode_attention.c",
    "pointwise.c",
    "logits.c",
    "decode_layers.c",
)
# Nothing here reorders sums or assumes that numbers are finite.
_FLAGS = "-O3 -march=native -fno-math-errno -fno-trapping-math -fopenmp -shared -fPIC"

Argument = Tensor | int | float | None


class CompilerError(Exception):
    """Why there are no kernels."""


@cache
def library(dtype: torch.dtype) -> ctypes.CDLL:
    """Nothing is kept on disk, so no stale or foreign build is ever loaded."""
    source = "".join(resources.files(__package__).joinpath(name).read_text() for name in _SOURCES)
    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder, "kernels.so")
        command = [
            *shlex.split(os.environ.get("CC", "cc")),
            *_FLAGS.split(),
            "-x",
            "c",
            "-",
            "-o",
            str(built),
            "-lm",
        ]
        try:
            defines = ["-DBFLOAT16"] * (dtype == torch.bfloat16)
            subprocess.run([*command, *defines], input=source, text=True, capture_output=True, check=True)
            return ctypes.CDLL(str(built))
        except (OSError, subprocess.CalledProcessError) as error:
            raise CompilerError(getattr(error, "stderr", None) or error) from error


def call(name: str, *arguments: Argument | bytes) -> None:
    """The first argument sets the element type. Tensors must be contiguous; the thread count is added."""
    first = arguments[0]
    assert isinstance(first, Tensor)
    words = (
        one if isinstance(one, bytes) else _as_word(one) for one in (*arguments, torch.get_num_threads())
    )
    getattr(library(first.dtype), name)(*words)


def as_struct(*fields: Argument) -> bytes:
    """A C struct of pointers, sizes and doubles. The caller keeps its tensors alive."""
    numbers = [field if isinstance(field, (int, float)) else _as_integer(field) for field in fields]
    return struct.pack("".join(["d" if type(number) is float else "q" for number in numbers]), *numbers)


def panels(rows: int, depth: int, dtype: torch.dtype) -> Tensor:
    """Space for `rows` of `depth` features, in the order of linear.c."""
    panel = library(dtype).panel_width()
    return torch.empty(-(-rows // panel) * panel * depth, dtype=torch.float32)


def _as_word(value: Argument) -> ctypes.c_double | ctypes.c_int64:
    return ctypes.c_double(value) if isinstance(value, float) else ctypes.c_int64(_as_integer(value))


def _as_integer(value: Tensor | int | None) -> int:
    if isinstance(value, Tensor):
        assert value.is_cpu and value.is_contiguous()
        return value.data_ptr()
    return value or 0
