"""The figures that any experiment gets, against whatever it varied."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice, zip_longest
from typing import Any

from matplotlib.figure import Figure

from fl_dp.evaluation.intervals import Estimate, estimate
from fl_dp.reporting.cell import Cell
from fl_dp.reporting.listing import FAMILIES
from fl_dp.reporting.parts import Chart, Section
from fl_dp.reporting.plots import NAMES, Line, Panel, grid
from fl_dp.reporting.study import Study, caveats, comparable, split

_MOST_LINES = 8  # as many as there are colours
_FOUND = "audit/tpr_at_1pct_fpr"
# What shares a panel with each figure of the loss attack.
_ATTACKS = {
    "audit/auc": ("audit/reference_auc",),
    _FOUND: ("audit/reference_tpr_at_1pct_fpr", "audit/tpr_allowed"),
}


def charts(study: Study, most: int) -> Section:
    """Each kind of figure in turn, until there are `most`."""
    kinds = [
        _against(study, axis, family)
        for axis in sorted(study.axes or ["epsilon"], key=lambda axis: axis != "epsilon")
        for family in FAMILIES
    ]
    kinds.insert(len(FAMILIES), _convergence(study))
    ranked = [(k, c) for turn in zip_longest(*kinds) for k, c in enumerate(turn) if c is not None]
    chosen = [chart for _, chart in sorted(islice(ranked, most), key=lambda pair: pair[0])]
    rest = f"{len(ranked) - most:,} further views are not drawn; the table has all their numbers."
    return Section("Figures", [*chosen, *([rest] if len(ranked) > most else [])])


def _facets(cells: list[Cell], keys: list[str]) -> Iterator[list[Cell]]:
    """Split by one key after another, until the lines that `keys` tell apart fit a figure."""
    if len(split(cells, keys)) <= _MOST_LINES:
        yield cells
        return
    varying = [key for key in keys if len(split(cells, [key])) > 1]
    if len(varying) == 1:
        lines = split(cells, keys)
        for first in range(0, len(lines), _MOST_LINES):
            yield [cell for line in lines[first : first + _MOST_LINES] for cell in line]
        return
    # Mechanisms and budgets are what a reader compares, so they stay together the longest.
    for part in split(cells, [min(varying, key=lambda key: key in ("mechanism", "epsilon"))]):
        yield from _facets(part, keys)


def _labelled(cells: list[Cell], keys: list[str]) -> tuple[str, list[tuple[str, list[Cell]]]]:
    """A title of what the cells share, and each line's cells with a label of what they do not."""
    differing = [key for key in keys if len(split(cells, [key])) > 1]
    shared = cells[0].label(key for key in keys if key not in differing)
    lines = [
        (line[0].label(differing) + " (nominal ε)" * ("nominal ε" in line[0].flags), line)
        for line in split(cells, keys)
    ]
    return ", ".join(filter(None, [shared, caveats(cells)])), lines


def _numbered(name: str, count: int) -> str:
    return re.sub(r"\W+", "_", name) + (f"_{count}" if count > 1 else "")


def _no_dp_ends_the_line(cells: Sequence[Cell]) -> bool:
    """Whether there is one private mechanism, and only `none` stands for ε = ∞."""
    kinds = {(cell["mechanism"], not cell.private) for cell in cells}
    return len(kinds) == 2 and ("none", True) in kinds and not all(plain for _, plain in kinds)


def _against(study: Study, axis: str, family: str) -> Iterator[Chart]:
    others, count = [key for key in study.axes if key != axis], 0
    if axis == "epsilon" and _no_dp_ends_the_line(study.cells):
        others = [key for key in others if key != "mechanism"]
    by_data = axis.startswith(("dataset", "data."))
    with_values = [cell for cell in study.cells if cell[axis] is not None]
    groups = comparable(with_values)
    if by_data:
        groups = [
            [c for c in with_values if c.tag("privacy.unit") == u] for u in ("record", "client")
        ]
    for group in groups:
        for cells in _facets(group, others):
            metrics = [m for m in FAMILIES[family] if any(m in cell.metrics for cell in cells)]
            if metrics and (len(split(cells, [axis])) > 1 or not study.axes):
                count += 1
                caption = f"{family.capitalize()} against {NAMES.get(axis, axis)}."
                draw = partial(_draw_against, cells, axis, others, metrics)
                yield Chart(_numbered(f"{family}_by_{axis}", count), caption, draw)


def _draw_against(cells: list[Cell], axis: str, others: list[str], metrics: list[str]) -> Figure:
    title, lines = _labelled(cells, others)
    values = [cell[axis] for cell in cells]
    scale: Any = "names"
    if all(isinstance(value, int | float) and not isinstance(value, bool) for value in values):
        wide = min(values) > 0 and max(values) >= 10 * min(values)
        scale = "log" if wide or axis == "epsilon" else "linear"
    panels = []
    for metric in (metric for metric in metrics if metric not in _ATTACKS[_FOUND]):
        drawn = [
            Line(name, {cell[axis]: cell.estimate(metric) for cell in line}, colour)
            for colour, (name, line) in enumerate(lines)
        ]
        panel = Panel(axis, metric, drawn, scale)
        if metric == "audit/epsilon_lower":
            panel = _beside_the_claim(panel, lines)
        if metric in _ATTACKS:
            panel = _both_attacks(panel, lines)
        panels.append(panel)
    return grid([panels], title)


def _beside_the_claim(panel: Panel, lines: list[tuple[str, list[Cell]]]) -> Panel:
    claims = [
        Line(
            f"claimed ε {name}".strip(),
            {
                cell[panel.x]: estimate([cell["epsilon"] or cell.values("privacy/epsilon").max()])
                for cell in line
                if cell.private and panel.y in cell.metrics
            },
            colour,
            "--",
        )
        for colour, (name, line) in enumerate(lines)
    ]
    bounds = [replace(line, label=f"lower bound {line.label}".strip()) for line in panel.lines]
    return replace(panel, y="ε", lines=[*bounds, *claims], log_above=1)


def _both_attacks(panel: Panel, lines: list[tuple[str, list[Cell]]]) -> Panel:
    """Beside the members that they found stand the most that ε lets any attack find."""
    kinds: Any = ("by loss", "-"), ("with reference models", ":"), ("the most that ε allows", "--")
    drawn = [
        Line(f"{kind} {name}".strip(), points, colour, style)
        for metric, (kind, style) in zip((panel.y, *_ATTACKS[panel.y]), kinds, strict=False)
        for colour, (name, line) in enumerate(lines)
        if (points := {c[panel.x]: c.estimate(metric) for c in line if metric in c.metrics})
    ]
    return replace(panel, lines=drawn, log_above=0.01 if panel.y == _FOUND else 0)


def by_round(cell: Cell) -> dict[int, Estimate]:
    table = cell.f1_by_round
    found = zip(table.index, map(estimate, table.to_numpy()), strict=True)
    return {int(step): e._replace(low=max(e.low, 0.0), high=min(e.high, 1.0)) for step, e in found}


def _convergence(study: Study) -> Iterator[Chart]:
    def draw(cells: list[Cell]) -> Figure:
        title, lines = _labelled(cells, study.axes)
        drawn = [Line(name, by_round(line[0]), colour) for colour, (name, line) in enumerate(lines)]
        return grid([[Panel("round", "f1", drawn, "rounds")]], title)

    long = [cell for cell in study.cells if cell["rounds"] > 1]
    facets = (cells for group in comparable(long) for cells in _facets(group, study.axes))
    for count, cells in enumerate(facets, 1):
        yield Chart(
            _numbered("convergence", count),
            "F1 in each round. The bands cover the seeds alone.",
            partial(draw, cells),
        )
