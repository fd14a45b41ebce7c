"""The report's section on clients: each partition, and the result at each client."""

from functools import partial

import pandas as pd

from fl_dp.reporting.content import Chart, Section, Table
from fl_dp.reporting.figures.clients import draw_clients
from fl_dp.reporting.figures.panels import COLOURS
from fl_dp.reporting.runs.cell import Cell
from fl_dp.reporting.runs.clients import ClientData, read_clients
from fl_dp.reporting.runs.grouping import group_by
from fl_dp.reporting.runs.predictions import rows_key
from fl_dp.reporting.runs.sites import NOT_JUDGED, comparable_runs
from fl_dp.reporting.runs.study import Study
from fl_dp.reporting.tables.metrics import csv_labels, page_labels
from fl_dp.reporting.words import about, name_of
from fl_dp.tracking.runs import SITES_TAG

_MOST_CHARTS = 6
_ABOUT = (
    "Each client is scored on its own held-out rows. Real sites' scores are means over the seeds. "
    "Simulated clients get held-out rows with their own mix of classes and groups, and since they "
    f"differ from seed to seed, only the first seed is shown. {NOT_JUDGED}"
)
_UNCOUNTED = (
    " To draw each client's classes and groups, set dataset.log_counts=true. That stores exact "
    "counts, which ε does not protect."
)


def clients(study: Study) -> Section:
    """Make the section that draws each partition, and tabulates the results at its clients."""
    section = Section("Results at each client", folded=True)
    federated = (cell for cell in study.cells if cell["nodes"] > 1)
    by_cell = {cell: data for cell in federated if (data := read_clients(cell))}
    notes_on_sites = (cell.runs[0].tags.get(SITES_TAG) for cell in study.cells)
    section.parts.extend(f"{text}." for text in dict.fromkeys(notes_on_sites) if text)
    scored = {cell: data for cell, data in by_cell.items() if data.scores is not None}
    if scored:
        counted = all(data.counts is not None for data in by_cell.values())
        section.parts.append(_ABOUT if counted else _ABOUT + _UNCOUNTED)
    partitions = group_by(by_cell, _partition)
    for number, cells in enumerate(partitions[:_MOST_CHARTS], 1):
        shown = {cell: by_cell[cell] for cell in cells[: len(COLOURS)]}
        caption = "How many training rows each client has, and its score if it can be judged."
        if len(shown) < len(cells):
            caption += f" {len(shown)} of its {len(cells):,} settings are drawn."
        draw = partial(draw_clients, shown, study.axes)
        section.parts.append(Chart(f"clients_{number}", caption, draw))
    if len(partitions) > _MOST_CHARTS:
        section.parts.append(
            f"{len(partitions) - _MOST_CHARTS:,} further partitions are not drawn."
        )
    if scored:
        section.parts.append(_table(scored, study))
    return section


def _partition(cell: Cell) -> tuple:
    """Return a key that is equal for cells whose clients hold the same rows."""
    partition_settings = sorted(
        item for item in cell.settings.items() if item[0].startswith("partition")
    )
    seed = None if cell["partition"] == "column" else comparable_runs(cell)[0][0].params["seed"]
    draw = cell if seed == "null" else seed  # no other cell repeats an unseeded cell's draw
    return *rows_key(cell.runs[0]), *partition_settings, cell["nodes"], draw


def _table(scored: dict[Cell, ClientData], study: Study) -> Table:
    """Tabulate every client for the CSV file, and a summary of each cell for the page."""
    unwanted = ["seeds", "splits", "other settings"]
    stored = csv_labels(list(scored), study.axes).drop(columns=unwanted, errors="ignore")
    shown = page_labels(list(scored), study).drop(columns=unwanted, errors="ignore")
    tables = []
    summaries = []
    for cell, (clients, _, scores) in scored.items():
        assert scores is not None
        scores = scores.rename(columns={"rows": "held-out rows"})
        tables.append(clients.join(scores, on="name").rename(columns={"name": "client"}))
        summaries.append(_in_brief(scores, len(clients), cell.main_metrics))
    every_client = pd.concat(tables, keys=stored.index).droplevel(1)
    caption = "The results over the clients that can be judged. The CSV file has every client."
    return Table("clients", caption, stored.join(every_client), shown.join(pd.DataFrame(summaries)))


def _in_brief(scores: pd.DataFrame, count: int, metrics: list[str]) -> dict[str, object]:
    """Summarise the judged clients by the first of the metrics: its best, median and worst.

    There are `count` clients, of which those without a held-out row have no scores.
    """
    brief: dict[str, object] = {"clients judged": f"{scores['judged'].sum():,} of {count:,}"}
    if not metrics:
        return brief
    metric = metrics[0]
    judged = scores[metric][scores["judged"]].dropna()
    ranked = judged.sort_values(key=lambda values: values.map(about(metric).badness))
    if len(ranked):
        brief |= {"metric": name_of(metric), "best": ranked.iloc[0], "median": ranked.median()}
        brief |= {"worst": ranked.iloc[-1], "worst client": ranked.index[-1]}
    return brief
