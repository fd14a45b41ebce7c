"""Plain answers to what privacy does to a model's accuracy, its calibration and its fairness.

Every answer is read from the study's table of results, and is worded by one rule.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fl_dp.evaluation.errors import MAE_DIFFERENCE
from fl_dp.evaluation.metrics import ODDS
from fl_dp.evaluation.risks import SLOPE
from fl_dp.reporting.content import Note
from fl_dp.reporting.options import Options
from fl_dp.reporting.runs.cell import Cell
from fl_dp.reporting.runs.estimates import (
    BETTER,
    CLOSE,
    NOT_JUDGED,
    RATIOS,
    UNCLEAR,
    WORSE,
    Result,
)
from fl_dp.reporting.runs.grouping import without_baselines
from fl_dp.reporting.runs.study import Study
from fl_dp.reporting.text import joined, listed, plural, where
from fl_dp.reporting.words import name_of

_FAR_FROM_ONE = 0.1  # A calibration slope that is clearly further off than this is called wrong.
_BY_GRAVITY = WORSE, BETTER, UNCLEAR, CLOSE, NOT_JUDGED
_PREDICATES = {WORSE: "is worse", BETTER: "is better", NOT_JUDGED: "cannot be judged"}
_REMARKS = {UNCLEAR: "a difference that chance could explain", CLOSE: "and both are close to 1"}
_WHY_NOT_JUDGED = "where a model puts nearly all rows in one class"
_ONE_SEED = "With one seed, these intervals leave out the chance in training. Add 'seed=range(5)'."


class Topic(NamedTuple):
    """One of the things that privacy may cost, with the study's metrics of it."""

    name: str
    metrics: list[str]
    if_absent: str  # why a study may have none


def topics(study: Study, options: Options) -> list[Topic]:
    """Choose the metrics of accuracy, calibration and fairness.

    Accuracy always goes by each task's own metric, which needs no threshold if the task has one
    that does not. The user's `best` is judged beside it.
    """
    accuracy = [cell.headline for cell in study.cells]
    gaps = [ODDS, MAE_DIFFERENCE.name]
    if options.best.startswith("fairness/"):
        gaps.append(options.best)
    elif not options.best.startswith(("privacy/", "audit/")):
        accuracy.append(options.best)

    def measured(metrics: Sequence[str]) -> list[str]:
        defined = {metric for (_, metric), row in study.results.items() if row.estimate.count}
        return [metric for metric in dict.fromkeys(metrics) if metric in defined]

    has_groups = any(cell["dataset.protected"] is not None for cell in study.cells)
    return [
        Topic("Accuracy", measured(accuracy), "The runs have no scores."),
        Topic("Calibration", measured(RATIOS), "It needs predicted risks or quantities."),
        Topic(
            "Fairness",
            measured(gaps),
            "These runs have no measure of the gap between groups."
            if has_groups
            else "Name the groups to compare in dataset.protected.",
        ),
    ]


def verdict_on(topic: Topic, study: Study) -> Note:
    """Say what privacy does to a topic, and quote the setting in which it does the most."""
    if not topic.metrics:
        return Note(f"{topic.name}: not measured.", topic.if_absent)
    cells = without_baselines(study.cells)
    faults = _miscalibration(study) if topic.name == "Calibration" else ""
    by_metric = [
        judged
        for metric in topic.metrics
        if (judged := [result for result in study.results_in(cells, metric) if result.verdict])
    ]
    if not by_metric:
        return Note(
            f"{topic.name}.", joined(_level(topic.metrics[0], study), faults, separator=" ")
        )
    verdicts = {result.verdict for results in by_metric for result in results}
    # The first metric with the gravest verdict is told in full, and any that goes the other way.
    gravest = next(verdict for verdict in _BY_GRAVITY if verdict in verdicts)
    first = next(results for results in by_metric if _having(gravest, results))
    sentences = [_in_words(first, study)]
    if BETTER in verdicts and not _having(BETTER, first):
        better = _having(BETTER, next(results for results in by_metric if _having(BETTER, results)))
        sentences.append(f"The {name_of(better[0].metric)} {_claim(better, cells, study)}.")
    overall = f"{gravest} with privacy" if gravest in (WORSE, BETTER) else gravest
    if {WORSE, BETTER} <= verdicts:
        overall = "mixed"
    return Note(f"{topic.name}: {overall}.", joined(*sentences, faults, separator=" "))


def _having(verdict: str, results: list[Result]) -> list[Result]:
    """Keep the results that have this verdict."""
    return [result for result in results if result.verdict == verdict]


def _where(cells: Sequence[Cell], among: Sequence[Cell], study: Study) -> str:
    """Say which of some cells are meant."""
    return where([study.full_name(cell) for cell in cells], len(among))


def _claim(alike: list[Result], among: Sequence[Cell], study: Study) -> str:
    """Say where results have the verdict that they share, as in "is worse with ε = 1"."""
    return f"{_PREDICATES[alike[0].verdict]} {_where([row.cell for row in alike], among, study)}"


def _in_words(results: list[Result], study: Study) -> str:
    """Say where one metric changes, and quote the setting in which it does so most gravely."""
    cells = [result.cell for result in results]
    subject = f"The {name_of(results[0].metric)}"
    worse, better, unjudged = (_having(verdict, results) for verdict in _PREDICATES)
    sentences = []
    if len(worse + better) > 1:  # otherwise the quoted setting says it all
        claims = [_claim(alike, cells, study) for alike in (worse, better) if alike]
        sentences.append(f"{subject} {listed(claims)}.")
        subject = f"In the {'worst' if worse else 'best'} of these it"
    if quotable := worse or better or [row for row in results if row.verdict != NOT_JUDGED]:
        gravest = max(quotable, key=lambda result: abs(result.harm))
        if len(quotable) > 1 and not (worse or better):
            subject = f"Where it differs most, the {name_of(gravest.metric)}"
        sentences.append(f"{subject} {_numbers(gravest, study)}")
        subject = "It"
    if unjudged:
        sentences.append(f"{subject} {_claim(unjudged, cells, study)}, {_WHY_NOT_JUDGED}.")
    return " ".join(sentences)


def _numbers(result: Result, study: Study) -> str:
    """Give a result beside its counterpart's, as the rest of a sentence about its metric."""
    cell, metric, estimate, base, change = result
    assert base and change
    remark = _REMARKS.get(result.verdict, f"a change of {change.in_words()}")
    text = (
        f"is {estimate.mean:z.3f} with {study.full_name(cell)}, against "
        f"{base.mean(metric):z.3f} {where([base.budget], 1)}, {remark}."
    )
    if if_fair := cell.gaps_if_fair.get(metric):
        text += f" A perfectly fair model would show about {if_fair:.2f} by chance."
    return text


def _level(metric: str, study: Study) -> str:
    """State a metric where there is nothing to compare: its value, or the range of its values."""
    results = study.results_in(without_baselines(study.cells), metric)
    defined = [result for result in results if result.estimate.count]
    if not defined:
        return ""
    ends = sorted(defined, key=lambda result: result.estimate.mean)
    if len(defined) == 1:
        return f"The {name_of(metric)} is {ends[0].estimate.in_words()}."
    low, high = (
        f"{result.estimate.mean:z.3f} {where([study.full_name(result.cell)], 1)}"
        for result in (ends[0], ends[-1])
    )
    return f"The {name_of(metric)} runs from {low} to {high}."


def _miscalibration(study: Study) -> str:
    """Say where the predictions themselves are off, with privacy or without, if anywhere."""
    cells = study.with_counterparts(without_baselines(study.cells))
    by_fault = defaultdict(list)
    for cell, _, slope, _, _ in study.results_in(cells, SLOPE.name):
        for fault in ("too low", "too high"):
            if f"risks {fault}" in cell.faults:
                by_fault[fault].append(cell)
        if slope.high < 1 and slope.mean < 1 - _FAR_FROM_ONE:
            by_fault["too extreme"].append(cell)
        if slope.low > 1 and slope.mean > 1 + _FAR_FROM_ONE:
            by_fault["too alike"].append(cell)
    clauses = [f"{fault} {_where(faulty, cells, study)}" for fault, faulty in by_fault.items()]
    subject = "Risks" if all(cell.task.predicts_risks for cell in cells) else "Predictions"
    return f"{subject} are {'; '.join(clauses)}." if clauses else ""


def advice(study: Study) -> Iterator[str]:
    """Say what the study lacks for a full answer, and how to add it."""
    # Real sites train nothing without DP, so there is no remedy to offer for them.
    private = [cell for cell in study.cells if cell.private and not cell.on_real_sites]
    bases = [study.counterparts.get(cell) for cell in private]
    if unmatched := sum(base is None or base.private for base in bases):
        who = f"{plural(unmatched, 'setting')} with DP {'have' if unmatched > 1 else 'has'}"
        if all(cell.private for cell in study.cells):
            who = "This study has"
        remedy = "add inf to epsilon" if "method" in study.axes else "add baselines=true"
        yield (
            f"{who} no run without DP to compare with. To see the whole cost, {remedy} and run it "
            "again. Finished runs are kept."
        )
    counts = {result.change.count for result in study.results.values() if result.change}
    if study.counterparts and not counts:
        yield "The cost cannot be told, since the runs to be compared have no seed in common."
    if counts == {1}:
        yield _ONE_SEED
