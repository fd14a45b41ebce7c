"""The figure of a partition: each client's rows by class and group, and its result."""

import textwrap
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fl_dp.reporting.figures.panels import COLOURS, MARKERS, WIDTH
from fl_dp.reporting.runs.cell import Cell
from fl_dp.reporting.runs.grouping import dataset_title, legend_labels
from fl_dp.reporting.text import joined
from fl_dp.reporting.words import name_of

_MOST_SEPARATED = 60  # Up to so many clients, white lines separate their bars.
_MOST_LABELLED = 30  # Up to so many clients, each has its name on the axis.
_SHADES = (*COLOURS[:6], "#F0E442", "#7B3294", "#8C510A", "#444444")


def draw_clients(
    tables: dict[Cell, pd.DataFrame], counts: pd.DataFrame | None, varied: list[str]
) -> Figure:
    """Draw one partition's clients, and each of these cells' results at them.

    Each table has a row for each client. `counts` has any counts of rows by client, label and
    group. `varied` names the settings that the study varied, from which the cells get their labels.
    """
    cells = list(tables)
    clients = tables[cells[0]]
    order = clients.sort_values("rows", ascending=False, kind="stable").index
    has_groups = counts is not None and counts["group"].nunique() > 1
    metric = next(iter(cells[0].main_metrics), "")
    scores_by_cell = {
        cell: table[metric].where(table["judged"].eq(True))
        for cell, table in tables.items()
        if metric in table and table["judged"].eq(True).any()
    }
    panel_count = 1 + int(has_groups) + int(bool(scores_by_cell))
    height = 1.9 * panel_count + 0.5 + 0.15 * len(scores_by_cell)
    figure = Figure((WIDTH, height), layout="constrained")
    panels = figure.subplots(panel_count, sharex=True, squeeze=False)[:, 0]

    def rows_by(column: str) -> pd.DataFrame:
        """Count each client's rows by "label" or by "group"."""
        assert counts is not None
        table = counts.pivot_table("rows", "client", column, "sum", fill_value=0)
        return table.reindex(order, fill_value=0)

    by_class = clients.loc[order, ["rows"]] if counts is None else rows_by("label")
    _stack(panels[0], by_class, "class")
    panels[0].set_ylabel("training rows")
    if has_groups:
        by_group = rows_by("group")
        _stack(panels[1], by_group.div(by_group.sum(axis=1).clip(lower=1), axis=0), "group")
        panels[1].set(ylabel="share of the rows", ylim=(0, 1))
    labels = legend_labels(cells, varied)
    for index, (cell, scores) in enumerate(scores_by_cell.items()):
        look = {"marker": MARKERS[index], "color": COLOURS[index], "markersize": 3.5}
        values = scores.reindex(order).to_numpy(float)
        panels[-1].plot(values, ls="", label=labels[cell][:60], **look)
        panels[-1].set_ylabel(name_of(metric))
    if len(cells) > 1 and scores_by_cell:
        _legend(panels[-1], None)
    _label_clients(panels[-1], list(clients["client"][order]))
    partition_keys = sorted(key for key in cells[0].settings if key.startswith("partition"))
    title = joined(dataset_title(cells), cells[0].title([*partition_keys, "nodes"]))
    figure.suptitle(textwrap.fill(title, 66))
    return figure


def _label_clients(axes: Axes, names: list[str]) -> None:
    """Label the x axis, with the clients' names if there are few. Crowded ones stand upright."""
    labels = [name[:16] for name in names] if len(names) <= _MOST_LABELLED else []
    crowded = len(labels) * (max(map(len, labels), default=0) + 1) > 50
    axes.set_xticks(range(len(labels)), labels, rotation=90 if crowded else 0)
    axes.set(xlabel=f"{len(names):,} clients, the largest first", xlim=(-0.5, len(names) - 0.5))


def _stack(axes: Axes, table: pd.DataFrame, title: str) -> None:
    """Draw a stacked bar for each row of a table. Of many columns, the smallest are merged."""
    if len(table.columns) > len(_SHADES):
        kept = table.sum().nlargest(len(_SHADES) - 1).index
        table = table[kept].join(table.drop(columns=kept).sum(axis=1).rename("(the rest)"))
    edges = np.arange(len(table) + 1) - 0.5
    below = np.zeros(len(table))
    for shade, (name, values) in zip(_SHADES, table.items(), strict=False):
        top = below + values.to_numpy()
        axes.stairs(top, edges, baseline=below, fill=True, color=shade, label=f" {name}"[:34])
        below = top
    if len(table) <= _MOST_SEPARATED:
        axes.vlines(edges, 0, below.max(), color="white", linewidth=0.8)
    axes.grid(False)
    axes.set_ylim(bottom=0)
    if len(table.columns) > 1:
        _legend(axes, title)


def _legend(axes: Axes, title: str | None) -> None:
    """Put the legend above the panel, which then keeps the figure's width."""
    longest = max(map(len, axes.get_legend_handles_labels()[1]))
    look: Any = {"ncols": max(60 // (longest + 5), 1), "handlelength": 1, "borderpad": 0}
    axes.legend(title=title, loc="lower left", bbox_to_anchor=(0, 1), alignment="left", **look)
