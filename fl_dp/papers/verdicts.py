"""Verdicts from comparisons. A comparison is a sample, judged by its 95% interval."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from fl_dp.evaluation.intervals import Uncertainty, estimate
from fl_dp.papers.power import SampleSize, to_decide, to_decide_all
from fl_dp.reporting.content import Section, Table

HOLDS, FAILS, INCONCLUSIVE, NOT_RUN = "holds", "does not hold", "inconclusive", "not run"
# Two kinds of interval span zero. One lies within a claimed margin around zero, which supports the
# claim. The other is of a change that must only not go the wrong way, and counts for nothing.
WITHIN, NOT_CONTRADICTED = "within the margin", "not contradicted"
_SETTLED = {HOLDS, WITHIN, NOT_CONTRADICTED}  # a claim holds if it has only these
_QUOTED = 6  # comparisons in a claim's evidence; the table of comparisons has them all

METHOD = (
    "Each claim is a set of comparisons, paired by seed and by held-out row. A comparison holds if "
    "its 95% interval lies wholly in the claimed range, and does not hold if it lies wholly "
    "outside. Where the claim is that nothing changes, an interval around zero can be within the "
    "margin, which supports it. Where a change must only not go the wrong way, an interval that "
    "spans zero is not contradicted, and is left out of the tally. A claim holds if all its other "
    "comparisons support it, and does not hold if any one does not. Otherwise it is inconclusive, "
    "as it is with one seed or part of the grid. The intervals are not widened for the number of "
    "comparisons."
)


@dataclass(frozen=True)
class Comparison:
    what: str
    verdict: str
    value: str
    need: SampleSize | None = None  # if more seeds or rows could decide it


@dataclass(frozen=True)
class Claim:
    id: str
    statement: str
    rule: str
    test: Callable[..., Iterable[Comparison]]


def claim(statement: str, rule: str) -> Callable[[Callable], Claim]:
    """Make a claim of the function that tests it. The claim of `a1` has the id "A1"."""
    return lambda test: Claim(test.__name__.upper(), statement, rule, test)


def between(what: str, sample: pd.DataFrame, low: float, high: float) -> Comparison:
    """Judge the claim that `low` < mean <= `high`. Fewer than two defined seeds decide nothing."""
    if sample.empty:
        return Comparison(what, NOT_RUN, "")
    found = estimate(sample)
    undefined = len(sample) - found.count
    value = found.text(with_ends=True)
    if found.count and undefined:
        value += f", undefined for {undefined} seed(s)"
    if found.count < 2:
        return Comparison(what, INCONCLUSIVE, value)
    if low < found.low and found.high <= high:
        return Comparison(what, WITHIN if found.low <= 0 <= found.high else HOLDS, value)
    if found.high <= low or found.low > high:
        return Comparison(what, FAILS, value)
    return Comparison(what, INCONCLUSIVE, value, to_decide(Uncertainty.of(sample), low, high))


def positive(what: str, sample: pd.DataFrame) -> Comparison:
    return between(what, sample, 0, math.inf)


def not_negative(what: str, sample: pd.DataFrame) -> Comparison:
    found, interval = positive(what, sample), estimate(sample)
    spans_zero = interval.count > 1 and interval.low <= 0 <= interval.high
    return Comparison(what, NOT_CONTRADICTED, found.value) if spans_zero else found


def minus(first: pd.DataFrame, second: pd.DataFrame) -> pd.DataFrame:
    """The paired difference, over the seeds that both samples have."""
    left, right = first.align(second, join="inner")
    return left - right


def verdict(comparisons: Sequence[Comparison]) -> str:
    found = {each.verdict for each in comparisons}
    if FAILS in found:
        return FAILS
    if found <= {NOT_RUN}:
        return NOT_RUN
    if found == {NOT_CONTRADICTED}:
        return NOT_CONTRADICTED
    return HOLDS if found <= _SETTLED else INCONCLUSIVE


def what_would_decide(comparisons: Sequence[Comparison]) -> str:
    """A sentence on the seeds and rows that would decide a claim, if more of them could."""
    open_ = [each for each in comparisons if each.verdict not in _SETTLED]
    needs = [each.need for each in open_ if each.need]
    if verdict(comparisons) != INCONCLUSIVE or not needs:
        return ""
    need = to_decide_all(needs)
    if need.would_hold and len(needs) < len(open_):
        return ""
    return f" If the means stayed, {need} would show that it {HOLDS if need.would_hold else FAILS}."


def _evidence(comparisons: Sequence[Comparison]) -> str:
    order = (FAILS, INCONCLUSIVE, HOLDS, WITHIN, NOT_RUN, NOT_CONTRADICTED)
    counts = Counter(each.verdict for each in comparisons)
    if verdict(comparisons) == NOT_RUN:
        return "The runs that it needs are missing."
    run = [
        each for kind in order if kind != NOT_RUN for each in comparisons if each.verdict == kind
    ]
    quoted = "; ".join(f"{f.what} = {f.value} ({f.verdict})" for f in run[:_QUOTED])
    tally = ", ".join(f"{name}: {counts[name]}" for name in order[:-1] if counts[name])
    end = "; ..." if run[_QUOTED:] else "."
    apart = counts[NOT_CONTRADICTED]
    opening = f"Of {len(comparisons) - apart} comparisons, {tally}. " if tally else ""
    if apart:
        opening += f"Outside the tally, not contradicted: {apart}. "
    return f"{opening}{quoted}{end}{what_would_decide(comparisons)}"


def claims_section(
    judged: Iterable[tuple[Claim, str, Any]], notes: Sequence[str], citation: str
) -> Section:
    """The verdicts. `judged` has each claim, its variant if any, and the argument of its test."""
    rows, details, rules, by_verdict = [], [], {}, defaultdict(list)
    for claim, variant, results in judged:
        name = f"{claim.id} ({variant})" if variant else claim.id
        comparisons = list(claim.test(results))
        rows.append((name, claim.statement, verdict(comparisons), _evidence(comparisons)))
        details += [(name, f.what, f.value, f.verdict, str(f.need or "")) for f in comparisons]
        rules[claim.id] = claim.rule
        if not variant:
            by_verdict[verdict(comparisons)].append(claim.id)
    shown = pd.DataFrame(rows, columns=["claim", "statement", "verdict", "evidence"])
    compared = pd.DataFrame(details, columns=["claim", "comparison", "value", "verdict", "needs"])
    stated = pd.DataFrame(rules.items(), columns=["claim", "rule"])
    tables = [
        Table("claims", "The verdicts.", shown.drop(columns="statement"), shown, prose=True),
        Table("claim_rules", "The comparisons that each claim is tested by.", stated, prose=True),
        Table("claim_comparisons", "Every comparison.", compared, prose=True),
    ]
    tally = "; ".join(f"{each}: {len(ids)} ({', '.join(ids)})" for each, ids in by_verdict.items())
    finding = f"This study repeats {citation}. The verdicts on its {len(rules)} claims are {tally}."
    return Section("Claims", [METHOD, *notes, *tables], [finding])
