"""The report's section on clients: each partition, and the accuracy at each client."""

from collections import defaultdict
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fl_dp.reporting.content import Chart, Section, Table
from fl_dp.reporting.figures.panels import COLOURS, MARKERS, WIDTH
from fl_dp.reporting.runs.cell import Cell
from fl_dp.reporting.runs.clients import Holdings, read_holdings
from fl_dp.reporting.runs.predictions import rows_key
from fl_dp.reporting.runs.study import Study, caveats, varying
from fl_dp.reporting.tables.metrics import describe, described
from fl_dp.tracking.runs import StoredRun

_MOST_CHARTS, _MOST_NAMED, _MOST_LABELS = 6, 60, 32
_SHADES = (*COLOURS[:6], "#F0E442", "#7B3294", "#8C510A", "#444444")
_ABOUT = (
    "With partition=column, a client's accuracy is that on its own held-out rows, as a mean over "
    "the seeds. Clients that are dealt at random have no such rows. For them the first seed is "
    "shown, with all held-out rows weighted to the client's mix of classes and groups."
)
_UNCOUNTED = (
    " Classes and groups are stored only with dataset.log_counts=true, which ε does not cover."
)


def clients(study: Study) -> list[Section]:
    found = {cell: own for cell in study.cells if cell["nodes"] > 1 and (own := _holdings(cell))}
    alike = defaultdict(list)
    for cell in found:
        dealing = sorted(item for item in cell.settings.items() if item[0].startswith("partition"))
        seed = None if _natural(cell) else _first(cell).params["seed"]
        alone = cell if seed == "null" else None
        alike[*rows_key(cell.runs[0]), *dealing, cell["nodes"], seed, alone].append(cell)
    if not alike:
        return []
    section = Section(
        "Clients", [_ABOUT + _UNCOUNTED * any(h.counts is None for h in found.values())]
    )
    for number, cells in enumerate(list(alike.values())[:_MOST_CHARTS], 1):
        shown = {cell: found[cell] for cell in cells[: len(COLOURS)]}
        caption = "The partition, and the accuracy at each client."
        caption += f" {len(shown)} of its {len(cells):,} settings are drawn." * (
            len(shown) < len(cells)
        )
        section.parts.append(Chart(f"clients_{number}", caption, partial(_draw, shown, study.axes)))
    if len(alike) > _MOST_CHARTS:
        section.parts.append(f"{len(alike) - _MOST_CHARTS:,} further partitions are not drawn.")
    if served := {c: h.clients for c, h in found.items() if h.clients["accuracy"].notna().any()}:
        section.parts.append(_table(served, study))
    return [section]


def _natural(cell: Cell) -> bool:
    return cell["partition"] == "column"


def _first(cell: Cell) -> StoredRun:
    return min(cell.runs, key=lambda run: run.params["seed"].zfill(20))


def _holdings(cell: Cell) -> Holdings | None:
    runs = cell.runs if _natural(cell) else [_first(cell)]
    if not (each := [own for run in runs if (own := read_holdings(cell.store, run))]):
        return None
    accuracy = pd.concat([own.clients["accuracy"] for own in each], axis=1).mean(axis=1)
    return each[0]._replace(clients=each[0].clients.assign(accuracy=accuracy))


def _table(served: dict[Cell, pd.DataFrame], study: Study) -> Table:
    left, shown = (
        table.drop(columns=["seeds", "splits", "other settings"], errors="ignore")
        for table in (describe(list(served), study.axes), described(list(served), study))
    )
    whole = pd.concat(served.values(), keys=left.index).droplevel(1)[["name", "rows", "accuracy"]]
    brief = [
        {
            "lowest accuracy": own["accuracy"].min(),
            "at client": own["name"][own["accuracy"].idxmin()],
            "median": own["accuracy"].median(),
            "highest": own["accuracy"].max(),
        }
        for own in served.values()
    ]
    caption = "Accuracy over the clients. The CSV file has every client."
    frame = left.join(whole.rename(columns={"name": "client"}))
    return Table("clients", caption, frame, shown.join(pd.DataFrame(brief)))


def _draw(found: dict[Cell, Holdings], axes: list[str]) -> Figure:
    cells = list(found)
    clients, counts = found[cells[0]]
    order = clients.sort_values("rows", ascending=False, kind="stable").index
    grouped = counts is not None and counts["group"].nunique() > 1
    served = {
        c: h.clients["accuracy"] for c, h in found.items() if h.clients["accuracy"].notna().any()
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
    differing = varying(cells, axes)
    for index, (cell, accuracy) in enumerate(served.items()):
        look = {"marker": MARKERS[index], "color": COLOURS[index], "markersize": 3.5}
        panels[-1].plot(accuracy[order].to_numpy(), ls="", label=cell.title(differing)[:60], **look)
        panels[-1].set_ylabel("accuracy")
    if differing and served:
        _legend(panels[-1], None)
    if len(order) <= _MOST_NAMED:
        step = len(order) // _MOST_LABELS + 1
        names = [name[:16] for name in clients["name"][order]][::step]
        panels[-1].set_xticks(
            range(0, len(order), step), names, rotation=90 * (len("".join(names)) > 36)
        )
    panels[-1].set(xlabel="clients, the largest first", xlim=(-0.5, len(order) - 0.5))
    dealing = [key for key in cells[0].settings if key.startswith("partition")]
    title = cells[0].title(["dataset", *sorted(dealing), "nodes"])
    figure.suptitle(", ".join(filter(None, [title, caveats(cells)])))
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
    """Above the panel, which then keeps the figure's width."""
    longest = max(map(len, axes.get_legend_handles_labels()[1]))
    look: Any = {"ncols": max(60 // (longest + 5), 1), "handlelength": 1, "borderpad": 0}
    axes.legend(title=title, loc="lower left", bbox_to_anchor=(0, 1), alignment="left", **look)
