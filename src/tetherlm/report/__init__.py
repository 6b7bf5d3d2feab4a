"""report.html: one offline page that shows a run, or overlays several."""

import os
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from tetherlm import files
from tetherlm.errors import InputError, RunError
from tetherlm.files import expand_home
from tetherlm.report import conversations, diagnosis, formatting, tables
from tetherlm.report.history import RunHistory, number_at, read_runs
from tetherlm.report.panels import panels
from tetherlm.runs.folder import REPORT
from tetherlm.text import visible


def write_report(
    run_folders: Sequence[str | os.PathLike[str]], output: str | os.PathLike[str] | None = None
) -> Path:
    """Write the page and return its path: by default report.html in a single run's folder, else here."""
    folders = [expand_home(folder) for folder in run_folders]
    if output is None:
        path = folders[0] / REPORT if len(folders) == 1 else Path(REPORT)
    else:
        path = expand_home(output)
    if path.exists() and not (path.is_file() and path.suffix.lower() in (".html", ".htm")):
        raise InputError(f"{path} exists and is not an .html file. Give --output a name such as {REPORT}.")
    page = render(read_runs(folders)).encode()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        # A draft for each process: `tetherlm report` may run while the trainer refreshes the same page.
        files.write_file(path, page, draft=files.partial(path.with_name(f"{path.name}.{os.getpid()}")))
    except OSError as error:
        raise RunError(
            f"Could not write {path}: {error.strerror}. `tetherlm report --output FILE` writes it elsewhere."
        ) from error
    return path


def render(runs: Sequence[RunHistory]) -> str:
    return _environment().get_template("report.html").render(runs=runs, charts=panels(runs))


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("tetherlm.report"),
        autoescape=True,
        finalize=_escape_controls,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(
        conversations=conversations, diagnosis=diagnosis, tables=tables, formatting=formatting
    )
    environment.globals["number_at"] = number_at
    return environment


def _escape_controls(value: object) -> object:
    # A macro's output is a subclass of str, and has been through here already.
    return visible(value) if type(value) is str else value
