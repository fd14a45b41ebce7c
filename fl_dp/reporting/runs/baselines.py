"""Which baselines a figure draws as its reference lines."""

from collections.abc import Sequence

from fl_dp.reporting.runs.cell import Cell
from fl_dp.reporting.runs.grouping import group_by, line_label, matching, split, varying
from fl_dp.reporting.runs.study import Study


def references(
    study: Study, among: Sequence[Cell], shown: Sequence[Cell], axis: str = ""
) -> dict[str, list[Cell]]:
    """Pick from `among` the baselines to draw beside the cells `shown`, against the setting `axis`.

    It returns each line's cells by its label, with a cell for each value of `axis`. Lines without
    DP come first. A baseline is narrowed to the settings that all the shown cells share, wherever
    it was run with them.
    """
    shared = [key for key in study.axes if key != axis and not varying(shown, [key])]
    baselines = sorted((cell for cell in among if cell.baseline), key=lambda cell: cell.private)
    lines = {}
    for cells in group_by(baselines, lambda cell: cell.baseline):
        for key in shared:
            cells = matching(cells, {key: shown[0][key]}) or cells
        label_keys = [key for key in varying(cells, study.axes) if key != axis]
        has_other_budget = "epsilon" in shared and cells[0]["epsilon"] != shown[0]["epsilon"]
        if has_other_budget and cells[0].private and "epsilon" not in label_keys:
            label_keys.append("epsilon")
        for line in split(cells, label_keys):
            lines[line_label(line, label_keys)] = line
    return lines
