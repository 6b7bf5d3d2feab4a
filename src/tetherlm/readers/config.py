"""Reads the small files that are needed whole, such as a config."""

import os
import re
import tomllib
from typing import Any

from tetherlm.errors import InputError
from tetherlm.readers.paths import open_file
from tetherlm.readers.streams import FileStream
from tetherlm.text import excerpt, first_line, size_text

MAX_CONFIG_SIZE = 2**20  # characters


def read_text(path: str | os.PathLike[str]) -> str:
    name, text = os.fspath(path), ""
    with open_file(name) as file:
        for chunk in FileStream(file, name).text():
            if len(text := text + chunk) > MAX_CONFIG_SIZE:
                raise InputError(f"{name} is too large: over {size_text(MAX_CONFIG_SIZE)}. Check the path.")
    return text


def read_toml(path: str | os.PathLike[str]) -> dict[str, Any]:
    text = read_text(path)
    try:
        return tomllib.loads(text.removesuffix("\x1a"))  # DOS's end-of-file mark
    except (ValueError, RecursionError) as error:
        number = re.search(r"\(at line (\d+),", str(error))
        lines = text.split("\n")
        line = f" The line is {excerpt(lines[int(number[1]) - 1])}." if number else ""
        raise InputError(
            f"{path} is not valid TOML: {first_line(error)}.{line} Write each setting once, on its own line, "
            "with text in straight quotation marks: kl = \"k1-reward\", prompts = 'C:\\data', beta = 0.1, "
            "overwrite = true."
        ) from None
