"""Filling the page's templates. Every value is escaped on its way in."""

from collections.abc import Sequence
from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined

from tetherlm.report import conversations, findings, tables, wording
from tetherlm.report.history import RunHistory, number_at
from tetherlm.report.panels import panels
from tetherlm.text import visible


def render(runs: Sequence[RunHistory]) -> str:
    return _environment().get_template("report.html").render(runs=runs, charts=panels(runs))


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("tetherlm.report"),
        autoescape=True,
        finalize=_harmless,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(
        conversations=conversations, findings=findings, tables=tables, wording=wording, number_at=number_at
    )
    return environment


def _harmless(value: object) -> object:
    # A macro's output is a subclass of str, and has been through here already.
    return visible(value) if type(value) is str else value
