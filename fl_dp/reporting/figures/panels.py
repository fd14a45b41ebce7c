"""Figures at column width: panels of lines with intervals, in the colours of Okabe and Ito."""

import math
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Literal

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.ticker import MaxNLocator, NullLocator

from fl_dp.evaluation.intervals import Estimate
from fl_dp.reporting.runs.cell import within
from fl_dp.reporting.words import about, name_of, value_name
from fl_dp.tracking.params import spell

WIDTH = 345 / 72.27  # the width of the text in LaTeX's article, in inches
HEIGHT = 510 / 72.27  # the height of that text, less a caption
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999")
MARKERS = "os^Dv<>P"
DASHES = ("--", ":", "-.", (0, (8, 2)), (0, (3, 1, 1, 1, 1, 1)), (0, (2, 4)))  # for baselines
STYLE: Any = {
    "text.parse_math": False,  # a $ in a user's name is a dollar sign
    "font.size": 8.5,
    "axes.titlesize": 8.5,
    "axes.titley": 1.0,  # spares each drawing the search for a title's place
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
_PANELS_ACROSS = 2
_LETTERS_ACROSS = 68  # how many letters fit across a figure
_LEGEND_KEY = 7  # how many letters' room the key beside a legend's label takes
_LINE_HEIGHT = 0.17  # the height of a line of text, in inches


@dataclass(frozen=True, eq=False)
class Line:
    """One series of estimates in a panel."""

    label: str
    points: dict[Any, Estimate]  # by the value on the x axis
    colour: int  # an index into `COLOURS` and `MARKERS`
    style: Any = "-"  # a line style of Matplotlib
    level: bool = False  # whether its one point is drawn as a level across the whole axis
    reference: bool = False  # whether it is a baseline, which is grey and has no marks


@dataclass(frozen=True)
class Panel:
    """One pair of axes, with the lines to draw in it."""

    x: str  # a setting, or else any label
    y: str  # a metric, which gives the axis its range; or else any label
    lines: Sequence[Line]
    scale: Literal["log", "linear", "names", "rounds"] = "linear"
    title: str = ""
    log_above: float = 0  # if set, y is linear up to this, and logarithmic above
    y_label: str = ""
    y_span: tuple[float, float] | None = None


def _legend_columns(labels: Sequence[str]) -> int:
    """Count the columns of these labels that fit across a figure."""
    longest = max(map(len, labels), default=0)
    return max(_LETTERS_ACROSS // (longest + _LEGEND_KEY), 1)


def new_figure(
    rows: Sequence[tuple[int, Sequence[str]]], title: str = ""
) -> tuple[Figure, list[SubFigure]]:
    """Make an empty figure, and return it with a subfigure for each row.

    A row is given as its number of panels and its legend's labels, from which its height follows.
    """
    heights = []
    for count, labels in rows:
        panels_height = 2.6 if count == 1 else 1.95 * math.ceil(count / _PANELS_ACROSS)
        lines = sum(math.ceil(len(label) / (_LETTERS_ACROSS - _LEGEND_KEY)) for label in labels)
        legend_height = _LINE_HEIGHT * math.ceil(lines / _legend_columns(labels))
        heights.append(panels_height + legend_height + 0.1)
    title = textwrap.fill(title, _LETTERS_ACROSS)
    height = sum(heights) + _LINE_HEIGHT * len(title.splitlines())
    if height < 1.3 * HEIGHT:  # a figure that is only a little too tall is squeezed onto the page
        height = min(height, HEIGHT)
    figure = Figure((WIDTH, height), layout="constrained")
    if title:
        figure.suptitle(title)
    subfigures = figure.subfigures(len(rows), 1, squeeze=False, height_ratios=heights)
    return figure, list(subfigures[:, 0])


def add_subplots(
    subfigure: SubFigure, count: int, share_x: bool = False, share_y: bool = False
) -> list[Axes]:
    """Add so many empty panels to a subfigure, wrapping them into rows."""
    layout = subfigure.add_gridspec(math.ceil(count / _PANELS_ACROSS), min(count, _PANELS_ACROSS))
    first = subfigure.add_subplot(layout[0])
    shared = {"sharex": first if share_x else None, "sharey": first if share_y else None}
    subplots = [first]
    subplots += [subfigure.add_subplot(layout[index], **shared) for index in range(1, count)]
    # Moving the spines out keeps a line at 0 in view. It resets the ticks, so it comes first.
    for axes in subplots:
        axes.spines[["left", "bottom"]].set_position(("outward", 3))
    return subplots


def add_legend(subfigure: SubFigure, handles: dict[str, Any]) -> None:
    """Put a legend below a subfigure, of those of Matplotlib's handles that have a label."""
    letters = _LETTERS_ACROSS - _LEGEND_KEY
    wrapped = {textwrap.fill(label, letters): handle for label, handle in handles.items() if label}
    if wrapped:
        columns = _legend_columns(list(handles))
        subfigure.legend(wrapped.values(), wrapped, loc="outside lower center", ncols=columns)


def _panels_across(axes: Axes) -> int:
    """Count the panels that share the figure's width with this one, itself included."""
    spec = axes.get_subplotspec()
    return spec.get_geometry()[1] if spec else 1


def label_axes(axes: Axes, x: str, y: str, title: str = "") -> None:
    """Label a panel with the readable names of `x` and `y` and a title, all wrapped to fit."""
    letters = _LETTERS_ACROSS // _panels_across(axes) - 6
    lines = (textwrap.fill(line, letters) for line in title.splitlines())
    axes.set(xlabel=textwrap.fill(name_of(x), letters), title="\n".join(lines))
    axes.set_ylabel(textwrap.fill(name_of(y), 30 if _panels_across(axes) == 1 else 17))


def keep_in_range(axes: Axes, x: str, y: str, y_span: tuple[float, float] | None = None) -> None:
    """Limit each axis to the values that its metric can take."""
    left, right = axes.get_xlim()
    low, high = about(x).limits
    axes.set_xlim(max(left, low), min(right, high))
    bottom, top = axes.get_ylim()
    low, high = y_span or about(y).limits
    axes.set_ylim(max(bottom, low), min(top, high))


def grid(panels: Sequence[Sequence[Panel]], title: str = "", share_y: bool = False) -> Figure:
    """Draw rows of panels, which wrap. Successive rows with the same lines share one legend."""
    legends = [_labels(row) for row in panels]
    for index in range(len(legends) - 1):
        if legends[index] == legends[index + 1]:
            legends[index] = []
    figure, subfigures = new_figure(list(zip(map(len, panels), legends, strict=True)), title)
    for row, subfigure, legend in zip(panels, subfigures, legends, strict=True):
        handles: dict[str, Any] = {}
        subplots = add_subplots(subfigure, len(row), share_y=share_y)
        for axes, panel in zip(subplots, row, strict=True):
            handles |= _draw_panel(axes, panel)
        for axes, panel in zip(subplots, row, strict=True):
            _cut_long_bars(axes, row if share_y else [panel])
            keep_in_range(axes, panel.x, panel.y, panel.y_span)
        if legend:
            add_legend(subfigure, handles)
    return figure


def _labels(panels: Sequence[Panel]) -> list[str]:
    """List the distinct labels of the lines that these panels draw."""
    lines = (line for panel in panels for line in panel.lines)
    return list(dict.fromkeys(line.label for line in lines if line.points and line.label))


def _cut_long_bars(axes: Axes, panels: Sequence[Panel]) -> None:
    """Let an outlying error bar run off the panel, so that it does not flatten the rest."""
    points = [y[:3] for panel in panels for line in panel.lines for y in line.points.values()]
    points = [point for point in points if np.isfinite(point).all()]
    if len(points) < 4 or any(panel.log_above for panel in panels):
        return
    mean, low, high = np.array(points).T
    reach = max(np.ptp(mean), np.quantile(high - low, 0.75))
    if reach and (high.max() > mean.max() + 2 * reach or low.min() < mean.min() - 2 * reach):
        bottom = max(low.min(), mean.min() - reach)
        top = min(high.max(), mean.max() + reach)
        axes.set_ylim(bottom - reach / 20, top + reach / 20)


def _letters_for_a_tick(axes: Axes, count: int) -> float:
    """Find how many letters fit below each of so many ticks on the x axis."""
    return (56 if _panels_across(axes) == 1 else 22) / max(count, 1)


def _wrapped(name: str, letters: float) -> str:
    """Wrap a category's name, for which there is room for so many letters.

    Long names would flatten a panel. Close ticks get fewer lines, which do not touch if tilted.
    """
    lines = int(np.clip(letters / 2.4, 1, 3))
    width = max(int(letters) - 1, min(40 // lines, 30))
    return textwrap.fill(name, width, max_lines=lines, placeholder="…")


def _label_x(axes: Axes, ticks: dict[float, str]) -> None:
    """Set the x ticks, and tilt their labels if they would touch."""
    widths = [max(map(len, label.split("\n"))) for label in ticks.values()]
    room = _letters_for_a_tick(axes, len(ticks))
    crowded = any((left + right) / 2 + 0.5 > room for left, right in pairwise(widths))
    tilt: Any = {"rotation": 40, "ha": "right", "rotation_mode": "anchor"} if crowded else {}
    axes.set_xticks(list(ticks), list(ticks.values()), **tilt)


def use_log_x(axes: Axes, values: Sequence[float]) -> dict[float, float]:
    """Make the x axis logarithmic, and return the position on it of each value.

    Infinity is put at ten times the largest other value, and is labelled "no DP".
    """
    finite = sorted({value for value in values if value < math.inf})
    positions = {value: value for value in finite}
    if math.inf in values:
        positions[math.inf] = 10 * max(finite, default=1)
    ticks: dict[float, str] = {}
    if finite:
        # Labels that are less than an eighth of the axis apart would overprint each other.
        least_ratio = (max(positions.values()) / finite[0]) ** (1 / 8)
        for value in finite:
            if not ticks or value >= max(ticks) * least_ratio:
                ticks[value] = f"{value:g}"
    if math.inf in values:
        ticks[positions[math.inf]] = "no DP"
    axes.set_xscale("log")
    _label_x(axes, ticks)
    axes.xaxis.set_minor_locator(NullLocator())
    return positions


def _set_up_x(axes: Axes, panel: Panel) -> dict[Any, float]:
    """Set up the x axis for a panel's scale, and return the position on it of each x value."""
    values = list(dict.fromkeys(x for line in panel.lines if not line.level for x in line.points))
    if panel.scale == "log":
        return use_log_x(axes, values)
    if panel.scale == "names":
        room = _letters_for_a_tick(axes, len(values))
        names = (_wrapped(value_name(panel.x, spell(value)), room) for value in values)
        _label_x(axes, dict(enumerate(names)))
        axes.set_xlim(-0.5, len(values) - 0.5)
        return {value: index for index, value in enumerate(values)}
    whole = all(isinstance(value, int) for value in values)
    axes.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10], integer=whole))
    return {value: value for value in values}


def _draw_panel(axes: Axes, panel: Panel) -> dict[str, Any]:
    """Draw a panel, and return each line's handle for the legend, by its label."""
    positions = _set_up_x(axes, panel)
    handles = {
        line.label: _draw_line(axes, panel, line, positions) for line in panel.lines if line.points
    }
    if panel.log_above:
        axes.set_yscale("symlog", linthresh=panel.log_above)
        axes.set_ylim(bottom=0)
        axes.yaxis.set_major_formatter("{x:g}")
    label_axes(axes, panel.x, panel.y_label or panel.y, panel.title)
    return handles


def _draw_line(axes: Axes, panel: Panel, line: Line, positions: dict[Any, float]) -> Any:
    """Draw a line as a level, a baseline, a curve with a band, or marks with error bars.

    It returns the line's handle for the legend.
    """
    colour = "0.35" if line.reference else COLOURS[line.colour % len(COLOURS)]
    look: Any = {"color": colour, "linestyle": line.style, "linewidth": 1.1}
    if line.level:
        return axes.axhline(next(iter(line.points.values())).mean, **look)
    points = sorted((positions[x], *within(y, panel.y)[:3]) for x, y in line.points.items())
    x, mean, low, high = np.array(points).T
    if line.reference and panel.scale == "names":
        return axes.hlines(mean, x - 0.4, x + 0.4, **look)
    if line.reference:
        return axes.plot(x, mean, **look)[0]
    if panel.scale == "rounds" and len(x) > 1:
        handle = axes.plot(x, mean, **look)[0]
        axes.fill_between(x, low, high, color=colour, alpha=0.15, lw=0)
        return handle

    if panel.scale == "names":
        x = x + _sideways_shift(panel, line)
    look |= {"marker": MARKERS[line.colour % len(MARKERS)], "markersize": 3.5}
    if line.style != "-":
        look["markerfacecolor"] = "white"
    bars = np.maximum([mean - low, high - mean], 0)
    bars_look = look | {"linestyle": "none", "capsize": 1.5, "elinewidth": 0.7}
    handle = axes.errorbar(x, mean, bars, **bars_look)[0]
    # A line joins numbers only: neither categories, nor the largest ε and no DP.
    finite = x != positions.get(math.inf)
    if panel.scale != "names" and finite.any():
        return axes.plot(x[finite], mean[finite], **look)[0]
    return handle


def _sideways_shift(panel: Panel, line: Line) -> float:
    """Find how far to move a line's marks, so that those of one category stand side by side."""
    marked = [
        other for other in panel.lines if other.points and not (other.level or other.reference)
    ]
    spacing = min(0.15, 0.7 / len(marked))
    return (marked.index(line) - (len(marked) - 1) / 2) * spacing
