"""The claims of Amiri et al. 2022, each with the comparisons that decide it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise, product

import pandas as pd

from fl_dp.papers.amiri.scheme import CENTRAL, FEDERATED, GROUPS, IID, NO_DP, SKEWED, Scheme, level
from fl_dp.papers.verdicts import Comparison, between, claim, minus, not_negative, positive
from fl_dp.reporting.runs.cell import as_sample
from fl_dp.reporting.words import name_of

LOW, MEDIUM, HIGH = PRIVATE = 100, 10, 1  # the paper's levels of privacy, as ε
DFBA, GEI = "fairness/dfba", "fairness/gei"
_SHORT = {DFBA: "DFBA", GEI: "GEI"}
# The report uses these to choose the claims that it tests again on a variant of the setup.
DEPEND_ON_THE_SCHEME = ("A3", "A4", "A9", "A11")
ABOUT_F1 = ("A1", "A3", "A4")
CENTRALISED = ("A10",)

Difference = tuple[str, pd.DataFrame]  # a difference's description, and its paired sample


@dataclass(frozen=True)
class Measure:
    """A quantity that has a sample for each distribution and ε."""

    name: str
    at: Callable[[str, float], pd.DataFrame]

    @classmethod
    def of(cls, scheme: Scheme, metric: str) -> "Measure":
        """Make the measure of one of the runs' metrics."""
        return cls(_SHORT.get(metric) or name_of(metric), partial(scheme.sample, metric))

    def by_privacy(self, distribution: str, first: float, second: float) -> Difference:
        """Subtract the measure at ε = `second` from that at ε = `first`, on one distribution."""
        what = f"{distribution}: {self.name} at {level(first)} minus at {level(second)}"
        return what, minus(self.at(distribution, first), self.at(distribution, second))

    def by_skew(self, budget: float, first: str, second: str) -> Difference:
        """Subtract the measure on the distribution `second` from that on `first`, at one ε."""
        what = f"{level(budget)}: {self.name} at {first} minus at {second}"
        return what, minus(self.at(first, budget), self.at(second, budget))


def _eor_gap(name: str, scheme: Scheme, *groups: str) -> Measure:
    """Make a measure of how far the groups' equal-opportunity ratios are from 1, on average."""

    def at(distribution: str, budget: float) -> pd.DataFrame:
        rates = [scheme.sample(f"fairness/eor/{group}", distribution, budget) for group in groups]
        return sum((rate - 1).abs() for rate in rates) / len(rates)

    return Measure(name, at)


_EACH = "For each federated distribution:"


@claim(
    "F1 falls as privacy rises",
    f"{_EACH} F1 is lower at ε = 1 than without DP, and no step from no DP through ε = 100 and 10 "
    "to 1 is shown to raise it.",
)
def a1(scheme: Scheme) -> Iterator[Comparison]:
    utility = Measure.of(scheme, scheme.utility)
    for distribution in FEDERATED:
        yield positive(*utility.by_privacy(distribution, NO_DP, HIGH))
        for looser, tighter in pairwise((NO_DP, *PRIVATE)):
            yield not_negative(*utility.by_privacy(distribution, looser, tighter))


@claim(
    "Privacy costs recall far more than precision, which even rises short of high privacy",
    f"{_EACH} recall falls by more than precision from no DP to ε = 1, and precision is higher at "
    "ε = 100 and 10 than without DP.",
)
def a2(scheme: Scheme) -> Iterator[Comparison]:
    recall, precision = Measure.of(scheme, "recall"), Measure.of(scheme, "precision")
    for distribution in FEDERATED:
        _, recall_fall = recall.by_privacy(distribution, NO_DP, HIGH)
        _, precision_fall = precision.by_privacy(distribution, NO_DP, HIGH)
        yield positive(
            f"{distribution}: recall's fall minus precision's", minus(recall_fall, precision_fall)
        )
        for budget in (LOW, MEDIUM):
            yield positive(*precision.by_privacy(distribution, budget, NO_DP))


@claim(
    "Under DP, F1 and recall fall from IID to α = 0.1",
    "At each ε, both are lower at α = 0.1 than with IID clients.",
)
def a3(scheme: Scheme) -> Iterator[Comparison]:
    for budget in PRIVATE:
        yield positive(*Measure.of(scheme, scheme.utility).by_skew(budget, IID, SKEWED))
        if scheme.utility == "f1":  # recall has no counterpart without a threshold
            yield positive(*Measure.of(scheme, "recall").by_skew(budget, IID, SKEWED))


@claim(
    "Without DP, the distribution has no discernible effect on F1",
    "At each α, F1 is within 0.02 of that with IID clients.",
)
def a4(scheme: Scheme) -> Iterator[Comparison]:
    utility = Measure.of(scheme, scheme.utility)
    for distribution in FEDERATED[1:]:
        yield between(*utility.by_skew(NO_DP, distribution, IID), -0.02, 0.02)


@claim(
    "Under DP, the distribution does not change the speed of convergence",
    "The rise time is the share of the rounds that F1 takes to reach 90% of its mean over the last "
    "tenth. At each ε and α it is within 0.1 of that with IID clients.",
)
def a5(scheme: Scheme) -> Iterator[Comparison]:
    def rise(distribution: str, budget: float) -> pd.DataFrame:
        if (distribution, budget) not in scheme.cells:
            return as_sample(pd.Series())
        curves = scheme.cells[distribution, budget].by_round("f1")
        final = curves.tail(max(len(curves) // 10, 1)).mean()
        first_round = (curves >= 0.9 * final).idxmax()
        return as_sample((first_round / len(curves)).where(final > 0))

    for budget, distribution in product(PRIVATE, FEDERATED[1:]):
        yield between(*Measure("rise time", rise).by_skew(budget, distribution, IID), -0.1, 0.1)


@claim(
    "Federated GEI rises from no privacy to low privacy",
    f"{_EACH} GEI is higher at ε = 100 than without DP.",
)
def a6(scheme: Scheme) -> Iterator[Comparison]:
    for distribution in FEDERATED:
        yield positive(*Measure.of(scheme, GEI).by_privacy(distribution, LOW, NO_DP))


@claim(
    "Federated DFBA is positive without DP and negative with it",
    f"{_EACH} DFBA is above 0 without DP, and below 0 at each ε.",
)
def a7(scheme: Scheme) -> Iterator[Comparison]:
    for distribution, budget in product(FEDERATED, (NO_DP, *PRIVATE)):
        claimed = (0, float("inf")) if budget == NO_DP else (float("-inf"), 0)
        dfba = scheme.sample(DFBA, distribution, budget)
        yield between(f"{distribution}: DFBA at {level(budget)}", dfba, *claimed)


@claim(
    "Privacy worsens EOR, most for Other and least for Asian",
    f"A group's EOR gap is its EOR's distance from 1. {_EACH} every gap grows from no DP to ε = 1, "
    "Other's by more than Black's, and Black's by more than Asian's.",
)
def a8(scheme: Scheme) -> Iterator[Comparison]:
    for distribution in FEDERATED:
        worsening = {}
        for group in ("Other", "Black", "Asian"):
            gap = _eor_gap(f"{group}'s EOR gap", scheme, group)
            what, worsening[group] = gap.by_privacy(distribution, HIGH, NO_DP)
            yield positive(what, worsening[group])
        for more, less in pairwise(worsening):
            what = f"{distribution}: {more}'s worsening minus {less}'s"
            yield positive(what, minus(worsening[more], worsening[less]))


@claim(
    "Non-IID data worsens EOR under DP, and hardly without it",
    "From IID to α = 0.1, the three groups' mean EOR gap grows at each ε, and moves by at most "
    "0.05 without DP.",
)
def a9(scheme: Scheme) -> Iterator[Comparison]:
    gap = _eor_gap("EOR gap", scheme, *GROUPS)
    for budget in PRIVATE:
        yield positive(*gap.by_skew(budget, SKEWED, IID))
    yield between(*gap.by_skew(NO_DP, SKEWED, IID), -0.05, 0.05)


@claim(
    "Centralised DFBA and GEI worsen as privacy rises",
    "With one node, both are higher at ε = 1 than without DP.",
)
def a10(scheme: Scheme) -> Iterator[Comparison]:
    for metric in (DFBA, GEI):
        yield positive(*Measure.of(scheme, metric).by_privacy(CENTRAL, HIGH, NO_DP))


@claim(
    "Without DP, DFBA falls from IID to α = 0.1; under DP it is flat",
    "From IID to α = 0.1, DFBA falls without DP, and moves by at most 0.1 at each ε.",
)
def a11(scheme: Scheme) -> Iterator[Comparison]:
    dfba = Measure.of(scheme, DFBA)
    yield positive(*dfba.by_skew(NO_DP, IID, SKEWED))
    for budget in PRIVATE:
        yield between(*dfba.by_skew(budget, IID, SKEWED), -0.1, 0.1)


CLAIMS = (a1, a2, a3, a4, a5, a6, a7, a8, a9, a10, a11)
