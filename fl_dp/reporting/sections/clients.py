"""The report's section on clients: each partition, and the result at each client."""

from functools import partial

import pandas as pd

from fl_dp.reporting.content import Chart, Section, Table
from fl_dp.reporting.figures.clients import draw_clients
from fl_dp.reporting.figures.panels import COLOURS
from fl_dp.reporting.runs.cell import Cell
from fl_dp.reporting.runs.grouping import group_by
from fl_dp.reporting.runs.predictions import read_artifact, rows_key
from fl_dp.reporting.runs.sites import WHO_IS_JUDGED, comparable_runs, site_table, training_sizes
from fl_dp.reporting.runs.study import Study
from fl_dp.reporting.tables.metrics import csv_labels, page_labels
from fl_dp.reporting.words import about, name_of
from fl_dp.tracking.runs import SITES_TAG

_MOST_CHARTS = 6
_ABOUT = (
    "Each client is scored on its own held-out rows. Real sites' scores are means over the seeds. "
    "Simulated clients get held-out rows with their own mix of classes and groups, and since they "
    f"differ from seed to seed, only the first seed is shown. {WHO_IS_JUDGED}"
)
_UNCOUNTED = (
    " To draw each client's classes and groups, set dataset.log_counts=true. That stores exact "
    "counts, which ε does not protect."
)


def clients(study: Study) -> Section:
    """Make the section that draws each partition, and tabulates the results at its clients."""
    section = Section("Results at each client", folded=True)
    federated = (cell for cell in study.cells if cell["nodes"] > 1)
    by_cell = {cell: table for cell in federated if (table := _clients_of(cell)) is not None}
    notes_on_sites = (cell.runs[0].tags.get(SITES_TAG) for cell in study.cells)
    section.parts.extend(f"{text}." for text in dict.fromkeys(notes_on_sites) if text)
    scored = {cell: table for cell, table in by_cell.items() if "judged" in table}
    if scored:
        counted = all(cell["dataset.log_counts"] for cell in by_cell)
        section.parts.append(_ABOUT if counted else _ABOUT + _UNCOUNTED)
    partitions = group_by(by_cell, _partition)
    for number, cells in enumerate(partitions[:_MOST_CHARTS], 1):
        shown = {cell: by_cell[cell] for cell in cells[: len(COLOURS)]}
        caption = "How many training rows each client has, and its score if it can be judged."
        if len(shown) < len(cells):
            caption += f" {len(shown)} of its {len(cells):,} settings are drawn."
        draw = partial(draw_clients, shown, _counts(cells[0]), study.axes)
        section.parts.append(Chart(f"clients_{number}", caption, draw))
    if len(partitions) > _MOST_CHARTS:
        section.parts.append(
            f"{len(partitions) - _MOST_CHARTS:,} further partitions are not drawn."
        )
    if scored:
        section.parts.append(_table(scored, study))
    return section


def _clients_of(cell: Cell) -> pd.DataFrame | None:
    """Tabulate a cell's clients by their numbers, or return None if its artifacts are gone.

    The table has each one's name as `client`, its training `rows`, and any results that it has.
    """
    if not (sizes := training_sizes(cell)):
        return None
    table = pd.DataFrame({"client": sizes.keys(), "rows": sizes.values()})
    if (scores := site_table(cell, comparable_runs(cell)[0], "client")) is None:
        return table
    return table.join(scores.rename(columns={"rows": "held-out rows"}), on="client")


def _counts(cell: Cell) -> pd.DataFrame | None:
    """Read a cell's training rows by client, label and group, if its runs logged them."""
    if not cell["dataset.log_counts"]:
        return None
    return read_artifact(cell.store, comparable_runs(cell)[0][0], "clients.parquet")


def _partition(cell: Cell) -> tuple:
    """Return a key that is equal for cells whose clients hold the same rows."""
    partition_settings = sorted(
        item for item in cell.settings.items() if item[0].startswith("partition")
    )
    seed = None if cell["partition"] == "column" else comparable_runs(cell)[0][0].params["seed"]
    draw = cell if seed == "null" else seed  # no other cell repeats an unseeded cell's draw
    return *rows_key(cell.runs[0]), *partition_settings, cell["nodes"], draw


def _table(scored: dict[Cell, pd.DataFrame], study: Study) -> Table:
    """Tabulate every client for the CSV file, and a summary of each cell for the page."""
    unwanted = ["seeds", "splits", "other settings"]
    stored = csv_labels(list(scored), study.axes).drop(columns=unwanted, errors="ignore")
    shown = page_labels(list(scored), study).drop(columns=unwanted, errors="ignore")
    every_client = pd.concat(scored.values(), keys=stored.index).droplevel(1)
    summaries = [_in_brief(table, cell.main_metrics) for cell, table in scored.items()]
    caption = "The results over the clients that can be judged. The CSV file has every client."
    return Table("clients", caption, stored.join(every_client), shown.join(pd.DataFrame(summaries)))


def _in_brief(table: pd.DataFrame, metrics: list[str]) -> dict[str, object]:
    """Summarise the judged clients by the first of the metrics: its best, median and worst."""
    judged = table[table["judged"].eq(True)]  # A client without a held-out row has NaN there.
    brief: dict[str, object] = {"clients judged": f"{len(judged):,} of {len(table):,}"}
    if not metrics:
        return brief
    metric = metrics[0]
    scores = judged.set_index("client")[metric].dropna()
    ranked = scores.sort_values(key=lambda values: values.map(about(metric).badness))
    if len(ranked):
        brief |= {"metric": name_of(metric), "best": ranked.iloc[0], "median": ranked.median()}
        brief |= {"worst": ranked.iloc[-1], "worst client": ranked.index[-1]}
    return brief
