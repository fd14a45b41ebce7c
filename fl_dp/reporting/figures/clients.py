"""The figure of a partition: each client's rows by class and group, and its result."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fl_dp.reporting.figures.panels import COLOURS, MARKERS, WIDTH
from fl_dp.reporting.runs.cell import Cell
from fl_dp.reporting.runs.clients import ClientData
from fl_dp.reporting.runs.grouping import caveats, varying, without_baselines
from fl_dp.reporting.text import joined
from fl_dp.reporting.words import name_of

_MOST_NAMED, _MOST_LABELS = 60, 30
_SHADES = (*COLOURS[:6], "#F0E442", "#7B3294", "#8C510A", "#444444")


def draw_clients(data_by_cell: dict[Cell, ClientData], axes: list[str]) -> Figure:
    """Draw one partition's clients, and each of these cells' results at them."""
    cells = list(data_by_cell)
    clients, counts, _ = data_by_cell[cells[0]]
    order = clients.sort_values("rows", ascending=False, kind="stable").index
    grouped = counts is not None and counts["group"].nunique() > 1
    metric = next(iter(cells[0].main_metrics), "")
    served = {
        cell: clients["name"].map(scores[metric][scores["judged"]])
        for cell, (_, _, scores) in data_by_cell.items()
        if scores is not None and metric in scores and scores["judged"].any()
    }
    height = 1 + grouped + bool(served)
    figure = Figure((WIDTH, 1.9 * height + 0.5 + 0.15 * len(served)), layout="constrained")
    panels = figure.subplots(height, sharex=True, squeeze=False)[:, 0]

    def by(column: str) -> pd.DataFrame:
        assert counts is not None
        table = counts.pivot_table("rows", "client", column, "sum", fill_value=0)
        return table.reindex(order, fill_value=0)

    _stack(panels[0], clients.loc[order, ["rows"]] if counts is None else by("label"), "class")
    panels[0].set_ylabel("training rows")
    if grouped:
        _stack(panels[1], by("group").div(by("group").sum(axis=1).clip(lower=1), axis=0), "group")
        panels[1].set(ylabel="share of the rows", ylim=(0, 1))
    differing = varying(without_baselines(cells), axes) or varying(cells, axes)
    for index, (cell, scores) in enumerate(served.items()):
        look = {"marker": MARKERS[index], "color": COLOURS[index], "markersize": 3.5}
        keys = differing
        if cell.baseline:
            keys = ["epsilon"] if cell.private else []
        label = joined(cell.baseline, cell.title(keys))
        panels[-1].plot(scores[order].to_numpy(float), ls="", label=label[:60], **look)
        panels[-1].set_ylabel(name_of(metric))
    if differing and served:
        _legend(panels[-1], None)
    names = [name[:16] for name in clients["name"][order]] if len(order) <= _MOST_LABELS else []
    rotation = 90 if len(names) * (max(map(len, names), default=0) + 1) > 50 else 0
    panels[-1].set_xticks(range(len(names)), names, rotation=rotation)
    panels[-1].set(
        xlabel=f"{len(order):,} clients, the largest first", xlim=(-0.5, len(order) - 0.5)
    )
    dealing = [key for key in cells[0].settings if key.startswith("partition")]
    title = cells[0].title(["dataset", *sorted(dealing), "nodes"])
    figure.suptitle(joined(title, caveats(cells)))
    return figure


def _stack(axes: Axes, table: pd.DataFrame, title: str) -> None:
    if len(table.columns) > len(_SHADES):
        kept = table.sum().nlargest(len(_SHADES) - 1).index
        table = table[kept].join(table.drop(columns=kept).sum(axis=1).rename("(the rest)"))
    edges, below = np.arange(len(table) + 1) - 0.5, np.zeros(len(table))
    for shade, (name, values) in zip(_SHADES, table.items(), strict=False):
        top = below + values.to_numpy()
        axes.stairs(top, edges, baseline=below, fill=True, color=shade, label=f" {name}"[:34])
        below = top
    if len(table) <= _MOST_NAMED:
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
