"""The tables that have a row for each setting, and estimates of metrics as their columns."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from fl_dp.evaluation.intervals import Estimate
from fl_dp.evaluation.metrics import EPSILON
from fl_dp.reporting.content import Table
from fl_dp.reporting.options import Options
from fl_dp.reporting.runs.cell import Cell
from fl_dp.reporting.runs.estimates import Result, select
from fl_dp.reporting.runs.grouping import (
    distinct_values,
    is_about_clients,
    is_condition,
    method_labels,
)
from fl_dp.reporting.runs.study import IDENTIFYING_TAGS, Study
from fl_dp.reporting.words import about, metrics_in, name_of, value_name
from fl_dp.tracking.params import label

_BUDGETS = EPSILON, "privacy/epsilon_with_tuning"
_TRAFFIC = "communication/exchanges", "communication/bytes"

Estimates = Sequence[Estimate | None]


def csv_labels(cells: Sequence[Cell], axes: Sequence[str]) -> pd.DataFrame:
    """Make the columns that identify each cell in a CSV file."""
    keys = list(axes) or ["epsilon"]
    rows = [
        {key: "" if cell[key] is None else cell.settings[key] for key in keys}
        | {"seeds": len(cell.runs), "note": ", ".join(cell.flags)}
        for cell in cells
    ]
    table = pd.DataFrame(rows, columns=[*keys, "seeds", "note"])
    if any(cell.by_split for cell in cells):
        table["seeds"] = [len({run.params["seed"] for run in cell.runs}) for cell in cells]
        table.insert(len(keys), "splits", [len(set(cell.splits)) for cell in cells])
    if any(further := _further_settings(cells, keys)):
        table.insert(len(keys), "other settings", further)
    return table


def _further_settings(cells: Sequence[Cell], shown: Sequence[str]) -> list[str]:
    """List for each cell what tuning chose, and every other setting in which the cells differ."""
    values = distinct_values(cell.as_run for cell in cells)
    differing = {key for key, texts in values.items() if len(texts) > 1}
    differing -= set(IDENTIFYING_TAGS)  # they are axes wherever no setting explains them

    def is_named(cell: Cell, key: str) -> bool:
        has_column = key in shown and cell.as_run[key] == cell.settings.get(key)
        return key in cell.chosen or (key in differing and not has_column)

    labels = []
    for cell in cells:
        applying = {key: text for key, text in cell.as_run.items() if text != "null"}
        labels.append(label({key: text for key, text in applying.items() if is_named(cell, key)}))
    return labels


def page_labels(cells: Sequence[Cell], study: Study) -> pd.DataFrame:
    """Make the columns that identify each cell on the page, with method and clients in words."""
    table = csv_labels(cells, study.axes)
    keys = study.axes or ["epsilon"]
    client_keys = list(filter(is_about_clients, keys))
    method_keys = [key for key in keys if not is_condition(key)]
    conditions = {
        key: ["∞" if text == "inf" else text and value_name(key, text) for text in table[key]]
        for key in keys
        if is_condition(key) and key not in client_keys
    }
    in_words = {"clients": [cell.title(client_keys) for cell in cells]}
    if method_keys or any(cell.baseline for cell in cells):
        methods = method_labels(study.cells, method_keys)
        in_words = {"method": [methods[cell] for cell in cells]} | in_words
    return pd.DataFrame(in_words | conditions).join(table.drop(columns=keys))


def interval_columns(metric: str, results: Estimates) -> dict[str, list[float]]:
    """Make a metric's four columns in a CSV file. "±" is the interval's longer side."""
    parts = {"": "mean", " ±": "half", " low": "low", " high": "high"}
    return {
        metric + suffix: [getattr(result, part, math.nan) for result in results]
        for suffix, part in parts.items()
    }


@dataclass
class TableBuilder:
    """Collects a table's columns twice: as numbers for the CSV file, and as the page shows them."""

    stored: dict[str, Any]  # the CSV file's columns
    shown: dict[str, Any]  # the page's columns

    @classmethod
    def for_cells(cls, cells: Sequence[Cell], study: Study) -> "TableBuilder":
        """Start a table that has a labelled row for each cell."""
        return cls(dict(csv_labels(cells, study.axes)), dict(page_labels(cells, study)))

    @classmethod
    def for_sites(cls, results: Sequence[Result]) -> "TableBuilder":
        """Start a table that has a row for each result, labelled by its site and its ε."""
        table = cls.starting_with(site=[result.site.name for result in results])
        table.stored["epsilon"] = [result.cell.claimed_epsilon for result in results]
        return table

    @classmethod
    def starting_with(cls, **columns: Sequence[object]) -> "TableBuilder":
        """Start a table with these columns."""
        return cls(dict(columns), dict(columns))

    def add(self, name: str, values: Sequence[object]) -> None:
        """Add a column that the page and the CSV file both have."""
        self.stored[name] = self.shown[name] = values

    def add_estimates(self, name: str, header: str, results: Estimates) -> None:
        """Add estimates, as one column of the page and four of the CSV file."""
        self.stored |= interval_columns(name, results)
        self.shown[header] = list(results)

    def build(self, name: str, caption: str, **style: Any) -> Table:
        """Finish the table."""
        return Table(name, caption, pd.DataFrame(self.stored), pd.DataFrame(self.shown), **style)


def table_of_one_budget(
    name: str,
    caption: str,
    results: list[Result],
    shown: Cell,
    tabulate: Callable[[list[Result]], TableBuilder],
) -> Table:
    """Tabulate the results at every ε for the CSV file, and those of one cell for the page."""
    on_page = select(results, cell=shown)
    if len(on_page) < len(results):
        caption += " The CSV file has every ε."
    return TableBuilder(tabulate(results).stored, tabulate(on_page).shown).build(name, caption)


def _usual_columns() -> list[str]:
    """Name the metrics that the page shows by default, in order.

    The measures of utility that the terminal does not show come after fairness and the risks.
    """
    main = [name for name in metrics_in("utility") if about(name).heading]
    rest = [
        name for figure in ("fairness", "risks", "utility", "audit") for name in metrics_in(figure)
    ]
    return list(dict.fromkeys([*_BUDGETS, *main, *rest]))


def results_table(
    name: str, caption: str, cells: Sequence[Cell], study: Study, options: Options
) -> Table:
    """Tabulate cells: every metric for the CSV file, and the wanted or usual ones for the page."""
    table = TableBuilder.for_cells(cells, study)
    metrics = dict.fromkeys(metric for cell in cells for metric in cell.metrics)
    usual = _usual_columns()
    usual_first = dict.fromkeys([*(metric for metric in usual if metric in metrics), *metrics])
    results = {}
    for metric in usual_first:
        results[metric] = [result.estimate for result in study.results_in(cells, metric)]
        table.stored |= interval_columns(metric, results[metric])
        if any(metric in cell.gaps_if_fair for cell in cells):
            table.stored[f"{metric} if fair"] = [
                cell.gaps_if_fair.get(metric, math.nan) for cell in cells
            ]
    shown = [metric for metric in options.columns or (*usual, *options.used) if metric in results]
    if not options.columns and any(cell["trust"] != "local" for cell in cells):
        shown += [metric for metric in _TRAFFIC if metric in results]
    for metric in shown:
        if metric in (*_BUDGETS, *_TRAFFIC):
            table.shown[name_of(metric)] = [cell.values(metric).max() for cell in cells]
        else:
            table.shown[name_of(metric)] = results[metric]
    for metric in shown:
        if f"{metric} if fair" in table.stored and not options.columns:
            table.shown[f"{name_of(metric)} by chance alone"] = table.stored[f"{metric} if fair"]
    return table.build(name, caption)
