"""The report's section on clients: each partition, and the accuracy at each client."""

from functools import partial

import pandas as pd

from fl_dp.reporting.content import Chart, Section, Table
from fl_dp.reporting.figures.clients import draw_clients
from fl_dp.reporting.figures.panels import COLOURS
from fl_dp.reporting.runs.cell import Cell
from fl_dp.reporting.runs.clients import ClientData, read_clients
from fl_dp.reporting.runs.grouping import group_by
from fl_dp.reporting.runs.predictions import rows_key
from fl_dp.reporting.runs.study import Study
from fl_dp.reporting.tables.metrics import csv_labels, page_labels
from fl_dp.tracking.runs import StoredRun

_MOST_CHARTS = 6
_ABOUT = (
    "With partition=column, a client's accuracy is that on its own held-out rows, as a mean over "
    "the seeds. Clients that are dealt at random have no such rows. For them the first seed is "
    "shown, with all held-out rows weighted to the client's mix of classes and groups."
)
_UNCOUNTED = (
    " Classes and groups are stored only with dataset.log_counts=true, which ε does not cover."
)


def clients(study: Study) -> Section:
    section = Section("Clients")
    found = {cell: own for cell in study.cells if cell["nodes"] > 1 and (own := _client_data(cell))}
    if scored := any("accuracy" in cell.metrics for cell in found):
        counted = all(own.counts is not None for own in found.values())
        section.parts.append(_ABOUT if counted else _ABOUT + _UNCOUNTED)
    partitions = group_by(found, _partition)
    for number, cells in enumerate(partitions[:_MOST_CHARTS], 1):
        shown = {cell: found[cell] for cell in cells[: len(COLOURS)]}
        caption = "The partition, and the accuracy at each client." if scored else "The partition."
        if len(shown) < len(cells):
            caption += f" {len(shown)} of its {len(cells):,} settings are drawn."
        draw = partial(draw_clients, shown, study.axes)
        section.parts.append(Chart(f"clients_{number}", caption, draw))
    if len(partitions) > _MOST_CHARTS:
        section.parts.append(
            f"{len(partitions) - _MOST_CHARTS:,} further partitions are not drawn."
        )
    if served := {cell: own.clients for cell, own in found.items() if own.scored}:
        section.parts.append(_table(served, study))
    return section


def _partition(cell: Cell) -> tuple:
    """A key that is equal for cells whose clients hold the same rows."""
    dealing = sorted(item for item in cell.settings.items() if item[0].startswith("partition"))
    seed = None if _natural(cell) else _first(cell).params["seed"]
    return *rows_key(cell.runs[0]), *dealing, cell["nodes"], cell if seed == "null" else seed


def _natural(cell: Cell) -> bool:
    return cell["partition"] == "column"


def _first(cell: Cell) -> StoredRun:
    return min(cell.runs, key=lambda run: run.params["seed"].zfill(20))


def _client_data(cell: Cell) -> ClientData | None:
    runs = cell.runs if _natural(cell) else [_first(cell)]
    if not (each := [own for run in runs if (own := read_clients(cell.store, run))]):
        return None
    accuracy = pd.concat([own.clients["accuracy"] for own in each], axis=1).mean(axis=1)
    return each[0]._replace(clients=each[0].clients.assign(accuracy=accuracy))


def _table(served: dict[Cell, pd.DataFrame], study: Study) -> Table:
    left, shown = (
        table.drop(columns=["seeds", "splits", "other settings"], errors="ignore")
        for table in (csv_labels(list(served), study.axes), page_labels(list(served), study))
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
