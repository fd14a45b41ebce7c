"""Panels of lines with intervals, in the colours of Okabe and Ito."""

import math
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullLocator

from fl_dp.evaluation.intervals import Estimate

COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999")
MARKERS = "os^Dv<>P"
STYLE: Any = {
    "text.parse_math": False,  # a $ in a user's name is a dollar sign
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#e8e8e8",
    "figure.constrained_layout.h_pad": 0.09,
    "figure.constrained_layout.w_pad": 0.09,
    "legend.frameon": False,
    "pdf.fonttype": 42,
}
NAMES = {
    "epsilon": "ε",
    "f1": "F1",
    "roc_auc": "AUC",
    "fairness/dfba": "DFBA",
    "fairness/gei": "GEI",
    "fairness/equalized_odds_difference": "equalised-odds difference",
    "fairness/demographic_parity_difference": "demographic-parity difference",
    "audit/auc": "membership AUC",
    "audit/tpr_at_1pct_fpr": "members found at 1% false positives",
    "audit/reference_tpr_at_1pct_fpr": "members found with reference models",
    "audit/noise_ratio": "noise, measured over planned",
    "audit/pull_ratio": "a row's pull, measured over planned",
    "audit/epsilon_lower": "audited lower bound on ε",
}


@dataclass(frozen=True)
class Line:
    label: str
    points: dict[Any, Estimate]
    colour: int
    style: Literal["-", "--", ":"] = "-"
    level: bool = False  # its one point holds across the whole axis


@dataclass(frozen=True)
class Panel:
    x: str
    y: str
    lines: Sequence[Line]
    scale: Literal["log", "linear", "names", "rounds"] = "linear"
    title: str = ""
    log_above: float = 0  # if set, y is linear up to this, and logarithmic above


def grid(
    panels: Sequence[Sequence[Panel]], title: str = "", share_y: bool = False, width: float = 3.1
) -> Figure:
    """Rows of panels. Rows with the same lines share one legend."""
    legends = [tuple(dict.fromkeys(line.label for p in row for line in p.lines)) for row in panels]
    legends = [() if own in legends[i + 1 : i + 2] else own for i, own in enumerate(legends)]
    inches = max(width * max(map(len, panels)), 6.0)
    across = [max(int(inches * 13 // (max(map(len, own), default=0) + 8)), 1) for own in legends]
    heights = [2.9 + 0.2 * math.ceil(len(own) / n) for own, n in zip(legends, across, strict=True)]
    figure = Figure((inches, sum(heights) + 0.3), layout="constrained")
    parts = figure.subfigures(len(panels), 1, squeeze=False, height_ratios=heights)[:, 0]
    for row, part, legend, columns in zip(panels, parts, legends, across, strict=True):
        handles: dict[str, Any] = {}
        slots = part.subplots(1, len(row), squeeze=False, sharey=share_y)[0]
        for axes, panel in zip(slots, row, strict=True):
            handles |= _draw(axes, panel)
        for axes, panel in zip(slots, row, strict=True):
            _cut_long_bars(axes, row if share_y else [panel])
        handles.pop("", None)
        if legend and handles:
            part.legend(handles.values(), handles, loc="outside lower center", ncols=columns)
    if title:
        figure.suptitle(textwrap.fill(title, int(figure.get_figwidth() * 12)), fontsize=9)
    return figure


def _cut_long_bars(axes: Axes, panels: Sequence[Panel]) -> None:
    """One bar that is far longer than the rest runs off the panel, and does not flatten them."""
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
    """Tilted if they would touch in a narrow panel."""
    crowded = len(ticks) * max(map(len, ticks.values()), default=0) > 30
    tilt: Any = {"rotation": 30, "ha": "right"} if crowded else {}
    axes.set_xticks(list(ticks), list(ticks.values()), **tilt)


def log_places(axes: Axes, values: Sequence[float]) -> dict[float, float]:
    """A logarithmic x axis, with infinity a step beyond the largest value."""
    finite = sorted({value for value in values if value < math.inf})
    places = {value: value for value in finite}
    ticks = {value: f"{value:g}" for value in finite[:: len(finite) // 8 + 1]}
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
        _label_x(axes, {place: str(value)[-30:] for place, value in enumerate(values)})
        axes.set_xlim(-0.5, len(values) - 0.5)
        return {value: place for place, value in enumerate(values)}
    if all(isinstance(value, int) for value in values):
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    return {value: value for value in values}


def _draw(axes: Axes, panel: Panel) -> dict[str, Any]:
    places, handles = _places(axes, panel), {}
    lines = [line for line in panel.lines if line.points]
    for index, line in enumerate(lines):
        look: Any = {"color": COLOURS[line.colour % 8], "linestyle": line.style, "linewidth": 1.3}
        if line.level:
            handles[line.label] = axes.axhline(next(iter(line.points.values())).mean, **look)
            continue
        x, mean, low, high = np.array(sorted((places[x], *y[:3]) for x, y in line.points.items())).T
        if panel.scale == "rounds" and len(x) > 1:
            handles[line.label] = axes.plot(x, mean, **look)[0]
            axes.fill_between(x, low, high, color=look["color"], alpha=0.15, lw=0)
        else:
            aside = (index - (len(lines) - 1) / 2) * min(0.04, 0.2 / len(lines))  # so bars show
            x = x + aside * (panel.scale == "names")
            look |= {"marker": MARKERS[line.colour % 8], "markersize": 4}
            if line.style != "-":
                look["markerfacecolor"] = "white"
            bars = np.maximum([mean - low, high - mean], 0)
            handles[line.label] = axes.errorbar(x, mean, bars, capsize=2, elinewidth=0.7, **look)[0]
    if panel.log_above:
        axes.set_yscale("symlog", linthresh=panel.log_above)
        axes.set_ylim(bottom=0)
        axes.yaxis.set_major_formatter("{x:g}")
    axes.set(
        xlabel=NAMES.get(panel.x, panel.x), ylabel=NAMES.get(panel.y, panel.y), title=panel.title
    )
    return handles
