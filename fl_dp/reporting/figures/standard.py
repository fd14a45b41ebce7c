"""The figures that any experiment gets, against whatever it varied."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from typing import Any, Literal

from matplotlib.figure import Figure

from fl_dp.evaluation.intervals import Estimate, estimate
from fl_dp.reporting.content import Chart, Section
from fl_dp.reporting.figures.calibration import calibration_charts
from fl_dp.reporting.figures.panels import DASHES, Line, Panel, grid
from fl_dp.reporting.options import FAMILIES, Options
from fl_dp.reporting.runs.cell import SPLIT, Cell
from fl_dp.reporting.runs.grouping import (
    TASK,
    caveats,
    comparable,
    dataset_name,
    group_by,
    main_label,
    references,
    split,
    varying,
    without_baselines,
)
from fl_dp.reporting.runs.study import Study
from fl_dp.reporting.text import capitalised, joined, numbered
from fl_dp.reporting.words import metrics_in, name_of

BY_ROUND = "{} after each round. Any bands are 95% intervals of the mean over the seeds."
_RECALIBRATED = " It may jump in the last round, after which the risks are recalibrated."
_FAMILY_NAMES = {
    "utility": "Predictive performance",
    "fairness": "Gaps between groups, where lower is fairer,",
    "risks": "The accuracy of the predicted risks",
    "audit": "What the attacks found",
}
_MOST_LINES = 8  # as many as there are colours
_COMPARED = ("method", "mechanism", "epsilon")
_ATTACK_TPR = "audit/tpr_at_1pct_fpr"
# Each metric of the attack by loss, with the metrics that are drawn in the same panel.
_ATTACKS = {
    "audit/auc": ("audit/reference_auc",),
    _ATTACK_TPR: ("audit/reference_tpr_at_1pct_fpr", "audit/tpr_allowed"),
}


def charts(study: Study, options: Options, most: int | None) -> Section:
    """Make the section of figures. It has at most `most`, taken from each kind in turn."""
    varied = varying(without_baselines(study.cells), study.axes)
    axes = sorted(varied or ["epsilon"], key=lambda axis: axis != "epsilon")
    usual = [(family, axis) for axis in axes for family in FAMILIES]
    plots = dict.fromkeys([*usual, *options.plots])
    kinds = [_against(study, *plot, always=plot in options.plots or not varied) for plot in plots]
    kinds[3:3] = _convergence(study), calibration_charts(study)
    # The first chart of every kind comes before the second of any, and so on.
    by_priority = [
        (kind, chart)
        for turn in zip_longest(*kinds)
        for kind, chart in enumerate(turn)
        if chart is not None
    ]
    chosen = sorted(by_priority[:most], key=lambda pair: pair[0])
    section = Section("Figures", [chart for _, chart in chosen])
    if left_out := len(by_priority) - len(chosen):
        section.parts.append(
            f"{left_out:,} more figures could be drawn. Ask for one with --figures."
        )
    return section


def _facets(cells: list[Cell], keys: list[str]) -> Iterator[list[Cell]]:
    """Cut the cells into figures, each with no more lines than there are colours.

    A line has the cells that agree on the settings `keys`.
    """
    if len(split(cells, keys)) <= _MOST_LINES:
        yield cells
        return
    differing = varying(cells, keys)
    if len(differing) == 1:
        lines = split(cells, keys)
        for first in range(0, len(lines), _MOST_LINES):
            yield [cell for line in lines[first : first + _MOST_LINES] for cell in line]
        return
    # Methods and budgets are what a reader compares, so they stay together the longest.
    for part in split(cells, [min(differing, key=lambda key: key in _COMPARED)]):
        yield from _facets(part, keys)


def _labelled(cells: list[Cell], keys: list[str]) -> tuple[str, list[tuple[str, list[Cell]]]]:
    """Sort cells into lines by `keys`. Return a title, and each line's label and cells."""
    differing = varying(cells, keys)
    if varying(cells, TASK):
        title = joined(cells[0].title(keys, among=cells), caveats(cells))
    else:
        unsaid = [key for key in keys if key not in ("dataset", "dataset.path")]
        title = joined(dataset_name(cells[0]), cells[0].title(unsaid, among=cells), caveats(cells))
    lines = []
    for line in split(cells, keys):
        nominal = " (nominal ε)" if "nominal ε" in line[0].flags else ""
        lines.append((line[0].title(differing, among=line) + nominal, line))
    return title, lines


def plot_name(what: str, axis: str) -> str:
    """Name the figure of a metric, or of a family of them, against a setting."""
    return re.sub(r"\W+", "_", f"{what.removeprefix('fairness/')}_by_{axis}")


def _groups(study: Study, axis: str) -> list[list[Cell]]:
    """Group the cells that may share a figure against the setting `axis`.

    Against a setting of the data, different tasks may, if they have the same headline metric.
    """
    if not axis.startswith(("dataset", "data.")):
        return comparable(study.cells)
    return [
        [cell for cell in alike if cell.tag("privacy.unit") == unit]
        for alike in group_by(study.cells, lambda cell: cell.headline)
        for unit in ("record", "person", "client")
    ]


def _against(study: Study, what: str, axis: str, always: bool) -> Iterator[Chart]:
    """Make the figures of a metric, or a family of them, against a setting.

    Unless `always` is set, the setting must vary in each. Audits show no DP as an ordinary point.
    """
    count = 0
    of_audits = what == "audit"
    wanted = metrics_in(what) if what in FAMILIES else [what]
    for group in _groups(study, axis):
        drawn = [
            cell for cell in group if not cell.baseline or (of_audits and cell.baseline == "no DP")
        ]
        line_keys = [key for key in varying(without_baselines(drawn), study.axes) if key != axis]
        for cells in _facets([cell for cell in drawn if cell[axis] is not None], line_keys):
            metrics = [name for name in wanted if any(name in cell.metrics for cell in cells)]
            if metrics and (varying(cells, [axis]) or always):
                count += 1
                baselines = {} if of_audits else references(study.axes, group, cells, axis)
                caption = f"{_FAMILY_NAMES.get(what) or capitalised(name_of(what))} against "
                caption += f"{name_of(axis)}, with 95% intervals."
                if baselines:
                    caption += " Grey lines are baselines."
                if len(baselines) > len(DASHES):
                    caption += f" {len(baselines) - len(DASHES):,} more are not drawn."
                draw = partial(_draw_against, cells, axis, line_keys, metrics, baselines)
                yield Chart(numbered(plot_name(what, axis), count), caption, draw)


def _draw_against(
    cells: list[Cell],
    axis: str,
    line_keys: list[str],
    metrics: list[str],
    baselines: dict[str, list[Cell]],
) -> Figure:
    """Draw a panel for each metric against `axis`, with a line for each value of `line_keys`."""
    title, lines = _labelled(cells, line_keys)
    if baselines:
        lines = [(name or main_label(line[0], axis), line) for name, line in lines]
    values = [cell[axis] for cell in cells]
    scale = _scale(axis, values)
    if _ATTACK_TPR in metrics:
        metrics = [metric for metric in metrics if metric not in _ATTACKS[_ATTACK_TPR]]
    panels = []
    for metric in metrics:
        drawn = [
            Line(name, {cell[axis]: cell.estimate(metric) for cell in line}, colour)
            for colour, (name, line) in enumerate(lines)
        ]
        for (name, line), dash in zip(baselines.items(), DASHES, strict=False):
            points = {cell[axis]: cell.estimate(metric) for cell in line if cell[axis] in values}
            level = len(line) == 1 or (len(points) == 1 and scale != "names")
            if level and not points:
                points = {0: line[0].estimate(metric)}
            drawn.append(Line(name, points, 0, dash, level, reference=True))
        panel = Panel(axis, metric, drawn, scale)
        if metric == "audit/epsilon_lower":
            panel = _with_claimed_epsilon(panel, lines)
        if metric in _ATTACKS:
            panel = _both_attacks(panel, lines)
        panels.append(panel)
    return grid([panels], title)


def _scale(axis: str, values: list[Any]) -> Literal["log", "linear", "names"]:
    """Choose the scale for a setting's values. It is logarithmic for ε, or if they span tenfold."""
    if axis in (SPLIT, "method") or not all(type(value) in (int, float) for value in values):
        return "names"
    wide = min(values) > 0 and max(values) >= 10 * min(values)
    return "log" if wide or axis == "epsilon" else "linear"


def _with_claimed_epsilon(panel: Panel, lines: list[tuple[str, list[Cell]]]) -> Panel:
    """Add the claimed ε, as dashed lines, to a panel of the audits' lower bounds."""
    claims = []
    for colour, (name, line) in enumerate(lines):
        audited = [cell for cell in line if cell.private and panel.y in cell.metrics]
        points = {cell[panel.x]: estimate([cell.claimed_epsilon]) for cell in audited}
        claims.append(Line(f"claimed ε {name}".strip(), points, colour, "--"))
    bounds = [replace(line, label=f"lower bound {line.label}".strip()) for line in panel.lines]
    return replace(panel, y_label="ε", lines=[*bounds, *claims], log_above=1)


def _both_attacks(panel: Panel, lines: list[tuple[str, list[Cell]]]) -> Panel:
    """Draw both membership attacks, and the most members that ε lets any attack find."""
    kinds: Any = ("by loss", "-"), ("with reference models", ":"), ("the most that ε allows", "--")
    drawn = []
    for metric, (kind, style) in zip((panel.y, *_ATTACKS[panel.y]), kinds, strict=False):
        for colour, (name, line) in enumerate(lines):
            attacked = [cell for cell in line if metric in cell.metrics]
            if points := {cell[panel.x]: cell.estimate(metric) for cell in attacked}:
                drawn.append(Line(f"{kind} {name}".strip(), points, colour, style))
    return replace(panel, lines=drawn, log_above=0.01 if panel.y == _ATTACK_TPR else 0)


def by_round(cell: Cell, metric: str) -> dict[int, Estimate]:
    """Estimate a metric after each round, with an interval over the seeds."""
    table = cell.by_round(metric)
    return dict(zip(map(int, table.index), map(estimate, table.to_numpy()), strict=True))


def _convergence(study: Study) -> Iterator[Chart]:
    """Make the figures of the headline metric after each round."""

    def draw(cells: list[Cell]) -> Figure:
        title, lines = _labelled(cells, keys)
        metric = cells[0].headline
        drawn = [
            Line(name, by_round(line[0], metric), colour)
            for colour, (name, line) in enumerate(lines)
        ]
        return grid([[Panel("round", metric, drawn, "rounds")]], title)

    with_curves = [
        cell
        for cell in without_baselines(study.cells)
        if cell["rounds"] > 1 and not cell.on_real_sites  # real sites are scored only at the end
    ]
    keys = varying(with_curves, study.axes)
    facets = (cells for group in comparable(with_curves) for cells in _facets(group, keys))
    for count, cells in enumerate(facets, 1):
        caption = BY_ROUND.format(capitalised(name_of(cells[0].headline)))
        if any(cell["calibration"] == "auto" for cell in cells):
            caption += _RECALIBRATED
        yield Chart(numbered("convergence", count), caption, partial(draw, cells))
