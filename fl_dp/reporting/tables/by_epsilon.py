"""The table for a manuscript: a row for each method and setting, and a column for each ε."""

from itertools import product

from fl_dp.evaluation.metrics import EPSILON
from fl_dp.reporting.content import Table
from fl_dp.reporting.options import Options
from fl_dp.reporting.runs.cell import Cell
from fl_dp.reporting.runs.grouping import (
    dataset_title,
    group_by,
    in_order,
    is_condition,
    method_labels,
    split,
    varying,
    without_baselines,
)
from fl_dp.reporting.runs.ranking import selection_metric
from fl_dp.reporting.runs.study import Study
from fl_dp.reporting.tables.metrics import TableBuilder
from fl_dp.reporting.text import joined, listed
from fl_dp.reporting.words import name_of


def by_epsilon(
    name: str, study: Study, cells: list[Cell], options: Options, winners: set[Cell]
) -> Table:
    """Tabulate comparable cells with a column for each metric and ε, and the winners in bold."""
    rivals = without_baselines(cells)
    keys = [key for key in varying(rivals, study.axes) if key != "epsilon"]
    conditions = [key for key in keys if is_condition(key)]
    methods = method_labels(cells, [k for k in study.axes if k not in (*conditions, "epsilon")])
    rows = _rows(cells, study.axes, conditions)
    table = TableBuilder.starting_with(
        setting=["" if _centralised(row[0]) else row[0].title(conditions) for row in rows],
        method=[methods[row[0]] for row in rows],
        note=list(map(_note, rows)),
    )
    wanted = options.columns or (*options.frontier, options.best)
    metrics = [metric for metric in wanted if metric != EPSILON]
    bold = set()
    for metric, example in product(metrics, _one_for_each_budget(cells)):
        budget = example.settings["epsilon"]
        column = [_at_budget(row, budget) for row in rows]
        header = f"{name_of(metric)}\n{example.title(['epsilon']) or 'fixed σ'}"
        results = [cell.estimate(metric) if cell else None for cell in column]
        table.add_estimates(f"{metric} at epsilon={budget}", header, results)
        if metric == options.best:
            bold |= {(row, header) for row, cell in enumerate(column) if cell in winners}

    caption = f"The main results at each ε, with 95% intervals ({dataset_title(cells)})."
    if bold and selection_metric(rivals, options.best) == options.best:
        caption += " Bold marks each winner."
    elif bold:
        caption += " Bold marks each winner, as chosen on validation rows."
    if any(cell.baseline and not cell.private for cell in cells):
        caption += " A baseline without DP is the same under every ε."
    return table.build(name, caption, bold=frozenset(bold))


def _rows(cells: list[Cell], axes: list[str], conditions: list[str]) -> list[list[Cell]]:
    """Group the cells that differ only in ε into rows.

    Each condition's baselines follow its methods, and the centralised baselines come last of all.
    """

    def order(row: list[Cell]) -> tuple:
        cell = row[0]
        return _centralised(cell), [in_order(cell[key]) for key in conditions], bool(cell.baseline)

    rows = []
    for alike in split(cells, [key for key in axes if key != "epsilon"]):
        rows += group_by(alike, lambda cell: cell.baseline)
    return sorted(rows, key=order)


def _one_for_each_budget(cells: list[Cell]) -> list[Cell]:
    """Pick a cell for each ε that gets a column, in rising order. Baselines without DP get none."""
    with_column = [cell for cell in cells if cell.private or not cell.baseline]
    with_column.sort(key=lambda cell: in_order(cell["epsilon"]))
    return [alike[0] for alike in split(with_column, ["epsilon"])]


def _at_budget(row: list[Cell], budget: str) -> Cell | None:
    """Find a row's cell at one ε. A baseline without DP stands under every ε."""
    without_dp = row[0] if row[0].baseline and not row[0].private else None
    return next((cell for cell in row if cell.settings["epsilon"] == budget), without_dp)


def _note(row: list[Cell]) -> str:
    """List a row's flags, each with the budgets at which it applies unless that is all of them."""
    notes = []
    for flag in dict.fromkeys(flag for cell in row for flag in cell.flags):
        flagged = [cell for cell in row if flag in cell.flags]
        # A cell without DP counts only for the flags that are about predictions.
        about_predictions = flag in flagged[0].faults
        everywhere = all(cell in flagged for cell in row if cell.private or about_predictions)
        where = listed([cell.title(["epsilon"]) for cell in flagged])
        notes.append(flag if everywhere else f"{flag} with {where}")
    return joined(*notes, separator="; ")


def _centralised(cell: Cell) -> bool:
    """Tell whether a cell is a baseline that trains on all the rows in one place."""
    return bool(cell.baseline) and cell["nodes"] == 1
