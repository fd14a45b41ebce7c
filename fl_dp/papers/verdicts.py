"""Judges a paper's claims, and writes the report's section of verdicts.

A claim is tested by comparisons. Each is a sample, such as a paired difference, whose 95% interval
is held against the range that the claim gives it.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from fl_dp.evaluation.intervals import Uncertainty, estimate
from fl_dp.papers.power import SampleSize, to_decide, to_decide_all
from fl_dp.reporting.content import Note, Section, Table
from fl_dp.reporting.text import listed, plural

HOLDS, FAILS, INCONCLUSIVE, NOT_RUN = "holds", "does not hold", "inconclusive", "not run"
# Two kinds of interval span zero. One lies within a claimed margin around zero, which supports the
# claim. The other is of a change that must only not go the wrong way, and counts for nothing.
WITHIN, NOT_CONTRADICTED = "within the margin", "not contradicted"
_SETTLED = {HOLDS, WITHIN, NOT_CONTRADICTED}  # a claim holds if it has only these
_QUOTED = 2  # how many comparisons a claim's evidence quotes; a table has them all

NO_VERDICT = "no verdict"
METHOD = (
    "Each claim is tested by several comparisons, on the same seeds and held-out rows. A "
    "comparison holds if its 95% interval lies wholly in the claimed range, and does not hold if "
    "it lies wholly outside. A claim holds if all its comparisons do, and does not hold if any one "
    "does not. Otherwise it is inconclusive. The intervals are not widened for the number of "
    "comparisons."
)
_SPECIAL_CASES = (
    'Two kinds of comparison may have an interval around zero. "Within the margin" supports a '
    'claim that nothing changes. "Not contradicted" is said of a change that must only not go the '
    "wrong way, and counts neither for the claim nor against it."
)
_NOT_THE_PAPERS = "These runs are not the paper's whole grid with its settings"
_PLURALS = {HOLDS: "hold", FAILS: "do not hold", NOT_RUN: "were not run"}
_SINGULARS = {HOLDS: HOLDS, FAILS: FAILS, NOT_RUN: "was not run"}


@dataclass(frozen=True)
class Comparison:
    """One quantity that a claim is tested by, with its verdict and its estimate as text."""

    what: str
    verdict: str
    value: str
    need: SampleSize | None = None  # what would decide it, if more seeds or rows could


@dataclass(frozen=True)
class Claim:
    """A paper's `statement`, the `rule` that we judge it by in words, and that rule as code."""

    id: str
    statement: str
    rule: str
    test: Callable[..., Iterable[Comparison]]


def claim(statement: str, rule: str) -> Callable[[Callable], Claim]:
    """Return a decorator that turns a test into a `Claim`. The function `a1` gets the id "A1"."""
    return lambda test: Claim(test.__name__.upper(), statement, rule, test)


def between(what: str, sample: pd.DataFrame, low: float, high: float) -> Comparison:
    """Judge whether the sample's mean is above `low` and at most `high`.

    The verdict is inconclusive unless two seeds have a value and the interval has some width.
    """
    if sample.empty:
        return Comparison(what, NOT_RUN, "")
    interval = estimate(sample)
    undefined = len(sample) - interval.count
    value = interval.text(with_ends=True)
    if interval.count and undefined:
        value += f", undefined for {plural(undefined, 'seed')}"
    # A model that always predicts one class gives an interval of no width, which proves nothing.
    if interval.count < 2 or interval.low == interval.high:
        return Comparison(what, INCONCLUSIVE, value)
    if low < interval.low and interval.high <= high:
        return Comparison(what, WITHIN if interval.low <= 0 <= interval.high else HOLDS, value)
    if interval.high <= low or interval.low > high:
        return Comparison(what, FAILS, value)
    return Comparison(what, INCONCLUSIVE, value, to_decide(Uncertainty.of(sample), low, high))


def positive(what: str, sample: pd.DataFrame) -> Comparison:
    """Judge whether the sample's mean is above zero."""
    return between(what, sample, 0, math.inf)


def not_negative(what: str, sample: pd.DataFrame) -> Comparison:
    """Judge as `positive` does, but call an interval that spans zero "not contradicted"."""
    comparison = positive(what, sample)
    interval = estimate(sample)
    spans_zero = interval.count > 1 and interval.low <= 0 <= interval.high
    return Comparison(what, NOT_CONTRADICTED, comparison.value) if spans_zero else comparison


def minus(first: pd.DataFrame, second: pd.DataFrame) -> pd.DataFrame:
    """Subtract one sample from another, paired over the seeds that both have."""
    left, right = first.align(second, join="inner")
    return left - right


def verdict(comparisons: Sequence[Comparison]) -> str:
    """Combine the verdicts of a claim's comparisons into the claim's, as `METHOD` describes."""
    verdicts = {comparison.verdict for comparison in comparisons}
    if FAILS in verdicts:
        return FAILS
    if verdicts <= {NOT_RUN}:
        return NOT_RUN
    if verdicts == {NOT_CONTRADICTED}:
        return NOT_CONTRADICTED
    return HOLDS if verdicts <= _SETTLED else INCONCLUSIVE


def what_would_decide(comparisons: Sequence[Comparison]) -> str:
    """Say how many seeds and rows would decide a claim, or nothing if no number would."""
    unsettled = [comparison for comparison in comparisons if comparison.verdict not in _SETTLED]
    needs = [comparison.need for comparison in unsettled if comparison.need]
    if verdict(comparisons) != INCONCLUSIVE or not needs:
        return ""
    need = to_decide_all(needs)
    if need.would_hold and len(needs) < len(unsettled):
        return ""
    outcome = HOLDS if need.would_hold else FAILS
    return f" If more runs gave the same means, {need} would show that it {outcome}."


def _predicate(verdict: str, count: int) -> str:
    """Word a verdict for `count` subjects, as in "holds" or "are inconclusive"."""
    if count == 1:
        return _SINGULARS.get(verdict, f"is {verdict}")
    return _PLURALS.get(verdict, f"are {verdict}")


def _evidence(comparisons: Sequence[Comparison]) -> str:
    """Count a claim's comparisons by verdict, and quote those that speak most against it."""
    if verdict(comparisons) == NOT_RUN:
        return "The runs that it needs are missing."
    worst_first = (FAILS, INCONCLUSIVE, HOLDS, WITHIN, NOT_CONTRADICTED)
    counts = Counter(comparison.verdict for comparison in comparisons)
    tally = listed(
        [
            f"{counts[kind]} {_predicate(kind, counts[kind])}"
            for kind in (*worst_first, NOT_RUN)
            if counts[kind]
        ]
    )
    ranked = [
        comparison
        for kind in worst_first
        for comparison in comparisons
        if comparison.verdict == kind
    ]
    quoted = " ".join(
        f"This {_predicate(comparison.verdict, 1)}: {comparison.what} is {comparison.value}."
        for comparison in ranked[:_QUOTED]
    )
    opening = f"Of {plural(len(comparisons), 'comparison')}, {tally}."
    return f"{opening} {quoted}{what_would_decide(comparisons)}"


def claims_section(
    judged: Iterable[tuple[Claim, str, Any, bool]], notes: Sequence[str], citation: str
) -> Section:
    """Test the claims, and build the report's section of verdicts.

    Each item of `judged` has a claim, the name of its variant or "", the results to test it on, and
    whether those are the paper's whole grid. If not, the claim gets its values but no verdict.
    """
    rows, details = [], []
    rules = {}
    by_verdict = defaultdict(list)
    for claim, variant, results, whole_grid in judged:
        name = f"{claim.id} ({variant})" if variant else claim.id
        comparisons = list(claim.test(results))
        outcome = verdict(comparisons)
        evidence = _evidence(comparisons)
        if not whole_grid and outcome != NOT_RUN:
            outcome = NO_VERDICT
            evidence = f"{_NOT_THE_PAPERS}."
            comparisons = [
                Comparison(comparison.what, NO_VERDICT, comparison.value)
                for comparison in comparisons
                if comparison.value
            ]
        rows.append((name, claim.statement, outcome, evidence))
        details += [
            (
                name,
                comparison.what,
                comparison.value,
                comparison.verdict,
                str(comparison.need or ""),
            )
            for comparison in comparisons
        ]
        rules[claim.id] = claim.rule
        if not variant:
            by_verdict[outcome].append(claim.id)
    shown = pd.DataFrame(rows, columns=["claim", "statement", "verdict", "evidence"])
    compared = pd.DataFrame(details, columns=["claim", "comparison", "value", "verdict", "needs"])
    stated = pd.DataFrame(rules.items(), columns=["claim", "rule"])
    tables = [
        Table("claims", "The verdicts.", shown.drop(columns="statement"), shown, prose=True),
        Table("claim_rules", "The comparisons that each claim is tested by.", stated, prose=True),
        Table("claim_comparisons", "Every comparison.", compared, prose=True),
    ]
    tally = [
        f"{len(ids)} {_predicate(kind, len(ids))} ({listed(ids)})"
        for kind, ids in by_verdict.items()
    ]
    answer = f"Of its {len(rules)} claims, {listed(tally)}."
    if NO_VERDICT in by_verdict:
        answer = f"{_NOT_THE_PAPERS}, so they give no verdict on its claims."
    elif set(by_verdict) == {NOT_RUN}:
        answer = "None of the runs that its claims need has been made on the paper's data."
    short_name = re.sub(r",.*?(\(\d{4}\)).*", r" et al. \1", citation)  # "Amiri et al. (2022)"
    finding = Note("Does the paper hold?", f"This study repeats {short_name}. {answer}", leads=True)
    source = f"The paper is {citation}."
    return Section("Claims", [finding, source, METHOD, _SPECIAL_CASES, *notes, *tables])
