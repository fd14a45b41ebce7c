"""Figures 1 to 4 of Pustozerova et al. 2023, with a row or a panel for each dataset."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import pandas as pd

from fl_dp.evaluation.intervals import Estimate, estimate
from fl_dp.papers.pustozerova.results import MECHANISMS, OUTPUT, SGD, GridPoint, Results
from fl_dp.reporting.content import Chart
from fl_dp.reporting.figures.panels import Line, Panel, grid
from fl_dp.reporting.runs.grouping import caveats
from fl_dp.reporting.text import plural

_LOSS_RANGE = -math.inf, 1.0  # a utility loss is negative where DP does better


def _points_by_epsilon(
    results: Results, sample_at: Callable[[float], pd.DataFrame]
) -> dict[float, Estimate]:
    """Estimate a line's point at each ε for which `sample_at` has a sample."""
    samples = {epsilon: sample_at(epsilon) for epsilon in results.values("epsilon")}
    return {epsilon: estimate(sample) for epsilon, sample in samples.items() if not sample.empty}


def _with_baseline(
    results: Results, label: str, point: GridPoint, metric: str, colour: int
) -> list[Line]:
    """Make a line of the metric against ε, and a dotted level for the same runs without DP.

    `point` gives the other settings, and its own ε is ignored.
    """
    points = _points_by_epsilon(
        results, lambda budget: results.sample(point._replace(epsilon=budget), metric)
    )
    plain = results.sample(point.baseline, metric)
    level = {} if plain.empty else {0: estimate(plain)}
    return [Line(label, points, colour), Line(f"{label}, no DP", level, colour, ":", level=True)]


def _nearest(results: Results, field: str, wanted: int) -> int:
    """Return the paper's value `wanted` of a setting or, if that was not run, the nearest."""
    return min(results.values(field), key=lambda value: abs(value - wanted))


def _local_and_global(results: Results, mechanism: str) -> Panel:
    """Make a panel of Figure 1: the accuracy of the global model and of the local ones."""
    nodes = _nearest(results, "nodes", 16 if mechanism == OUTPUT else 4)
    point = GridPoint(mechanism, nodes, _nearest(results, "rounds", 1), 0)
    lines = _with_baseline(results, "global", point, "accuracy", 0)
    lines += _with_baseline(results, "mean local", point, "local/accuracy_mean", 3)
    if results.tune == "none":
        tuned = replace(results, tune="grid")
        lines += _with_baseline(tuned, "tuned global", point, "accuracy", 2)
    title = f"{results.title}, {nodes} clients\n{MECHANISMS[mechanism]}"
    return Panel("epsilon", "accuracy", lines, "log", title)


def _by_rounds(results: Results, mechanism: str) -> Panel:
    """Make a panel of Figure 2: accuracy against ε, for each number of rounds."""
    nodes = _nearest(results, "nodes", 2)
    lines = []
    for colour, rounds in enumerate(results.values("rounds")):
        point = GridPoint(mechanism, nodes, rounds, 0)
        lines += _with_baseline(results, plural(rounds, "round"), point, "accuracy", colour)
    title = f"{results.title}, {nodes} clients\n{MECHANISMS[mechanism]}"
    return Panel("epsilon", "accuracy", lines, "log", title)


def _loss_by_rounds(results: Results, mechanism: str) -> Panel:
    """Make a panel of Figure 3: utility loss against ε, for each number of nodes and rounds."""

    def at(nodes: int, rounds: int, epsilon: float) -> pd.DataFrame:
        return results.loss(GridPoint(mechanism, nodes, rounds, epsilon))

    lines = []
    for colour, nodes in enumerate(results.values("nodes")):
        for rounds in results.values("rounds"):
            label = f"{nodes} clients, {plural(rounds, 'round')}"
            style = "--" if rounds == 1 else "-"
            lines.append(
                Line(label, _points_by_epsilon(results, partial(at, nodes, rounds)), colour, style)
            )
    title = f"{results.title}\n{MECHANISMS[mechanism]}"
    return Panel("epsilon", "utility loss", lines, "log", title, y_span=_LOSS_RANGE)


def _loss_at_best(results: Results) -> Panel:
    """Make a panel of Figure 4: each mechanism's utility loss at its better number of rounds."""

    def at(mechanism: str, nodes: int, epsilon: float) -> pd.DataFrame:
        return results.loss(results.better(mechanism, nodes, epsilon))

    lines = [
        Line(
            f"{n} clients, {name}",
            _points_by_epsilon(results, partial(at, mechanism, n)),
            colour,
            style,
        )
        for colour, n in enumerate(results.values("nodes"))
        for mechanism, name, style in ((OUTPUT, "output (nominal ε)", "-"), (SGD, "DP-SGD", "--"))
    ]
    return Panel("epsilon", "utility loss", lines, "log", results.title, y_span=_LOSS_RANGE)


def charts(datasets: Sequence[Results]) -> Iterator[Chart]:
    """Yield the paper's figures 1 to 4, for the datasets that have private runs."""
    datasets = [results for results in datasets if results.values("epsilon")]
    if not datasets:
        return

    def rows(panel: Callable[[Results, str], Panel]) -> list[list[Panel]]:
        return [[panel(results, mechanism) for mechanism in MECHANISMS] for results in datasets]

    title = caveats([cell for results in datasets for cell in results.cells.values()])
    local = "Accuracy of the global model and the mean of the local ones."
    figures = (
        (f"{local} ε does not cover tuning.", rows(_local_and_global)),
        ("Accuracy after one round and after five, at equal total ε.", rows(_by_rounds)),
        (
            "The share of the accuracy without DP that is lost, after one round and after five.",
            rows(_loss_by_rounds),
        ),
        (
            "The utility loss: the share of the accuracy without DP that is lost, at the better "
            "number of rounds.",
            [list(map(_loss_at_best, datasets))],
        ),
    )
    for number, (caption, panels) in enumerate(figures, 1):
        draw = partial(grid, panels, title, share_y=True)
        yield Chart(f"figure_{number}", f"Figure {number}. {caption}", draw, leads=number == 4)
