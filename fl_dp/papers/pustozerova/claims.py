"""The claims of Pustozerova et al. 2023, each with the comparisons that decide it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import product

from fl_dp.papers.pustozerova.results import (
    BUDGETS,
    NODES,
    OUTPUT,
    ROUNDS,
    SGD,
    Place,
    Results,
    rounds_text,
)
from fl_dp.papers.verdicts import Claim, Finding, between, minus, positive

FOR_ONE_DATASET = ("P6", "P7")


def _at(results: Results, nodes: int, epsilon: float) -> str:
    return f"{results.dataset}, {nodes} nodes, ε = {epsilon:g}"


def _p1(datasets: Sequence[Results]) -> Iterator[Finding]:
    for results, nodes, epsilon in product(datasets, NODES, BUDGETS[:4]):
        losses = (results.loss(results.better(m, nodes, epsilon)) for m in (OUTPUT, SGD))
        yield positive(
            f"{_at(results, nodes, epsilon)}: output's loss minus DP-SGD's", minus(*losses)
        )


def _p2(datasets: Sequence[Results]) -> Iterator[Finding]:
    for results, nodes, epsilon in product(datasets, NODES, BUDGETS[4:]):
        found = (results.sample(results.better(m, nodes, epsilon)) for m in (OUTPUT, SGD))
        what = f"{_at(results, nodes, epsilon)}: output's accuracy minus DP-SGD's"
        yield positive(what, minus(*found))


def _rounds(
    mechanism: str, five_win_from: float, tight: bool, datasets: Sequence[Results]
) -> Iterator[Finding]:
    for results, nodes, epsilon in product(datasets, NODES, BUDGETS):
        places = [Place(mechanism, nodes, 1, epsilon), Place(mechanism, nodes, 5, epsilon, tight)]
        winner, loser = reversed(places) if epsilon >= five_win_from else places
        what = f"accuracy after {rounds_text(winner.rounds)} minus after {loser.rounds}"
        gain = minus(results.sample(winner), results.sample(loser))
        yield positive(f"{_at(results, nodes, epsilon)}: {what}", gain)


def _p5(datasets: Sequence[Results]) -> Iterator[Finding]:
    for results, mechanism, *rest in product(datasets, (SGD, OUTPUT), NODES, ROUNDS, BUDGETS):
        place = Place(mechanism, *rest)  # type: ignore[arg-type]
        gain = minus(results.sample(place), results.sample(place, "local/accuracy_mean"))
        where = f"{_at(results, place.nodes, place.epsilon)}, {rounds_text(place.rounds)}"
        yield positive(f"{where}: {mechanism}'s global accuracy minus mean local", gain)


def _losses(
    dataset: str, ranges: Sequence[tuple[str, float, float, float]], datasets: Sequence[Results]
) -> Iterator[Finding]:
    own = [results for results in datasets if results.dataset == dataset]
    for results, (mechanism, epsilon, low, high), nodes in product(own, ranges, NODES):
        what = f"{_at(results, nodes, epsilon)}: {mechanism}'s loss, claimed {low:g} to {high:g}"
        yield between(what, results.loss(results.better(mechanism, nodes, epsilon)), low, high)


_BETTER = "each mechanism at the number of rounds with the higher mean accuracy"
_LOAN = ((SGD, 1, 0.4, 0.5), (SGD, 10, 0.15, 0.35), (OUTPUT, 10, 0.6, 0.8))
_PURCHASE = (
    (SGD, 10, 0.6, 0.9),
    (SGD, 100, 0.2, 0.5),
    (OUTPUT, 10, 0.9, 1),
    (OUTPUT, 100, 0.7, 0.9),
)
CLAIMS = (
    Claim(
        "P1",
        "For ε ≤ 100, DP-SGD loses less utility than output perturbation",
        f"At each node count and each ε up to 100, with {_BETTER}.",
        _p1,
    ),
    Claim(
        "P2",
        "At ε ≥ 1,000, output perturbation is the more accurate",
        f"At each node count, at ε = 1,000 and 10,000, with {_BETTER}.",
        _p2,
    ),
    Claim(
        "P3",
        "With output perturbation, one round beats five at equal total ε",
        "In accuracy, at each node count and each ε.",
        partial(_rounds, OUTPUT, math.inf, False),
    ),
    Claim(
        "P4",
        "With DP-SGD, one round wins at ε ≤ 10 and five at ε ≥ 100",
        "In accuracy, at each node count and each ε; under basic composition, and under tight.",
        partial(_rounds, SGD, 100, False),
    ),
    Claim(
        "P5",
        "The global model beats the mean local model",
        "In accuracy, for both mechanisms, at each node count, number of rounds and ε.",
        _p5,
    ),
    Claim(
        "P6",
        "On Loan, DP-SGD loses 40–50% at ε = 1 and 15–35% at 10; output 60–80% at 10",
        f"Each utility loss lies in its range at each node count, with {_BETTER}.",
        partial(_losses, "loan", _LOAN),
    ),
    Claim(
        "P7",
        "On Purchase, DP-SGD loses 60–90% at ε = 10 and 20–50% at 100; output 90–100% and 70–90%",
        "As P6. Only the real Purchase-100 counts.",
        partial(_losses, "purchase", _PURCHASE),
    ),
)
P4_TIGHT = replace(CLAIMS[3], test=partial(_rounds, SGD, 100, True))
