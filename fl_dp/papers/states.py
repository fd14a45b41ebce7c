"""The report of `experiment=states`: what each ε costs each group, and which remedy works."""

from functools import partial

import pandas as pd
from matplotlib.figure import Figure

from fl_dp.evaluation.intervals import estimate
from fl_dp.papers import remedies
from fl_dp.reporting.content import Chart, Section, Table
from fl_dp.reporting.figures.panels import Line, Panel, grid
from fl_dp.reporting.runs.cell import Cell
from fl_dp.reporting.runs.grouping import TRUST, caveats, split
from fl_dp.reporting.runs.study import Study
from fl_dp.reporting.tables.metrics import TableBuilder
from fl_dp.reporting.text import joined

_RATES = {"accuracy": "accuracy", "roc_auc": "AUC", "tpr": "true-positive rate"}
_GROUP_ACCURACY = "fairness/accuracy/"  # followed by a group's name
_REMEDIES_EPSILON = 1  # the ε at which the figure shows the remedies

Pair = tuple[Cell, Cell]  # plain FedAvg with DP, and without


def sections(study: Study) -> list[Section]:
    """Build the section on what DP costs each group, followed by that on the remedies."""
    by_attribute = split(study.cells, ["dataset.protected", "data.fingerprint", *TRUST])
    paired = [(cells, pairs) for cells in by_attribute if (pairs := _fedavg_pairs(cells))]
    section = Section("What each group pays")
    if paired:
        caption = (
            "Above, what each ε takes from each group's accuracy. Below, the remedies for "
            f"equalised odds at ε = {_REMEDIES_EPSILON}; the gaps' own intervals are in the tables."
        )
        costs = _cost_table([pair for _, pairs in paired for pair in pairs])
        section.parts.extend([costs, Chart("states", caption, partial(_draw, paired), leads=True)])
    else:
        section.parts.append("This needs runs of plain FedAvg both with DP and without.")
    return [section, *remedies.sections(study)]


def _fedavg_pairs(cells: list[Cell]) -> list[Pair]:
    """Pair each private cell of plain FedAvg with the cell of plain FedAvg without DP."""
    plain = [cell for cell in cells if not remedies.method_of(cell)]
    bases = [cell for cell in plain if not cell.private][:1]
    return [(cell, base) for base in bases for cell in plain if cell.private]


def _groups(cell: Cell) -> list[str]:
    """List the protected groups for which the cell has an accuracy."""
    return [m.removeprefix(_GROUP_ACCURACY) for m in cell.metrics if m.startswith(_GROUP_ACCURACY)]


def _cost_table(pairs: list[Pair]) -> Table:
    """Tabulate how DP changes each group's rates, also relative to the privileged group."""
    rows = [(cell, base, group) for cell, base in pairs for group in _groups(cell)]
    table = TableBuilder.starting_with(
        epsilon=[cell.settings["epsilon"] for cell, _, _ in rows],
        group=[group for _, _, group in rows],
    )
    for rate, name in _RATES.items():
        changes = [_group_change(cell, base, rate, group) for cell, base, group in rows]
        privileged_changes = [
            _group_change(cell, base, rate, cell.tag("data.privileged")) for cell, base, _ in rows
        ]
        excess = [
            estimate(change - privileged)
            for change, privileged in zip(changes, privileged_changes, strict=True)
        ]
        levels = [base.values(f"fairness/{rate}/{group}").mean() for _, base, group in rows]
        table.stored[f"{rate} without DP"] = levels
        table.add_estimates(f"{rate} change", f"Δ {name}", list(map(estimate, changes)))
        header = f"Δ {name}, less the privileged"
        table.add_estimates(f"{rate} change, less the privileged", header, excess)
        # The privileged group's difference from itself has no interval, and is left blank.
        table.shown[header] = [difference if difference.half else None for difference in excess]
    caption = (
        "Each group's change from the same study without DP, paired by seed and by held-out row, "
        "and how much more it changes than the privileged group."
    )
    return table.build("cost_by_group", caption)


def _group_change(cell: Cell, base: Cell, rate: str, group: str) -> pd.DataFrame:
    """Return the paired sample of a group's rate in `cell` minus that in `base`."""
    return cell.sample(f"fairness/{rate}/{group}") - base.sample(f"fairness/{rate}/{group}")


def _draw(paired: list[tuple[list[Cell], list[Pair]]]) -> Figure:
    """Draw a column of panels for each protected attribute.

    The upper panel has each group's change in accuracy against ε, and the lower one the remedies.
    """
    costs, trade_offs = [], []
    for number, (cells, pairs) in enumerate(paired):
        title = f"by {cells[0]['dataset.protected']}"
        lines = []
        for colour, group in enumerate(_groups(pairs[0][0])):
            points = {
                private["epsilon"]: private.change_from(base, _GROUP_ACCURACY + group)
                for private, base in pairs
            }
            lines.append(Line(group, points, colour, "--" if number else "-"))
        costs.append(Panel("epsilon", "change in accuracy", lines, "log", title))
        if remedy_cells := [cell for cell in cells if cell["epsilon"] == _REMEDIES_EPSILON]:
            trade_offs.append(remedies.trade_off(remedy_cells, "odds", f"{title}, "))
    drawn = [cell for cells, _ in paired for cell in cells]
    rows = [costs, trade_offs] if trade_offs else [costs]
    return grid(rows, joined("ACS Income, the states as clients", caveats(drawn)), share_y=True)
