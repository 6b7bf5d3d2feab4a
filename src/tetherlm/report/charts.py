"""The geometry of a line chart. Positions are percentages of the plot, so that it fits any width."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from tetherlm.report.formatting import percent
from tetherlm.report.history import MetricPoint

_SMOOTHED_FROM = 60
_MAX_MARKERS = 25


@dataclass(frozen=True)
class Curve:
    label: str
    colour: int
    points: Sequence[MetricPoint]
    # Occasional measurements: never smoothed, and drawn as dots while they are few.
    sparse: bool = False
    # Horizontal positions, where they are not the points' steps.
    x_values: Sequence[float] | None = None


class Marker(NamedTuple):
    x: float
    y: float
    low: float
    high: float


@dataclass(frozen=True)
class SvgCurve:
    label: str
    colour: int
    dashed: bool
    line: str
    raw: str
    band: str
    markers: list[Marker]


@dataclass(frozen=True)
class Chart:
    title: str
    note: str
    x_label: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    traces: list[SvgCurve]


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    ticks: list[tuple[float, str]]
    scale: Callable[[float], float] = float

    def place(self, value: float) -> float:
        return round(100 * (self.scale(value) - self.scale(self.low)) / self._span, 1)

    @property
    def _span(self) -> float:
        return self.scale(self.high) - self.scale(self.low)


def chart(
    title: str,
    note: str,
    curves: Sequence[Curve],
    *,
    x_label: str = "step",
    share: bool = False,
    log: bool = False,
) -> Chart | None:
    """None if there is nothing to draw. `log` allows a log scale, for values that span a wide range."""
    curves = [curve for curve in curves if curve.points]
    if not curves:
        return None
    xs = [x for curve in curves for x in _x_values(curve)]
    low = min(point.low for curve in curves for point in curve.points)
    high = max(point.high for curve in curves for point in curve.points)
    if x_label == "step":
        last_step = max(point.last_step for curve in curves for point in curve.points)
        x_axis = linear_axis(0, max(last_step, 1), whole=True)
    else:
        x_axis = linear_axis(min(xs), max(xs))
    if share:
        y_axis = Axis(min(0, low), max(1, high), [(tick / 4, percent(tick / 4)) for tick in range(5)])
    elif log and low > 1e-30 and high > 50 * low:
        y_axis, note = _log_axis(low, high), f"{note}, log scale"
    else:
        y_axis = linear_axis(low, high)
    return Chart(
        title,
        note,
        x_label,
        [(x_axis.place(value), label) for value, label in x_axis.ticks],
        [(round(100 - y_axis.place(value), 1), label) for value, label in y_axis.ticks],
        [_svg_curve(curve, x_axis, y_axis) for curve in curves],
    )


def smoothed(values: Sequence[float], radius: int) -> list[float]:
    """A centred moving mean. It narrows toward the start, where curves are steep and it would bend them."""
    radii = (min(radius, index) for index in range(len(values)))
    return [fmean(values[index - each : index + each + 1]) for index, each in enumerate(radii)]


def linear_axis(low: float, high: float, *, whole: bool = False) -> Axis:
    """An axis with round ticks. With `whole` they are integers, and the axis ends where the data does."""
    if high - low <= max(1e-5 * abs(high), 1e-30):
        padding = abs(high) / 10 if abs(high) > 1e-30 else 1
        low, high = (low if low == 0 else low - padding), high + padding
    unit = 10.0 ** math.floor(math.log10((high - low) / 5))
    gap = next(unit * factor for factor in (1, 2, 5, 10, 20) if unit * factor >= (high - low) / 5)
    if whole:
        gap = max(gap, 1)
        first, last = math.ceil(low / gap), math.floor(high / gap)
    else:
        first, last = math.floor(low / gap + 1e-9), math.ceil(high / gap - 1e-9)
        low, high = first * gap, last * gap
    return Axis(low, high, [(index * gap, _tick_label(index * gap)) for index in range(first, last + 1)])


def _log_axis(low: float, high: float) -> Axis:
    first, last = math.floor(math.log10(low)), math.ceil(math.log10(high))
    powers = range(first, last + 1, math.ceil((last - first) / 5))
    return Axis(10.0**first, 10.0**last, [(10.0**p, _tick_label(10.0**p)) for p in powers], math.log10)


def _tick_label(value: float) -> str:
    if 1e3 <= abs(value) < 1e9:
        return f"{value / 1e3:.7g}k" if abs(value) < 1e6 else f"{value / 1e6:.7g}M"
    return f"{value:.7g}".replace("e-0", "e-")


def _x_values(curve: Curve) -> Sequence[float]:
    return [point.step for point in curve.points] if curve.x_values is None else curve.x_values


def _svg_curve(curve: Curve, x_axis: Axis, y_axis: Axis) -> SvgCurve:
    def height(value: float) -> float:
        return round(100 - y_axis.place(value), 1)

    def path(values: Sequence[float], order: int = 1) -> str:
        return " ".join([f"{x:g},{height(value):g}" for x, value in zip(xs, values, strict=True)][::order])

    xs = [x_axis.place(x) for x in _x_values(curve)]
    means = [point.mean for point in curve.points]
    dotted = len(xs) == 1 or (curve.sparse and len(xs) <= _MAX_MARKERS)
    line, raw, band = path(means), "", ""
    if not dotted and any(point.low < point.high for point in curve.points):
        band = f"{path([p.high for p in curve.points])} {path([p.low for p in curve.points], -1)}"
    if not curve.sparse and len(xs) >= _SMOOTHED_FROM:
        line, raw = path(smoothed(means, len(xs) // _SMOOTHED_FROM + 1)), "" if band else line
    markers = [
        Marker(x, height(p.mean), height(p.low), height(p.high))
        for x, p in zip(xs, curve.points, strict=True)
    ]
    dashed = curve.sparse and curve.x_values is None
    if dashed and len(xs) == 2:  # Nothing is known of the way from "before" to "after".
        line = ""
    return SvgCurve(curve.label, curve.colour, dashed, line, raw, band, markers if dotted else [])
