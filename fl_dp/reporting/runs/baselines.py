"""Which baselines a figure draws as its reference lines."""

from collections.abc import Sequence

from fl_dp.reporting.runs.cell import Cell
from fl_dp.reporting.runs.grouping import group_by, matching, split, varying
from fl_dp.reporting.runs.study import Study
from fl_dp.reporting.text import joined


def references(
    study: Study, among: Sequence[Cell], shown: Sequence[Cell], axis: str = ""
) -> dict[str, list[Cell]]:
    """Each line's cells by its label, with a cell for each value of `axis`. No DP comes first.

    A baseline is narrowed to the settings that all the shown cells share, wherever it has them.
    """
    shared = [key for key in study.axes if key != axis and not varying(shown, [key])]
    baselines = sorted((cell for cell in among if cell.baseline), key=lambda cell: cell.private)
    lines = {}
    for cells in group_by(baselines, lambda cell: cell.baseline):
        for key in shared:
            cells = matching(cells, {key: shown[0][key]}) or cells
        keys = [key for key in varying(cells, study.axes) if key != axis]
        other_budget = "epsilon" in shared and cells[0]["epsilon"] != shown[0]["epsilon"]
        if other_budget and cells[0].private and "epsilon" not in keys:
            keys.append("epsilon")
        for line in split(cells, keys):
            lines[joined(line[0].baseline, line[0].title(keys))] = line
    return lines
