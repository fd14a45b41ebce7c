"""The figures that any experiment gets, against whatever it varied."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import islice, zip_longest
from typing import Any

from matplotlib.figure import Figure

from fl_dp.evaluation.intervals import Estimate, estimate
from fl_dp.reporting.content import Chart, Section
from fl_dp.reporting.figures.calibration import calibration_charts
from fl_dp.reporting.figures.panels import DASHES, Line, Panel, grid
from fl_dp.reporting.options import FAMILIES, Options
from fl_dp.reporting.runs.baselines import references
from fl_dp.reporting.runs.cell import SPLIT, Cell
from fl_dp.reporting.runs.grouping import (
    caveats,
    comparable,
    group_by,
    main_label,
    split,
    varying,
    without_baselines,
)
from fl_dp.reporting.runs.study import Study
from fl_dp.reporting.text import capitalised, joined, numbered
from fl_dp.reporting.words import metrics_in, name_of

BY_ROUND = "{} after each round. The bands show how it varies between seeds."
_RECALIBRATED = " It may jump in the last round, after which the risks are recalibrated."
_FAMILY_NAMES = {
    "utility": "Predictive performance",
    "fairness": "Gaps between groups, where lower is fairer,",
    "risks": "The accuracy of the predicted risks",
    "audit": "What the attacks found",
}
_MOST_LINES = 8  # as many as there are colours
_COMPARED = ("method", "mechanism", "epsilon")
_FOUND = "audit/tpr_at_1pct_fpr"
# What shares a panel with each figure of the loss attack.
_ATTACKS = {
    "audit/auc": ("audit/reference_auc",),
    _FOUND: ("audit/reference_tpr_at_1pct_fpr", "audit/tpr_allowed"),
}


def charts(study: Study, options: Options, most: int | None) -> Section:
    """Make the section of figures. It has at most `most`, taken from each kind in turn."""
    varied = varying(without_baselines(study.cells), study.axes)
    axes = sorted(varied or ["epsilon"], key=lambda axis: axis != "epsilon")
    usual = [(family, axis) for axis in axes for family in FAMILIES]
    plots = dict.fromkeys([*usual, *options.plots])
    kinds = [_against(study, *plot, always=plot in options.plots or not varied) for plot in plots]
    kinds[3:3] = _convergence(study), calibration_charts(study)
    ranked = [(k, c) for turn in zip_longest(*kinds) for k, c in enumerate(turn) if c is not None]
    chosen = [chart for _, chart in sorted(islice(ranked, most), key=lambda pair: pair[0])]
    rest = f"{len(ranked) - len(chosen):,} more figures could be drawn. Ask for one with --figures."
    return Section("Figures", [*chosen, *([rest] if len(ranked) > len(chosen) else [])])


def _facets(cells: list[Cell], keys: list[str]) -> Iterator[list[Cell]]:
    """Split by one key after another, until the lines that `keys` tell apart fit a figure."""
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
    """Return a title of the shared settings, and each line's label and cells."""
    differing = varying(cells, keys)
    shared = cells[0].title(key for key in keys if key not in differing)
    lines = []
    for line in split(cells, keys):
        nominal = " (nominal ε)" if "nominal ε" in line[0].flags else ""
        lines.append((line[0].title(differing) + nominal, line))
    return joined(shared, caveats(cells)), lines


def plot_name(what: str, axis: str) -> str:
    """Name the figure of a metric, or of a family of them, against a setting."""
    return re.sub(r"\W+", "_", f"{what.removeprefix('fairness/')}_by_{axis}")


def _groups(study: Study, axis: str) -> list[list[Cell]]:
    if not axis.startswith(("dataset", "data.")):
        return comparable(study.cells)
    return [
        [c for c in alike if c.tag("privacy.unit") == u]
        for alike in group_by(study.cells, lambda cell: cell.headline)
        for u in ("record", "person", "client")
    ]


def _against(study: Study, what: str, axis: str, always: bool) -> Iterator[Chart]:
    """Make the figures of a metric, or a family of them, against a setting.

    Unless `always` is set, the setting must vary in each. Audits show no DP as an ordinary point.
    """
    count, audited = 0, what == "audit"
    wanted = metrics_in(what) if what in FAMILIES else [what]
    for group in _groups(study, axis):
        drawn = [c for c in group if not c.baseline or (audited and c.baseline == "no DP")]
        others = [k for k in varying(without_baselines(drawn), study.axes) if k != axis]
        for cells in _facets([cell for cell in drawn if cell[axis] is not None], others):
            metrics = [m for m in wanted if any(m in c.metrics for c in cells)]
            if metrics and (varying(cells, [axis]) or always):
                count += 1
                lines = {} if audited else references(study, group, cells, axis)
                caption = f"{_FAMILY_NAMES.get(what) or capitalised(name_of(what))} against "
                caption += f"{name_of(axis)}, with 95% intervals."
                if lines:
                    caption += " Grey lines are baselines."
                if len(lines) > len(DASHES):
                    caption += f" {len(lines) - len(DASHES):,} more are not drawn."
                draw = partial(_draw_against, cells, axis, others, metrics, lines)
                yield Chart(numbered(plot_name(what, axis), count), caption, draw)


def _draw_against(
    cells: list[Cell],
    axis: str,
    others: list[str],
    metrics: list[str],
    baselines: dict[str, list[Cell]],
) -> Figure:
    title, lines = _labelled(cells, others)
    if baselines:
        lines = [(name or main_label(line[0], axis), line) for name, line in lines]
    values = [cell[axis] for cell in cells]
    scale: Any = "names"
    if axis not in (SPLIT, "method") and all(type(value) in (int, float) for value in values):
        wide = min(values) > 0 and max(values) >= 10 * min(values)
        scale = "log" if wide or axis == "epsilon" else "linear"
    panels = []
    for metric in (m for m in metrics if m not in _ATTACKS[_FOUND] or _FOUND not in metrics):
        drawn = [
            Line(name, {cell[axis]: cell.estimate(metric) for cell in line}, colour)
            for colour, (name, line) in enumerate(lines)
        ]
        for (name, line), dash in zip(baselines.items(), DASHES, strict=False):
            points = {cell[axis]: cell.estimate(metric) for cell in line if cell[axis] in values}
            level = len(line) == 1 or (len(points) == 1 and scale != "names")
            points = points or ({0: line[0].estimate(metric)} if level else {})
            drawn.append(Line(name, points, 0, dash, level, reference=True))
        panel = Panel(axis, metric, drawn, scale)
        if metric == "audit/epsilon_lower":
            panel = _with_claimed_epsilon(panel, lines)
        if metric in _ATTACKS:
            panel = _both_attacks(panel, lines)
        panels.append(panel)
    return grid([panels], title)


def _with_claimed_epsilon(panel: Panel, lines: list[tuple[str, list[Cell]]]) -> Panel:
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
    drawn = [
        Line(f"{kind} {name}".strip(), points, colour, style)
        for metric, (kind, style) in zip((panel.y, *_ATTACKS[panel.y]), kinds, strict=False)
        for colour, (name, line) in enumerate(lines)
        if (points := {c[panel.x]: c.estimate(metric) for c in line if metric in c.metrics})
    ]
    return replace(panel, lines=drawn, log_above=0.01 if panel.y == _FOUND else 0)


def by_round(cell: Cell, metric: str) -> dict[int, Estimate]:
    """Estimate a metric after each round, with an interval over the seeds."""
    table = cell.by_round(metric)
    return dict(zip(map(int, table.index), map(estimate, table.to_numpy()), strict=True))


def _convergence(study: Study) -> Iterator[Chart]:
    def draw(cells: list[Cell]) -> Figure:
        title, lines = _labelled(cells, keys)
        metric = cells[0].headline
        drawn = [Line(name, by_round(line[0], metric), n) for n, (name, line) in enumerate(lines)]
        return grid([[Panel("round", metric, drawn, "rounds")]], title)

    long = [cell for cell in study.cells if cell["rounds"] > 1 and not cell.baseline]
    long = [cell for cell in long if not cell.on_real_sites]  # which are scored only at the end
    keys = varying(long, study.axes)
    facets = (cells for group in comparable(long) for cells in _facets(group, keys))
    for count, cells in enumerate(facets, 1):
        caption = BY_ROUND.format(capitalised(name_of(cells[0].headline)))
        caption += _RECALIBRATED if any(cell["calibration"] == "auto" for cell in cells) else ""
        yield Chart(numbered("convergence", count), caption, partial(draw, cells))
