"""Verdicts from comparisons. A comparison is a sample, judged by its 95% interval."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from fl_dp.evaluation.intervals import Uncertainty, estimate
from fl_dp.papers.power import Need, to_decide, to_decide_all
from fl_dp.reporting.parts import Section, Table

HOLDS, FAILS, INCONCLUSIVE, NOT_RUN = "holds", "does not hold", "inconclusive", "not run"
_QUOTED = 6  # comparisons in a claim's evidence; the table of comparisons has them all

METHOD = (
    "Each claim is a set of comparisons, paired by seed and by held-out row. A comparison holds if "
    "its 95% interval lies wholly in the claimed range, and does not hold if it lies wholly "
    "outside. A claim holds if all its comparisons do, and does not hold if any one does not. "
    "Otherwise it is inconclusive, as it is with one seed or part of the grid. The intervals are "
    "not widened for the number of comparisons."
)


@dataclass(frozen=True)
class Finding:
    what: str
    verdict: str
    value: str
    need: Need | None = None  # if more seeds or rows could decide it


@dataclass(frozen=True)
class Claim:
    id: str
    statement: str
    rule: str
    test: Callable[[Any], Iterable[Finding]]


def between(what: str, sample: pd.DataFrame, low: float, high: float) -> Finding:
    """An empty sample was not run; one with fewer than two defined seeds decides nothing."""
    if sample.empty:
        return Finding(what, NOT_RUN, "")
    found = estimate(sample)
    undefined = len(sample) - found.count
    value = found.text(with_ends=True)
    value += f", undefined for {undefined} seed(s)" * bool(found.count and undefined)
    if found.count < 2:
        return Finding(what, INCONCLUSIVE, value)
    if low < found.low and found.high <= high:
        return Finding(what, HOLDS, value)
    if found.high <= low or found.low > high:
        return Finding(what, FAILS, value)
    return Finding(what, INCONCLUSIVE, value, to_decide(Uncertainty.of(sample), low, high))


def positive(what: str, sample: pd.DataFrame) -> Finding:
    return between(what, sample, 0, math.inf)


def not_negative(what: str, sample: pd.DataFrame) -> Finding:
    """Holds unless the interval shows otherwise."""
    found = positive(what, -sample)
    decided = estimate(sample).count > 1
    verdict = (FAILS if found.verdict == HOLDS else HOLDS) if decided else found.verdict
    return Finding(what, verdict, estimate(sample).text(with_ends=True) if found.value else "")


def minus(first: pd.DataFrame, second: pd.DataFrame) -> pd.DataFrame:
    """For the seeds that both have."""
    left, right = first.align(second, join="inner")
    return left - right


def verdict(findings: Sequence[Finding]) -> str:
    found = {finding.verdict for finding in findings} or {NOT_RUN}
    return FAILS if FAILS in found else found.pop() if len(found) == 1 else INCONCLUSIVE


def what_would_decide(findings: Sequence[Finding]) -> str:
    """Nothing for a claim that is decided, or that lacks runs."""
    open_ = [finding for finding in findings if finding.verdict != HOLDS]
    needs = [finding.need for finding in open_ if finding.need]
    if verdict(findings) != INCONCLUSIVE or not needs:
        return ""
    need = to_decide_all(needs)
    if need.would_hold and len(needs) < len(open_):
        return ""
    return f" If the means stayed, {need} would show that it {HOLDS if need.would_hold else FAILS}."


def _evidence(findings: Sequence[Finding]) -> str:
    order = (FAILS, INCONCLUSIVE, HOLDS, NOT_RUN)
    counts = Counter(finding.verdict for finding in findings)
    if verdict(findings) == NOT_RUN:
        return "The runs that it needs are missing."
    run = sorted(
        (f for f in findings if f.verdict != NOT_RUN), key=lambda f: order.index(f.verdict)
    )
    quoted = "; ".join(f"{f.what} = {f.value} ({f.verdict})" for f in run[:_QUOTED])
    tally = ", ".join(f"{name}: {counts[name]}" for name in order if counts[name])
    end = "; ..." if run[_QUOTED:] else "."
    return f"Of {len(findings)} comparisons, {tally}. {quoted}{end}{what_would_decide(findings)}"


def claims_section(judged: Iterable[tuple[Claim, str, Any]], notes: Sequence[str]) -> Section:
    """`judged` has each claim, its variant if any, and the argument of its test."""
    rows, details, rules = [], [], {}
    for claim, variant, results in judged:
        name, findings = (
            f"{claim.id} ({variant})" if variant else claim.id,
            list(claim.test(results)),
        )
        rows.append((name, claim.statement, verdict(findings), _evidence(findings)))
        details += [(name, f.what, f.value, f.verdict, str(f.need or "")) for f in findings]
        rules[claim.id] = claim.rule
    shown = pd.DataFrame(rows, columns=["claim", "statement", "verdict", "evidence"])
    compared = pd.DataFrame(details, columns=["claim", "comparison", "value", "verdict", "needs"])
    stated = pd.DataFrame(rules.items(), columns=["claim", "rule"])
    tables = [
        Table("claims", "The verdicts.", shown.drop(columns="statement"), shown),
        Table("claim_rules", "The comparisons that each claim is tested by.", stated),
        Table("claim_comparisons", "Every comparison.", compared),
    ]
    return Section("Claims", [METHOD, *notes, *tables])
