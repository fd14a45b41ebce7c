"""The claims of Amiri et al. 2022, each with the comparisons that decide it."""

from collections.abc import Callable, Iterator
from functools import partial, reduce
from itertools import pairwise, product
from operator import add

import pandas as pd

from fl_dp.papers.amiri.scheme import (
    CENTRAL,
    FEDERATED,
    GROUPS,
    HIGH,
    IID,
    LOW,
    MEDIUM,
    NO_DP,
    PRIVATE,
    SKEWED,
    Scheme,
    level,
)
from fl_dp.papers.verdicts import Claim, Finding, between, minus, not_negative, positive
from fl_dp.reporting.runs.cell import as_sample
from fl_dp.reporting.words import NAMES

DFBA, GEI = "fairness/dfba", "fairness/gei"
DEPEND_ON_THE_SCHEME = ("A3", "A4", "A9", "A11")
ABOUT_F1 = ("A1", "A3", "A4")
CENTRALISED = ("A10",)

Measure = Callable[[str, float], pd.DataFrame]  # of a distribution and a budget


def _of(scheme: Scheme, metric: str) -> Measure:
    return partial(scheme.sample, metric)


def _by_privacy(
    name: str, measure: Measure, distribution: str, first: float, second: float
) -> tuple[str, pd.DataFrame]:
    what = f"{distribution}: {name} at {level(first)} minus at {level(second)}"
    return what, minus(measure(distribution, first), measure(distribution, second))


def _by_skew(
    name: str, measure: Measure, budget: float, first: str, second: str
) -> tuple[str, pd.DataFrame]:
    what = f"{level(budget)}: {name} at {first} minus at {second}"
    return what, minus(measure(first, budget), measure(second, budget))


def _utility(scheme: Scheme) -> tuple[str, Measure]:
    return NAMES[scheme.utility], _of(scheme, scheme.utility)


def _a1(scheme: Scheme) -> Iterator[Finding]:
    for distribution in FEDERATED:
        yield positive(*_by_privacy(*_utility(scheme), distribution, NO_DP, HIGH))
        for looser, tighter in pairwise((NO_DP, *PRIVATE)):
            yield not_negative(*_by_privacy(*_utility(scheme), distribution, looser, tighter))


def _a2(scheme: Scheme) -> Iterator[Finding]:
    recall, precision = _of(scheme, "recall"), _of(scheme, "precision")
    for distribution in FEDERATED:
        falls = (_by_privacy("", of, distribution, NO_DP, HIGH)[1] for of in (recall, precision))
        yield positive(f"{distribution}: recall's fall minus precision's", minus(*falls))
        for budget in (LOW, MEDIUM):
            yield positive(*_by_privacy("precision", precision, distribution, budget, NO_DP))


def _a3(scheme: Scheme) -> Iterator[Finding]:
    for budget in PRIVATE:
        yield positive(*_by_skew(*_utility(scheme), budget, IID, SKEWED))
        if scheme.utility == "f1":  # recall has no counterpart without a threshold
            yield positive(*_by_skew("recall", _of(scheme, "recall"), budget, IID, SKEWED))


def _a4(scheme: Scheme) -> Iterator[Finding]:
    for distribution in FEDERATED[1:]:
        yield between(*_by_skew(*_utility(scheme), NO_DP, distribution, IID), -0.02, 0.02)


def _a5(scheme: Scheme) -> Iterator[Finding]:
    def rise(distribution: str, budget: float) -> pd.DataFrame:
        if (distribution, budget) not in scheme.cells:
            return as_sample(pd.Series())
        curves = scheme.cells[distribution, budget].f1_by_round
        final = curves.tail(max(len(curves) // 10, 1)).mean()
        return as_sample(((curves >= 0.9 * final).idxmax() / len(curves)).where(final > 0))

    for budget, distribution in product(PRIVATE, FEDERATED[1:]):
        yield between(*_by_skew("rise time", rise, budget, distribution, IID), -0.1, 0.1)


def _a6(scheme: Scheme) -> Iterator[Finding]:
    for distribution in FEDERATED:
        yield positive(*_by_privacy("GEI", _of(scheme, GEI), distribution, LOW, NO_DP))


def _a7(scheme: Scheme) -> Iterator[Finding]:
    for distribution, budget in product(FEDERATED, (NO_DP, *PRIVATE)):
        claimed = (0, float("inf")) if budget == NO_DP else (float("-inf"), 0)
        found = scheme.sample(DFBA, distribution, budget)
        yield between(f"{distribution}: DFBA at {level(budget)}", found, *claimed)


def _eor_gap(scheme: Scheme, *groups: str) -> Measure:
    """The mean distance of the groups' EOR from 1."""

    def measure(distribution: str, budget: float) -> pd.DataFrame:
        rates = [scheme.sample(f"fairness/eor/{group}", distribution, budget) for group in groups]
        return reduce(add, ((rate - 1).abs() for rate in rates)) / len(rates)

    return measure


def _a8(scheme: Scheme) -> Iterator[Finding]:
    for distribution in FEDERATED:
        worsening = {}
        for group in ("Other", "Black", "Asian"):
            gap = _eor_gap(scheme, group)
            what, worsening[group] = _by_privacy(
                f"{group}'s EOR gap", gap, distribution, HIGH, NO_DP
            )
            yield positive(what, worsening[group])
        for more, less in pairwise(worsening):
            what = f"{distribution}: {more}'s worsening minus {less}'s"
            yield positive(what, minus(worsening[more], worsening[less]))


def _a9(scheme: Scheme) -> Iterator[Finding]:
    gap = _eor_gap(scheme, *GROUPS)
    for budget in PRIVATE:
        yield positive(*_by_skew("EOR gap", gap, budget, SKEWED, IID))
    yield between(*_by_skew("EOR gap", gap, NO_DP, SKEWED, IID), -0.05, 0.05)


def _a10(scheme: Scheme) -> Iterator[Finding]:
    for name, metric in (("DFBA", DFBA), ("GEI", GEI)):
        yield positive(*_by_privacy(name, _of(scheme, metric), CENTRAL, HIGH, NO_DP))


def _a11(scheme: Scheme) -> Iterator[Finding]:
    yield positive(*_by_skew("DFBA", _of(scheme, DFBA), NO_DP, IID, SKEWED))
    for budget in PRIVATE:
        yield between(*_by_skew("DFBA", _of(scheme, DFBA), budget, IID, SKEWED), -0.1, 0.1)


_EACH = "For each federated distribution:"
CLAIMS = (
    Claim(
        "A1",
        "F1 falls as privacy rises",
        f"{_EACH} F1 is lower at ε = 1 than without DP, and no step from no DP through ε = 100 "
        "and 10 to 1 is shown to raise it.",
        _a1,
    ),
    Claim(
        "A2",
        "Privacy costs recall far more than precision, which even rises short of high privacy",
        f"{_EACH} recall falls by more than precision from no DP to ε = 1, and precision is higher "
        "at ε = 100 and 10 than without DP.",
        _a2,
    ),
    Claim(
        "A3",
        "Under DP, F1 and recall fall from IID to α = 0.1",
        "At each ε, both are lower at α = 0.1 than with IID clients.",
        _a3,
    ),
    Claim(
        "A4",
        "Without DP, the distribution has no discernible effect on F1",
        "At each α, F1 is within 0.02 of that with IID clients.",
        _a4,
    ),
    Claim(
        "A5",
        "Under DP, the distribution does not change the speed of convergence",
        "The rise time is the share of the rounds that F1 takes to reach 90% of its mean over the "
        "last tenth. At each ε and α it is within 0.1 of that with IID clients.",
        _a5,
    ),
    Claim(
        "A6",
        "Federated GEI rises from no privacy to low privacy",
        f"{_EACH} GEI is higher at ε = 100 than without DP.",
        _a6,
    ),
    Claim(
        "A7",
        "Federated DFBA is positive without DP and negative with it",
        f"{_EACH} DFBA is above 0 without DP, and below 0 at each ε.",
        _a7,
    ),
    Claim(
        "A8",
        "Privacy worsens EOR, most for Other and least for Asian",
        f"A group's EOR gap is its EOR's distance from 1. {_EACH} every gap grows from no DP to "
        "ε = 1, Other's by more than Black's, and Black's by more than Asian's.",
        _a8,
    ),
    Claim(
        "A9",
        "Non-IID data worsens EOR under DP, and hardly without it",
        "From IID to α = 0.1, the three groups' mean EOR gap grows at each ε, and moves by at most "
        "0.05 without DP.",
        _a9,
    ),
    Claim(
        "A10",
        "Centralised DFBA and GEI worsen as privacy rises",
        "With one node, both are higher at ε = 1 than without DP.",
        _a10,
    ),
    Claim(
        "A11",
        "Without DP, DFBA falls from IID to α = 0.1; under DP it is flat",
        "From IID to α = 0.1, DFBA falls without DP, and moves by at most 0.1 at each ε.",
        _a11,
    ),
)
