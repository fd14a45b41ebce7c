"""Forest plots: a row for each site, and a panel for each metric."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fl_dp.evaluation.intervals import Estimate
from fl_dp.reporting.figures.panels import COLOURS, MARKERS, WIDTH

MOST_ROWS, MOST_PANELS = 36, 4  # that fit a page
_ROW, _LONGEST_NAME = 0.165, 24  # inches; letters


class Forest(NamedTuple):
    """One panel of a forest plot."""

    label: str
    marks: Mapping[str, Mapping[str, Estimate]]  # by the legend's label, and by row
    line: float | None = None  # a value to compare with


def draw_forest(rows: Mapping[str, str], panels: Sequence[Forest], title: str) -> Figure:
    """Draw the panels side by side. `rows` has each row's label by its key, from the top."""
    kinds, title = list(panels[0].marks), textwrap.fill(title, 66)
    row = _ROW * (1 if len(rows) > MOST_ROWS * 0.7 else 1 + 0.2 * (len(kinds) - 1))
    figure = Figure((WIDTH, row * len(rows) + 1.5), layout="constrained")
    figure.suptitle(title)
    places, handles = {key: place for place, key in enumerate(rows)}, {}
    subplots = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for axes, panel in zip(subplots, panels, strict=True):
        for number, (kind, marks) in enumerate(panel.marks.items()):
            points = [(places[key], *mark[:3]) for key, mark in marks.items() if key in places]
            y, mean, low, high = np.array(points).reshape(-1, 4).T
            y = y + (number - (len(kinds) - 1) / 2) * 0.7 / len(kinds)
            look: Any = {"color": COLOURS[number], "marker": MARKERS[number], "markersize": 3}
            bars = np.nan_to_num([mean - low, high - mean]).clip(min=0)
            handles[kind] = axes.errorbar(mean, y, xerr=bars, ls="", elinewidth=0.8, **look)[0]
        if panel.line is not None:
            axes.axvline(panel.line, color="0.35", linewidth=0.8, zorder=1)
        letters, lines = 50 // len(panels), panel.label.splitlines()
        axes.set_xlabel("\n".join(textwrap.fill(line, letters) for line in lines))
        axes.xaxis.set_major_locator(MaxNLocator(6 // len(panels), steps=[1, 2, 5, 10]))
        axes.tick_params(axis="y", length=0)
    subplots[0].set_yticks(range(len(rows)), list(rows.values()))
    subplots[0].set_ylim(len(rows) - 0.5, -0.5)
    if any(kinds):
        figure.legend(handles.values(), handles, loc="outside lower center", ncols=4)
    return figure


def row_label(site: str, rows: float) -> str:
    """Label a site's row with its name, cut short if need be, and its number of rows."""
    name = site if len(site) <= _LONGEST_NAME else f"{site[: _LONGEST_NAME - 1]}…"
    return f"{name} ({rows:,.0f})"
