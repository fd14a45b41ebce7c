"""Figures at column width: panels of lines with intervals, in the colours of Okabe and Ito."""

import math
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.ticker import MaxNLocator, NullLocator

from fl_dp.evaluation.intervals import Estimate
from fl_dp.reporting.runs.cell import within
from fl_dp.reporting.words import about, name_of

WIDTH = 345 / 72.27  # inches: the text of LaTeX's article
HEIGHT = 510 / 72.27  # of its page, less a caption
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999")
MARKERS = "os^Dv<>P"
DASHES = ("--", ":", "-.", (0, (8, 2)), (0, (3, 1, 1, 1, 1, 1)), (0, (2, 4)))  # for baselines
STYLE: Any = {
    "text.parse_math": False,  # a $ in a user's name is a dollar sign
    "font.size": 8.5,
    "axes.titlesize": 8.5,
    "figure.titlesize": 8.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#e8e8e8",
    "legend.frameon": False,
    "legend.columnspacing": 1.2,
    "legend.labelspacing": 0.3,
    "pdf.fonttype": 42,
}
_ACROSS = 2  # panels
_LETTERS, _LINE = 68, 0.17  # that fit across a figure; the height of a line of them


@dataclass(frozen=True, eq=False)
class Line:
    label: str
    points: dict[Any, Estimate]
    colour: int
    style: Any = "-"
    level: bool = False  # its one point holds across the whole axis
    reference: bool = False  # a baseline's, which is grey and has no marks


@dataclass(frozen=True)
class Panel:
    x: str
    y: str  # a metric, which gives the axis its range; or else any label
    lines: Sequence[Line]
    scale: Literal["log", "linear", "names", "rounds"] = "linear"
    title: str = ""
    log_above: float = 0  # if set, y is linear up to this, and logarithmic above
    y_label: str = ""
    y_span: tuple[float, float] | None = None


def _legend_columns(labels: Sequence[str]) -> int:
    return max(_LETTERS // (max(map(len, labels), default=0) + 7), 1)


def new_figure(
    rows: Sequence[tuple[int, Sequence[str]]], title: str = ""
) -> tuple[Figure, list[SubFigure]]:
    """A figure with a subfigure for each row, given as its panel count and legend labels."""
    heights = []
    for count, labels in rows:
        lines = sum(math.ceil(len(label) / (_LETTERS - 7)) for label in labels)
        panels = 2.6 if count == 1 else 1.95 * math.ceil(count / _ACROSS)
        heights.append(panels + _LINE * math.ceil(lines / _legend_columns(labels)) + 0.1)
    title = textwrap.fill(title, _LETTERS)
    height = sum(heights) + _LINE * len(title.splitlines())
    figure = Figure(
        (WIDTH, min(height, HEIGHT) if height < 1.3 * HEIGHT else height), layout="constrained"
    )
    if title:
        figure.suptitle(title)
    return figure, list(figure.subfigures(len(rows), 1, squeeze=False, height_ratios=heights)[:, 0])


def slots(part: SubFigure, count: int, share_x: bool = False, share_y: bool = False) -> list[Axes]:
    places = part.add_gridspec(math.ceil(count / _ACROSS), min(count, _ACROSS))
    first = part.add_subplot(places[0])
    shared = {"sharex": first if share_x else None, "sharey": first if share_y else None}
    each = [first, *(part.add_subplot(places[index], **shared) for index in range(1, count))]
    # So that a line at 0 does not hide behind the axis. This resets the ticks, so it comes first.
    for axes in each:
        axes.spines[["left", "bottom"]].set_position(("outward", 3))
    return each


def add_legend(part: SubFigure, handles: dict[str, Any]) -> None:
    named = {textwrap.fill(label, _LETTERS - 7): each for label, each in handles.items() if label}
    if named:
        columns = _legend_columns(list(handles))
        part.legend(named.values(), named, loc="outside lower center", ncols=columns)


def label_axes(axes: Axes, x: str, y: str, title: str = "") -> None:
    spec = axes.get_subplotspec()
    letters = _LETTERS // (spec.get_geometry()[1] if spec else 1) - 6
    lines = (textwrap.fill(line, letters) for line in title.splitlines())
    axes.set(xlabel=textwrap.fill(name_of(x), letters + 2), title="\n".join(lines))
    axes.set_ylabel(textwrap.fill(name_of(y), 17))


def keep_in_range(axes: Axes, x: str, y: str, y_span: tuple[float, float] | None = None) -> None:
    """Limit each axis to the values that its metric can take."""
    for (low, high), shown, limit in (
        (about(x).limits, axes.get_xlim(), axes.set_xlim),
        (y_span or about(y).limits, axes.get_ylim(), axes.set_ylim),
    ):
        limit(max(shown[0], low), min(shown[1], high))


def grid(panels: Sequence[Sequence[Panel]], title: str = "", share_y: bool = False) -> Figure:
    """A figure from rows of panels, which wrap. Rows with the same lines share one legend."""
    labels = (
        [line.label for panel in row for line in panel.lines if line.points] for row in panels
    )
    legends = [tuple(dict.fromkeys(filter(None, own))) for own in labels]
    legends = [() if own in legends[i + 1 : i + 2] else own for i, own in enumerate(legends)]
    figure, parts = new_figure(list(zip(map(len, panels), legends, strict=True)), title)
    for row, part, legend in zip(panels, parts, legends, strict=True):
        handles: dict[str, Any] = {}
        places = slots(part, len(row), share_y=share_y)
        for axes, panel in zip(places, row, strict=True):
            handles |= _draw(axes, panel)
        for axes, panel in zip(places, row, strict=True):
            _cut_long_bars(axes, row if share_y else [panel])
            keep_in_range(axes, panel.x, panel.y, panel.y_span)
        add_legend(part, handles if legend else {})
    return figure


def _cut_long_bars(axes: Axes, panels: Sequence[Panel]) -> None:
    """Let an outlying error bar run off the panel, so that it does not flatten the rest."""
    points = [y[:3] for panel in panels for line in panel.lines for y in line.points.values()]
    points = [point for point in points if np.isfinite(point).all()]
    if len(points) < 4 or any(panel.log_above for panel in panels):
        return
    mean, low, high = np.array(points).T
    reach = max(np.ptp(mean), np.quantile(high - low, 0.75))
    if reach and (high.max() > mean.max() + 2 * reach or low.min() < mean.min() - 2 * reach):
        ends = max(low.min(), mean.min() - reach), min(high.max(), mean.max() + reach)
        axes.set_ylim(ends[0] - reach / 20, ends[1] + reach / 20)


def _label_x(axes: Axes, ticks: dict[float, str]) -> None:
    """Set the x ticks, and tilt their labels if they would touch."""
    spec = axes.get_subplotspec()
    letters = 56 if spec is None or spec.get_geometry()[1] == 1 else 22
    crowded = len(ticks) * (max(map(len, ticks.values()), default=0) + 0.5) > letters
    tilt: Any = {"rotation": 40, "ha": "right", "rotation_mode": "anchor"} if crowded else {}
    axes.set_xticks(list(ticks), list(ticks.values()), **tilt)


def log_places(axes: Axes, values: Sequence[float]) -> dict[float, float]:
    """A logarithmic x axis, with infinity a step beyond the largest value."""
    finite = sorted({value for value in values if value < math.inf})
    places = {value: value for value in finite}
    ticks: dict[float, str] = {}
    least = (max(finite) * 10 ** (math.inf in values) / min(finite)) ** (1 / 8) if finite else 1
    for value in finite:  # those that are too close to the last would overprint it
        if not ticks or value >= max(ticks) * least:
            ticks[value] = f"{value:g}"
    if math.inf in values:
        places[math.inf] = 10 * max(finite, default=1)
        ticks[places[math.inf]] = "no DP"
    axes.set_xscale("log")
    _label_x(axes, ticks)
    axes.xaxis.set_minor_locator(NullLocator())
    return places


def _places(axes: Axes, panel: Panel) -> dict[Any, float]:
    values = list(dict.fromkeys(x for line in panel.lines if not line.level for x in line.points))
    if panel.scale == "log":
        return log_places(axes, values)
    if panel.scale == "names":
        _label_x(axes, {place: str(value)[-18:] for place, value in enumerate(values)})
        axes.set_xlim(-0.5, len(values) - 0.5)
        return {value: place for place, value in enumerate(values)}
    whole = all(isinstance(value, int) for value in values)
    axes.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10], integer=whole))
    return {value: value for value in values}


def _draw(axes: Axes, panel: Panel) -> dict[str, Any]:
    places, handles = _places(axes, panel), dict[str, Any]()
    lines = [line for line in panel.lines if line.points]
    marked = [line for line in lines if not (line.level or line.reference)]
    for line in lines:
        colour = "0.35" if line.reference else COLOURS[line.colour % 8]
        look: Any = {"color": colour, "linestyle": line.style, "linewidth": 1.1}
        if line.level:
            handles[line.label] = axes.axhline(next(iter(line.points.values())).mean, **look)
            continue
        points = sorted((places[x], *within(y, panel.y)[:3]) for x, y in line.points.items())
        x, mean, low, high = np.array(points).T
        if line.reference and panel.scale == "names":
            handles[line.label] = axes.hlines(mean, x - 0.4, x + 0.4, **look)
        elif line.reference or (panel.scale == "rounds" and len(x) > 1):
            handles[line.label] = axes.plot(x, mean, **look)[0]
            if not line.reference:
                axes.fill_between(x, low, high, color=colour, alpha=0.15, lw=0)
        else:
            # A line joins numbers only: neither categories, nor the largest ε and no DP.
            joined = (x != places.get(math.inf)) & (panel.scale != "names")
            if panel.scale == "names":  # side by side, so that the bars do not overlap
                x = x + (marked.index(line) - (len(marked) - 1) / 2) * min(0.15, 0.7 / len(marked))
            look |= {"marker": MARKERS[line.colour % 8], "markersize": 3.5}
            look |= {"markerfacecolor": "white"} if line.style != "-" else {}
            bars = np.maximum([mean - low, high - mean], 0)
            style = look | {"linestyle": "none", "capsize": 1.5, "elinewidth": 0.7}
            handles[line.label] = axes.errorbar(x, mean, bars, **style)[0]
            if joined.any():
                handles[line.label] = axes.plot(x[joined], mean[joined], **look)[0]
    if panel.log_above:
        axes.set_yscale("symlog", linthresh=panel.log_above)
        axes.set_ylim(bottom=0)
        axes.yaxis.set_major_formatter("{x:g}")
    label_axes(axes, panel.x, panel.y_label or panel.y, panel.title)
    return handles
