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
    split,
    titles,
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
    own = without_baselines(cells)
    keys = [key for key in varying(own, study.axes) if key != "epsilon"]
    conditions = [key for key in keys if is_condition(key)]
    names = titles(own, [key for key in keys if not is_condition(key)])
    budgets = [cell for cell in cells if cell.private or not cell.baseline]
    budgets.sort(key=lambda cell: in_order(cell["epsilon"]))

    def order(row: list[Cell]) -> tuple:
        cell = row[0]
        return _centralised(cell), [in_order(cell[key]) for key in conditions], bool(cell.baseline)

    def method(cell: Cell) -> str:
        if not cell.baseline:
            usual = cell["mechanism"] in ("dpsgd", "none")
            return names[cell] or str(cell["algorithm" if usual else "mechanism"])
        differing = varying([each for each in cells if each.baseline == cell.baseline], study.axes)
        more = cell.title(key for key in differing if key not in (*conditions, "epsilon"))
        return joined(cell.baseline, more)

    def at(row: list[Cell], budget: str) -> Cell | None:
        without_dp = row[0] if row[0].baseline and not row[0].private else None
        return next((cell for cell in row if cell.settings["epsilon"] == budget), without_dp)

    alike = split(cells, [key for key in study.axes if key != "epsilon"])
    rows = sorted(
        (row for each in alike for row in group_by(each, lambda c: c.baseline)), key=order
    )
    table = TableBuilder.starting_with(
        setting=["" if _centralised(row[0]) else row[0].title(conditions) for row in rows],
        method=[method(row[0]) for row in rows],
        note=list(map(_note, rows)),
    )
    metrics = [m for m in options.columns or (*options.frontier, options.best) if m != EPSILON]
    bold = set()
    for metric, (example, *_) in product(metrics, split(budgets, ["epsilon"])):
        budget = example.settings["epsilon"]
        column = [at(row, budget) for row in rows]
        header = f"{name_of(metric)}\n{example.title(['epsilon']) or 'fixed σ'}"
        found = [cell.estimate(metric) if cell else None for cell in column]
        table.add_estimates(f"{metric} at epsilon={budget}", header, found)
        if metric == options.best:
            bold |= {(row, header) for row, cell in enumerate(column) if cell in winners}
    caption = f"The main results at each ε, with 95% intervals ({dataset_title(cells)})."
    if bold:
        chosen = (
            ""
            if selection_metric(own, options.best) == options.best
            else ", as chosen on validation rows"
        )
        caption += f" Bold marks each winner{chosen}."
    if any(cell.baseline and not cell.private for cell in cells):
        caption += " A baseline without DP is the same under every ε."
    return table.build(name, caption, bold=frozenset(bold))


def _note(row: list[Cell]) -> str:
    """Each flag, with the budgets at which it applies unless that is all of them."""
    notes = []
    for flag in dict.fromkeys(flag for cell in row for flag in cell.flags):
        flagged = [cell for cell in row if flag in cell.flags]
        everywhere = all(
            cell in flagged or not (cell.private or "predicts" in flag) for cell in row
        )
        where = listed([cell.title(["epsilon"]) for cell in flagged])
        notes.append(flag if everywhere else f"{flag} with {where}")
    return joined(*notes, separator="; ")


def _centralised(cell: Cell) -> bool:
    return bool(cell.baseline) and cell["nodes"] == 1
