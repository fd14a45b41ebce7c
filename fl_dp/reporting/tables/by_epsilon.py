"""The table for a manuscript: a row for each method and setting, and a column for each ε."""

import pandas as pd

from fl_dp.reporting.content import Table
from fl_dp.reporting.options import Choices
from fl_dp.reporting.runs.cell import Cell
from fl_dp.reporting.runs.ranking import judged
from fl_dp.reporting.runs.study import Study, about, in_order, of_place, split, varying
from fl_dp.reporting.tables.columns import estimates
from fl_dp.reporting.tables.metrics import interval_columns
from fl_dp.reporting.words import EPSILON, name_of


def by_epsilon(
    name: str, study: Study, cells: list[Cell], choices: Choices, winners: set[Cell | None]
) -> Table:
    own = [cell for cell in cells if not cell.baseline]
    keys = [key for key in varying(own, study.axes) if key != "epsilon"]
    place, rest = list(filter(of_place, keys)), [key for key in keys if not of_place(key)]
    names = study.titles(own, rest)
    budgets = {c.settings["epsilon"]: c for c in cells if c.private or not c.baseline}
    budgets = dict(sorted(budgets.items(), key=lambda item: in_order(item[1]["epsilon"])))
    rows = split(cells, [key for key in study.axes if key != "epsilon"])
    rows = [part for row in rows for part in _by_role(row)]
    rows.sort(
        key=lambda row: (
            _centralised(row[0]),
            [in_order(row[0][k]) for k in place],
            bool(row[0].baseline),
        )
    )

    def method(cell: Cell) -> str:
        alike = [each for each in cells if each.baseline == cell.baseline]
        more = cell.title(
            key for key in varying(alike, study.axes) if key not in (*place, "epsilon")
        )
        return ", ".join(filter(None, [cell.baseline, more])) if cell.baseline else names[cell]

    def at(row: list[Cell], budget: str) -> Cell | None:
        level = row[0] if row[0].baseline and not row[0].private else None
        return next((cell for cell in row if cell.settings["epsilon"] == budget), level)

    left = {
        "setting": ["" if _centralised(row[0]) else row[0].title(place) for row in rows],
        "method": [method(row[0]) or str(row[0]["mechanism"]) for row in rows],
        "note": [", ".join(dict.fromkeys(f for cell in row for f in cell.flags)) for row in rows],
    }
    frame, shown, bold = pd.DataFrame(left), pd.DataFrame(left), set()
    metrics = [
        m
        for m in choices.columns or dict.fromkeys([*choices.frontier, choices.best])
        if m != EPSILON
    ]
    for metric in metrics:
        for budget, example in budgets.items():
            column = [at(row, budget) for row in rows]
            found = [cell.estimate(metric) if cell else None for cell in column]
            header = f"{name_of(metric)}\n{example.title(['epsilon']) or 'fixed σ'}"
            frame = frame.assign(**interval_columns(f"{metric} at epsilon={budget}", found))
            shown[header] = estimates(found)
            won = (n for n, cell in enumerate(column) if cell and cell in winners)
            bold |= {(row, header) for row in won if metric == choices.best}
    caption = f"Every method by ε ({about(cells)})."
    on_validation = judged(own, choices.best) != choices.best
    caption += f" Bold marks each winner{', as chosen on validation rows' * on_validation}." * bool(
        bold
    )
    if any(cell.baseline and not cell.private for cell in cells):
        caption += " A baseline without DP is the same under every ε."
    return Table(name, caption, frame, shown, frozenset(bold))


def _by_role(row: list[Cell]) -> list[list[Cell]]:
    roles = dict.fromkeys(cell.baseline for cell in row)
    return [[cell for cell in row if cell.baseline == role] for role in roles]


def _centralised(cell: Cell) -> bool:
    return bool(cell.baseline) and cell["nodes"] == 1
