"""Figures 1 to 4 of Pustozerova et al. 2023, with a row or a panel for each dataset."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import pandas as pd

from fl_dp.evaluation.intervals import estimate
from fl_dp.papers.pustozerova.results import (
    MECHANISMS,
    OUTPUT,
    SGD,
    Place,
    Results,
    rounds_text,
)
from fl_dp.reporting.content import Chart
from fl_dp.reporting.figures.panels import Line, Panel, grid

_LOSS = -math.inf, 1.0  # the range of a utility loss


def _line(
    results: Results,
    label: str,
    sample_at: Callable[[float], pd.DataFrame],
    colour: int,
    style: Any,
) -> Line:
    samples = {epsilon: sample_at(epsilon) for epsilon in results.values("epsilon")}
    points = {epsilon: estimate(found) for epsilon, found in samples.items() if not found.empty}
    return Line(label, points, colour, style)


def _with_baseline(
    results: Results, label: str, place: Place, metric: str, colour: int
) -> list[Line]:
    def at(epsilon: float) -> pd.DataFrame:
        return results.sample(place._replace(epsilon=epsilon), metric)

    plain = results.sample(place.baseline, metric)
    level = {} if plain.empty else {0: estimate(plain)}
    return [
        _line(results, label, at, colour, "-"),
        Line(f"{label}, no DP", level, colour, ":", level=True),
    ]


def _nearest(results: Results, field: str, wanted: int) -> int:
    """The paper's value, unless an override replaced it."""
    return min(results.values(field), key=lambda found: abs(found - wanted))


def _local_and_global(results: Results, mechanism: str) -> Panel:
    nodes = _nearest(results, "nodes", 16 if mechanism == OUTPUT else 4)
    place = Place(mechanism, nodes, _nearest(results, "rounds", 1), 0)
    lines = _with_baseline(results, "global", place, "accuracy", 0)
    lines += _with_baseline(results, "mean local", place, "local/accuracy_mean", 3)
    if results.tune == "none":
        tuned = replace(results, tune="grid")
        lines += [
            line
            for line in _with_baseline(tuned, "tuned global", place, "accuracy", 2)
            if line.points
        ]
    title = f"{results.title}, {nodes} nodes\n{MECHANISMS[mechanism]}"
    return Panel("epsilon", "accuracy", lines, "log", title)


def _by_rounds(results: Results, mechanism: str) -> Panel:
    nodes, lines = _nearest(results, "nodes", 2), []
    for colour, rounds in enumerate(results.values("rounds")):
        place = Place(mechanism, nodes, rounds, 0)
        lines += _with_baseline(results, rounds_text(rounds), place, "accuracy", colour)
    title = f"{results.title}, {nodes} nodes\n{MECHANISMS[mechanism]}"
    return Panel("epsilon", "accuracy", lines, "log", title)


def _loss_by_rounds(results: Results, mechanism: str) -> Panel:
    def at(nodes: int, rounds: int, epsilon: float) -> pd.DataFrame:
        return results.loss(Place(mechanism, nodes, rounds, epsilon))

    lines = [
        _line(
            results,
            f"{n} nodes, {rounds_text(r)}",
            partial(at, n, r),
            colour,
            "--" if r == 1 else "-",
        )
        for colour, n in enumerate(results.values("nodes"))
        for r in results.values("rounds")
    ]
    return Panel(
        "epsilon",
        "utility loss",
        lines,
        "log",
        f"{results.title}\n{MECHANISMS[mechanism]}",
        y_span=_LOSS,
    )


def _loss_at_best(results: Results) -> Panel:
    def at(mechanism: str, nodes: int, epsilon: float) -> pd.DataFrame:
        return results.loss(results.better(mechanism, nodes, epsilon))

    lines = [
        _line(results, f"{n} nodes, {name}", partial(at, mechanism, n), colour, style)
        for colour, n in enumerate(results.values("nodes"))
        for mechanism, name, style in ((OUTPUT, "output (nominal ε)", "-"), (SGD, "DP-SGD", "--"))
    ]
    return Panel("epsilon", "utility loss", lines, "log", results.title, y_span=_LOSS)


def charts(datasets: Sequence[Results]) -> Iterator[Chart]:
    datasets = [results for results in datasets if results.values("epsilon")]
    if not datasets:
        return

    def rows(panel: Callable[[Results, str], Panel]) -> list[list[Panel]]:
        return [[panel(results, mechanism) for mechanism in MECHANISMS] for results in datasets]

    figures = (
        (
            "Accuracy of the global model and the mean of the local ones. ε does not cover tuning.",
            rows(_local_and_global),
        ),
        ("Accuracy after one round and after five, at equal total ε.", rows(_by_rounds)),
        ("Utility loss for each node count, one round against five.", rows(_loss_by_rounds)),
        ("Utility loss at the better number of rounds.", [list(map(_loss_at_best, datasets))]),
    )
    for number, (caption, panels) in enumerate(figures, 1):
        draw = partial(grid, panels, share_y=True)
        yield Chart(f"figure_{number}", f"Figure {number}. {caption}", draw)
