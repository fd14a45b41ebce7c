"""Forest plots: a row for each site, and a panel for each metric."""

import textwrap
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.ticker import MaxNLocator

from fl_dp.evaluation.intervals import Estimate
from fl_dp.reporting.content import Chart
from fl_dp.reporting.figures.panels import COLOURS, MARKERS, WIDTH

# No more rows and panels than these fit a page.
_MOST_ROWS = 36
MOST_PANELS = 4
_ROW_HEIGHT = 0.165  # in inches
_PANEL_GAP = 0.1  # as a share of the width, which keeps neighbours' tick labels apart
_LONGEST_NAME = 24  # in letters


class Forest(NamedTuple):
    """One panel of a forest plot."""

    label: str
    marks: Mapping[str, Mapping[str, Estimate]]  # by the legend's label, and by row
    line: float | None = None  # a value to compare with


def draw_forest(rows: Mapping[str, str], panels: Sequence[Forest], title: str) -> Figure:
    """Draw the panels side by side. `rows` has each row's label by its key, from the top."""
    series = list(panels[0].marks)
    row_height = _ROW_HEIGHT
    if len(rows) <= _MOST_ROWS * 0.7:  # there is room to keep a row's marks further apart
        row_height *= 1 + 0.2 * (len(series) - 1)
    layout = ConstrainedLayoutEngine(wspace=_PANEL_GAP)
    figure = Figure((WIDTH, row_height * len(rows) + 1.5), layout=layout)
    figure.suptitle(textwrap.fill(title, 66))
    positions = {key: position for position, key in enumerate(rows)}
    handles = {}
    subplots = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for axes, panel in zip(subplots, panels, strict=True):
        for number, (label, marks) in enumerate(panel.marks.items()):
            points = [
                (positions[key], *mark[:3]) for key, mark in marks.items() if key in positions
            ]
            y, mean, low, high = np.array(points).reshape(-1, 4).T
            y = y + (number - (len(series) - 1) / 2) * 0.7 / len(series)
            look: Any = {"color": COLOURS[number], "marker": MARKERS[number], "markersize": 3}
            bars = np.nan_to_num([mean - low, high - mean]).clip(min=0)
            handles[label] = axes.errorbar(mean, y, xerr=bars, ls="", elinewidth=0.8, **look)[0]
        if panel.line is not None:
            axes.axvline(panel.line, color="0.35", linewidth=0.8, zorder=1)
        letters = 50 // len(panels)
        axes.set_xlabel(
            "\n".join(textwrap.fill(line, letters) for line in panel.label.splitlines())
        )
        axes.xaxis.set_major_locator(MaxNLocator(6 // len(panels), steps=[1, 2, 5, 10]))
        axes.tick_params(axis="y", length=0)
    subplots[0].set_yticks(range(len(rows)), list(rows.values()))
    subplots[0].set_ylim(len(rows) - 0.5, -0.5)
    if any(series):
        figure.legend(handles.values(), handles, loc="outside lower center", ncols=4)
    return figure


def chart_of_sites(
    name: str,
    caption: str,
    title: str,
    judged: Mapping[str, float],
    site_count: int,
    panels: Sequence[Forest],
    last_rows: Sequence[str] = (),
) -> Chart:
    """Make the forest plot of the largest sites, and say in its caption if any are left out.

    `judged` has the number of rows of each site that may be drawn, and `site_count` counts all the
    sites. The marks whose keys are in `last_rows` are drawn below them.
    """
    largest = sorted(judged, key=lambda site: -judged[site])[: _MOST_ROWS - len(last_rows)]
    rows = {site: _row_label(site, judged[site]) for site in largest}
    if len(rows) < site_count:
        caption += (
            f" It shows {len(rows)} of the {site_count:,} sites: the largest that can be judged."
        )
    rows |= {key: key.strip("()") for key in last_rows}
    return Chart(name, caption, partial(draw_forest, rows, panels[:MOST_PANELS], title))


def _row_label(site: str, rows: float) -> str:
    """Label a site's row with its name, cut short if need be, and its number of rows."""
    name = site if len(site) <= _LONGEST_NAME else f"{site[: _LONGEST_NAME - 1]}…"
    return f"{name} ({rows:,.0f})"
