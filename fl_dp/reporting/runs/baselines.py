"""Which baselines a figure draws as its reference lines."""

from collections import defaultdict
from collections.abc import Sequence

from fl_dp.reporting.runs.cell import Cell
from fl_dp.reporting.runs.study import Study, split, varying


def references(
    study: Study, among: Sequence[Cell], shown: Sequence[Cell], axis: str = ""
) -> dict[str, list[Cell]]:
    """By label, those without DP first. A line has a cell for each value of `axis` that it has.

    Of each baseline, it takes the runs that share what the shown cells share, as far as any do.
    """
    shared = [key for key in study.axes if key != axis and key not in varying(shown, [key])]
    by_name = defaultdict(list)
    for cell in sorted((cell for cell in among if cell.baseline), key=lambda cell: cell.private):
        by_name[cell.baseline].append(cell)
    lines = {}
    for name, cells in by_name.items():
        for key in shared:
            cells = [cell for cell in cells if cell[key] == shown[0][key]] or cells
        keys = [key for key in varying(cells, study.axes) if key != axis]
        other_budget = "epsilon" in shared and cells[0]["epsilon"] != shown[0]["epsilon"]
        keys += ["epsilon"] * (other_budget and cells[0].private and "epsilon" not in keys)
        for line in split(cells, keys):
            lines[", ".join(filter(None, [name, line[0].title(keys)]))] = line
    return lines
