"""The claims of Pustozerova et al. 2023, each with the comparisons that decide it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import product, starmap

from fl_dp.papers.pustozerova.results import OUTPUT, SGD, GridPoint, Results
from fl_dp.papers.verdicts import Comparison, between, claim, minus, positive
from fl_dp.reporting.text import plural

NODES, ROUNDS, BUDGETS = (2, 4, 8, 16, 32), (1, 5), (0.1, 1, 10, 100, 1000, 10000)
FOR_ONE_DATASET = ("P6", "P7")  # these claims name their dataset, so no other is tested by them
_BETTER = "each mechanism at the number of rounds with the higher mean accuracy"


def _where(results: Results, nodes: int, epsilon: float) -> str:
    """Name a place in the grid, as in "loan, 4 nodes, ε = 10"."""
    return f"{results.dataset}, {nodes} nodes, ε = {epsilon:g}"


def _compare_rounds(
    datasets: Sequence[Results], mechanism: str, five_win_from: float, tight: bool = False
) -> Iterator[Comparison]:
    """Test that one round beats five below ε = `five_win_from`, and loses from there on."""
    for results, nodes, epsilon in product(datasets, NODES, BUDGETS):
        points = [
            GridPoint(mechanism, nodes, 1, epsilon),
            GridPoint(mechanism, nodes, 5, epsilon, tight),
        ]
        winner, loser = reversed(points) if epsilon >= five_win_from else points
        what = f"accuracy after {plural(winner.rounds, 'round')} minus after {loser.rounds}"
        gain = minus(results.sample(winner), results.sample(loser))
        yield positive(f"{_where(results, nodes, epsilon)}: {what}", gain)


def _compare_losses(
    datasets: Sequence[Results], dataset: str, *ranges: tuple[str, float, float, float]
) -> Iterator[Comparison]:
    """Test the claimed ranges of utility loss, each as (mechanism, ε, low, high)."""
    of_dataset = [results for results in datasets if results.dataset == dataset]
    for results, (mechanism, epsilon, low, high), nodes in product(of_dataset, ranges, NODES):
        what = f"{_where(results, nodes, epsilon)}: {mechanism}'s loss, claimed {low:g} to {high:g}"
        yield between(what, results.loss(results.better(mechanism, nodes, epsilon)), low, high)


@claim(
    "For ε ≤ 100, DP-SGD loses less utility than output perturbation",
    f"At each node count and each ε up to 100, with {_BETTER}.",
)
def p1(datasets: Sequence[Results]) -> Iterator[Comparison]:
    for results, nodes, epsilon in product(datasets, NODES, BUDGETS[:4]):
        losses = (results.loss(results.better(m, nodes, epsilon)) for m in (OUTPUT, SGD))
        what = f"{_where(results, nodes, epsilon)}: output's loss minus DP-SGD's"
        yield positive(what, minus(*losses))


@claim(
    "At ε ≥ 1,000, output perturbation is the more accurate",
    f"At each node count, at ε = 1,000 and 10,000, with {_BETTER}.",
)
def p2(datasets: Sequence[Results]) -> Iterator[Comparison]:
    for results, nodes, epsilon in product(datasets, NODES, BUDGETS[4:]):
        accuracies = (results.sample(results.better(m, nodes, epsilon)) for m in (OUTPUT, SGD))
        what = f"{_where(results, nodes, epsilon)}: output's accuracy minus DP-SGD's"
        yield positive(what, minus(*accuracies))


@claim(
    "With output perturbation, one round beats five at equal total ε",
    "In accuracy, at each node count and each ε.",
)
def p3(datasets: Sequence[Results]) -> Iterator[Comparison]:
    return _compare_rounds(datasets, OUTPUT, five_win_from=math.inf)


@claim(
    "With DP-SGD, one round wins at ε ≤ 10 and five at ε ≥ 100",
    "In accuracy, at each node count and each ε; under basic composition, and under tight.",
)
def p4(datasets: Sequence[Results], tight: bool = False) -> Iterator[Comparison]:
    return _compare_rounds(datasets, SGD, five_win_from=100, tight=tight)


@claim(
    "The global model beats the mean local model",
    "In accuracy, for both mechanisms, at each node count, number of rounds and ε.",
)
def p5(datasets: Sequence[Results]) -> Iterator[Comparison]:
    points = starmap(GridPoint, product((SGD, OUTPUT), NODES, ROUNDS, BUDGETS))
    for results, point in product(datasets, points):
        gain = minus(results.sample(point), results.sample(point, "local/accuracy_mean"))
        where = f"{_where(results, point.nodes, point.epsilon)}, {plural(point.rounds, 'round')}"
        yield positive(f"{where}: {point.mechanism}'s global accuracy minus mean local", gain)


@claim(
    "On Loan, DP-SGD loses 40–50% at ε = 1 and 15–35% at 10; output 60–80% at 10",
    f"Each utility loss lies in its range at each node count, with {_BETTER}.",
)
def p6(datasets: Sequence[Results]) -> Iterator[Comparison]:
    yield from _compare_losses(datasets, "loan", (SGD, 1, 0.4, 0.5), (SGD, 10, 0.15, 0.35))
    yield from _compare_losses(datasets, "loan", (OUTPUT, 10, 0.6, 0.8))


@claim(
    "On Purchase, DP-SGD loses 60–90% at ε = 10 and 20–50% at 100; output 90–100% and 70–90%",
    "As P6. Only the real Purchase-100 counts.",
)
def p7(datasets: Sequence[Results]) -> Iterator[Comparison]:
    yield from _compare_losses(datasets, "purchase", (SGD, 10, 0.6, 0.9), (SGD, 100, 0.2, 0.5))
    yield from _compare_losses(datasets, "purchase", (OUTPUT, 10, 0.9, 1), (OUTPUT, 100, 0.7, 0.9))


CLAIMS = (p1, p2, p3, p4, p5, p6, p7)
P4_TIGHT = replace(p4, test=partial(p4.test, tight=True))
