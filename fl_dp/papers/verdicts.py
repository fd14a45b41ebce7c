"""Verdicts from comparisons. A comparison is a sample, judged by its 95% interval."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from fl_dp.evaluation.intervals import Uncertainty, estimate
from fl_dp.papers.power import Need, to_decide, to_decide_all
from fl_dp.reporting.content import Section, Table

HOLDS, FAILS, INCONCLUSIVE, NOT_RUN = "holds", "does not hold", "inconclusive", "not run"
# Two kinds of interval span zero. One lies within a claimed margin around zero, which supports the
# claim. The other is of a change that must only not go the wrong way, and counts for nothing.
WITHIN, NOT_CONTRADICTED = "within the margin", "not contradicted"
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
        return Finding(what, WITHIN if found.low <= 0 <= found.high else HOLDS, value)
    if found.high <= low or found.low > high:
        return Finding(what, FAILS, value)
    return Finding(what, INCONCLUSIVE, value, to_decide(Uncertainty.of(sample), low, high))


def positive(what: str, sample: pd.DataFrame) -> Finding:
    return between(what, sample, 0, math.inf)


def not_negative(what: str, sample: pd.DataFrame) -> Finding:
    found, interval = positive(what, sample), estimate(sample)
    spans_zero = interval.count > 1 and interval.low <= 0 <= interval.high
    return Finding(what, NOT_CONTRADICTED, found.value) if spans_zero else found


def minus(first: pd.DataFrame, second: pd.DataFrame) -> pd.DataFrame:
    """For the seeds that both have."""
    left, right = first.align(second, join="inner")
    return left - right


def verdict(findings: Sequence[Finding]) -> str:
    found = {HOLDS if each.verdict == WITHIN else each.verdict for each in findings} or {NOT_RUN}
    found -= {NOT_CONTRADICTED} if len(found) > 1 else set()
    if found == {NOT_RUN} and any(each.verdict != NOT_RUN for each in findings):
        return INCONCLUSIVE
    return FAILS if FAILS in found else found.pop() if len(found) == 1 else INCONCLUSIVE


def what_would_decide(findings: Sequence[Finding]) -> str:
    """Nothing for a claim that is decided, or that lacks runs."""
    open_ = [
        finding for finding in findings if finding.verdict not in (HOLDS, WITHIN, NOT_CONTRADICTED)
    ]
    needs = [finding.need for finding in open_ if finding.need]
    if verdict(findings) != INCONCLUSIVE or not needs:
        return ""
    need = to_decide_all(needs)
    if need.would_hold and len(needs) < len(open_):
        return ""
    return f" If the means stayed, {need} would show that it {HOLDS if need.would_hold else FAILS}."


def _evidence(findings: Sequence[Finding]) -> str:
    order = (FAILS, INCONCLUSIVE, HOLDS, WITHIN, NOT_RUN, NOT_CONTRADICTED)
    counts = Counter(finding.verdict for finding in findings)
    if verdict(findings) == NOT_RUN:
        return "The runs that it needs are missing."
    run = sorted(
        (f for f in findings if f.verdict != NOT_RUN), key=lambda f: order.index(f.verdict)
    )
    quoted = "; ".join(f"{f.what} = {f.value} ({f.verdict})" for f in run[:_QUOTED])
    tally = ", ".join(f"{name}: {counts[name]}" for name in order[:-1] if counts[name])
    end = "; ..." if run[_QUOTED:] else "."
    apart = counts[NOT_CONTRADICTED]
    opening = f"Of {len(findings) - apart} comparisons, {tally}. " * bool(tally)
    opening += f"Outside the tally, not contradicted: {apart}. " * bool(apart)
    return f"{opening}{quoted}{end}{what_would_decide(findings)}"


def _tally(verdicts: dict[str, str]) -> str:
    by_verdict = {
        each: [id_ for id_ in verdicts if verdicts[id_] == each] for each in verdicts.values()
    }
    told = (f"{each}: {len(ids)} ({', '.join(ids)})" for each, ids in by_verdict.items())
    return f"The verdicts on its {len(verdicts)} claims are {'; '.join(told)}."


def claims_section(
    judged: Iterable[tuple[Claim, str, Any]], notes: Sequence[str], citation: str
) -> Section:
    """`judged` has each claim, its variant if any, and the argument of its test."""
    rows, details, rules, main = [], [], {}, dict[str, str]()
    for claim, variant, results in judged:
        name, findings = (
            f"{claim.id} ({variant})" if variant else claim.id,
            list(claim.test(results)),
        )
        rows.append((name, claim.statement, verdict(findings), _evidence(findings)))
        details += [(name, f.what, f.value, f.verdict, str(f.need or "")) for f in findings]
        rules[claim.id] = claim.rule
        main |= {} if variant else {claim.id: verdict(findings)}
    shown = pd.DataFrame(rows, columns=["claim", "statement", "verdict", "evidence"])
    compared = pd.DataFrame(details, columns=["claim", "comparison", "value", "verdict", "needs"])
    stated = pd.DataFrame(rules.items(), columns=["claim", "rule"])
    tables = [
        Table("claims", "The verdicts.", shown.drop(columns="statement"), shown, prose=True),
        Table("claim_rules", "The comparisons that each claim is tested by.", stated, prose=True),
        Table("claim_comparisons", "Every comparison.", compared, prose=True),
    ]
    return Section(
        "Claims", [METHOD, *notes, *tables], [f"This study repeats {citation}. {_tally(main)}"]
    )
