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
from fl_dp.reporting.text import listed, plural

HOLDS, FAILS, INCONCLUSIVE, NOT_RUN = "holds", "does not hold", "inconclusive", "not run"
# Two kinds of interval span zero. One lies within a claimed margin around zero, which supports the
# claim. The other is of a change that must only not go the wrong way, and counts for nothing.
WITHIN, NOT_CONTRADICTED = "within the margin", "not contradicted"
_SETTLED = {HOLDS, WITHIN, NOT_CONTRADICTED}  # a claim holds if it has only these
_QUOTED = 2  # comparisons in a claim's evidence; the table of comparisons has them all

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
    """Judge the claim that `low` < mean <= `high`. It takes two defined seeds, and some spread."""
    if sample.empty:
        return Comparison(what, NOT_RUN, "")
    found = estimate(sample)
    undefined = len(sample) - found.count
    value = found.text(with_ends=True)
    if found.count and undefined:
        value += f", undefined for {plural(undefined, 'seed')}"
    if found.count < 2 or found.low == found.high:  # a model that predicts one class never varies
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
    outcome = HOLDS if need.would_hold else FAILS
    return f" If more runs gave the same means, {need} would show that it {outcome}."


def _predicate(verdict: str, count: int) -> str:
    """Such as "holds", or "are inconclusive"."""
    if count == 1:
        return _SINGULARS.get(verdict, f"is {verdict}")
    return _PLURALS.get(verdict, f"are {verdict}")


def _evidence(comparisons: Sequence[Comparison]) -> str:
    if verdict(comparisons) == NOT_RUN:
        return "The runs that it needs are missing."
    order = (FAILS, INCONCLUSIVE, HOLDS, WITHIN, NOT_CONTRADICTED, NOT_RUN)
    counts = Counter(each.verdict for each in comparisons)
    tally = listed([f"{counts[v]} {_predicate(v, counts[v])}" for v in order if counts[v]])
    run = [each for kind in order[:-1] for each in comparisons if each.verdict == kind]
    quoted = " ".join(
        f"This {_predicate(c.verdict, 1)}: {c.what} is {c.value}." for c in run[:_QUOTED]
    )
    opening = f"Of {plural(len(comparisons), 'comparison')}, {tally}."
    return f"{opening} {quoted}{what_would_decide(comparisons)}"


def claims_section(
    judged: Iterable[tuple[Claim, str, Any, bool]], notes: Sequence[str], citation: str
) -> Section:
    """The verdicts. `judged` has each claim, its variant if any, the argument of its test, and
    whether that has the paper's whole grid. If not, a claim gets its figures and no verdict."""
    rows, details, rules, by_verdict = [], [], {}, defaultdict(list)
    for claim, variant, results, whole in judged:
        name = f"{claim.id} ({variant})" if variant else claim.id
        comparisons = list(claim.test(results))
        found, evidence = verdict(comparisons), _evidence(comparisons)
        if not whole and found != NOT_RUN:
            found, evidence = NO_VERDICT, f"{_NOT_THE_PAPERS}."
            comparisons = [Comparison(c.what, NO_VERDICT, c.value) for c in comparisons if c.value]
        rows.append((name, claim.statement, found, evidence))
        details += [(name, f.what, f.value, f.verdict, str(f.need or "")) for f in comparisons]
        rules[claim.id] = claim.rule
        if not variant:
            by_verdict[found].append(claim.id)
    shown = pd.DataFrame(rows, columns=["claim", "statement", "verdict", "evidence"])
    compared = pd.DataFrame(details, columns=["claim", "comparison", "value", "verdict", "needs"])
    stated = pd.DataFrame(rules.items(), columns=["claim", "rule"])
    tables = [
        Table("claims", "The verdicts.", shown.drop(columns="statement"), shown, prose=True),
        Table("claim_rules", "The comparisons that each claim is tested by.", stated, prose=True),
        Table("claim_comparisons", "Every comparison.", compared, prose=True),
    ]
    tally = [
        f"{len(ids)} {_predicate(v, len(ids))} ({listed(ids)})" for v, ids in by_verdict.items()
    ]
    answer = f"Of its {len(rules)} claims, {listed(tally)}."
    if NO_VERDICT in by_verdict:
        answer = f"{_NOT_THE_PAPERS}, so they give no verdict on its claims."
    finding = f"This study repeats {citation}. {answer}"
    return Section("Claims", [METHOD, _SPECIAL_CASES, *notes, *tables], [finding])
