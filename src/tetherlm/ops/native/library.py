"""Compiles the kernels, in a second or two, and calls them."""

import ctypes
import os
import shlex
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
    "few_rows.c",
    "tree_attention.c",
    "decode_attention.c",
    "pointwise.c",
    "logits.c",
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


def call(name: str, *arguments: Argument) -> None:
    """The first argument sets the element type. Tensors must be contiguous; the thread count is added."""
    first = arguments[0]
    assert isinstance(first, Tensor)
    getattr(library(first.dtype), name)(*map(as_word, (*arguments, torch.get_num_threads())))


def as_word(value: Argument) -> ctypes.c_double | ctypes.c_int64:
    if isinstance(value, Tensor):
        assert value.is_cpu and value.is_contiguous()
        return ctypes.c_int64(value.data_ptr())
    return ctypes.c_double(value) if isinstance(value, float) else ctypes.c_int64(value or 0)
