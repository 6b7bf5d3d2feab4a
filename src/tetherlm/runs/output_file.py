"""The JSON Lines file that `eval` and `generate` write their completions to."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress

from tetherlm.errors import InputError, RunError
from tetherlm.files import expand_home
from tetherlm.runs import strict_json
from tetherlm.settings import OutputOptions

Write = Callable[[Iterable[Mapping[str, object]]], None]


def check_output(options: OutputOptions, inputs: Iterable[str]) -> None:
    if options.output is None:
        return
    with suppress(OSError):  # It need not exist.
        path = expand_home(options.output)
        if path.exists() and any(
            expand_home(name).exists() and path.samefile(expand_home(name)) for name in inputs
        ):
            raise InputError(f"{options.output} is the file of prompts. Choose another --output.")
        if path.is_file() and path.stat().st_size and not options.overwrite:
            raise InputError(f"{options.output} exists. Choose another --output, or pass --overwrite.")


@contextmanager
def opened_output(name: str | None) -> Iterator[Write]:
    """Rows are on disk as soon as they are written, so a stopped command leaves those that it had."""
    if name is None:
        yield lambda _: None
        return
    path = expand_home(name)
    with _explained(name):
        path.parent.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)

    def write(rows: Iterable[Mapping[str, object]]) -> None:
        with _explained(name), open(descriptor, "wb", closefd=False) as file:
            file.writelines(map(strict_json.encode, rows))

    try:
        yield write
    finally:
        os.close(descriptor)


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(f"Could not write {name}: {error.strerror}. Choose another --output.") from error
