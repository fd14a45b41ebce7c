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
    distinct,
    select,
)
from fl_dp.reporting.runs.grouping import without_baselines
from fl_dp.reporting.runs.study import Study
from fl_dp.reporting.text import joined, listed, plural, where
from fl_dp.reporting.words import name_of

_FAR_FROM_ONE = 0.1  # A calibration slope that is clearly further off than this is called wrong.
_BY_GRAVITY = WORSE, BETTER, UNCLEAR, CLOSE, NOT_JUDGED
_PREDICATES = {WORSE: "is worse", BETTER: "is better", NOT_JUDGED: "cannot be judged"}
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
    """Say what privacy does to a topic, and quote its largest change."""
    if not topic.metrics:
        return Note(f"{topic.name}: not measured.", topic.if_absent)
    cells = without_baselines(study.cells)
    rows = (row for metric in topic.metrics for row in study.results_in(cells, metric))
    results = [row for row in rows if row.verdict]
    faults = _miscalibration(study) if topic.name == "Calibration" else ""
    if not results:
        text = joined(_level(topic.metrics[0], study), faults, separator=" ")
        return Note(f"{topic.name}.", text)
    verdicts = distinct(results, "verdict")
    gravest = min(verdicts, key=_BY_GRAVITY.index)
    # The first metric with the gravest verdict is told, and the first that goes the other way.
    told = select(results, metric=select(results, verdict=gravest)[0].metric)
    better = select(told, verdict=BETTER) or select(results, verdict=BETTER)
    better = [row for row in better if gravest == WORSE and row.metric == better[0].metric]
    overall = f"{gravest} with privacy" if gravest in (WORSE, BETTER) else gravest
    text = joined(*_in_words(told, better, study), faults, separator=" ")
    return Note(f"{topic.name}: {'mixed' if better else overall}.", text)


def _where(cells: Sequence[Cell], among: Sequence[Cell], study: Study) -> str:
    """Say which of some cells are meant."""
    return where([study.full_name(cell) for cell in cells], len(among))


def _claim(alike: list[Result], study: Study) -> str:
    """Say where a metric has the verdict that these results share, as in "is worse with ε = 1"."""
    rows = study.results_in(without_baselines(study.cells), alike[0].metric)
    judged = [row.cell for row in rows if row.verdict]
    return f"{_PREDICATES[alike[0].verdict]} {_where(distinct(alike, 'cell'), judged, study)}"


def _in_words(results: list[Result], better: list[Result], study: Study) -> Iterator[str]:
    """Write the sentences on one metric's results. `better` has any that go the other way."""
    name = name_of(results[0].metric)
    subject = f"The {name}"
    clear = select(results, verdict=WORSE) or select(results, verdict=BETTER)
    if alike := clear or [row for row in results if row.verdict != NOT_JUDGED]:
        largest = max(alike, key=lambda row: abs(row.harm))
        assert largest.base and largest.change
        value = f"{largest.estimate.mean:z.3f}"
        against = f"against {largest.reference:z.3f} {where([largest.base.budget], 1)}"
        setting = study.full_name(largest.cell)
        if len(clear) > 1 or better:
            extreme = "worst" if largest.verdict == WORSE else "best"
            text = f"{_claim(clear, study)} (at {extreme} {value}, {against})"
        elif len(alike) > 1:
            text = f"changes most with {setting} ({value}, {against})"
        else:
            text = f"is {value} with {setting}, {against}"
        if better:
            other = name_of(better[0].metric)
            text += f", but {'it' if other == name else f'the {other}'} {_claim(better, study)}"
        elif len(alike) == 1:
            text += f", a change of {largest.change.in_words()}"
        yield f"{subject} {text}."
        if if_fair := largest.cell.gaps_if_fair.get(largest.metric):
            yield f"A perfectly fair model would show about {if_fair:.2f} by chance."
        subject = "It"
    if unjudged := select(results, verdict=NOT_JUDGED):
        yield f"{subject} {_claim(unjudged, study)}, {_WHY_NOT_JUDGED}."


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
    for cell in cells:
        slope = cell.estimate(SLOPE.name)
        for fault in ("too low", "too high"):
            if f"risks {fault}" in cell.faults:
                by_fault[fault].append(cell)
        if slope.high < 1 and slope.mean < 1 - _FAR_FROM_ONE:
            by_fault["too extreme"].append(cell)
        if slope.low > 1 and slope.mean > 1 + _FAR_FROM_ONE:
            by_fault["too alike"].append(cell)
    if not by_fault:
        return ""
    faulty = [cell for cell in cells if any(cell in alike for alike in by_fault.values())]
    has_all = all(len(alike) == len(faulty) for alike in by_fault.values())
    commonest_first = sorted(by_fault, key=lambda fault: -len(by_fault[fault]))
    subject = "Risks" if all(cell.task.predicts_risks for cell in cells) else "Predictions"
    faults = listed(commonest_first, "and" if has_all else "or")
    return f"{subject} are {faults} {_where(faulty, cells, study)}."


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
