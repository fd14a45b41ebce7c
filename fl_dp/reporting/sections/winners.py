"""Which method wins under each condition of a study."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from fl_dp.evaluation.intervals import Estimate
from fl_dp.evaluation.metrics import EPSILON
from fl_dp.reporting.content import Note, Section
from fl_dp.reporting.options import Options
from fl_dp.reporting.runs.cell import Cell
from fl_dp.reporting.runs.grouping import (
    TRUST,
    comparable,
    dataset_title,
    is_condition,
    split,
    titles,
    varying,
    without_baselines,
)
from fl_dp.reporting.runs.ranking import best_within, selection_metric
from fl_dp.reporting.runs.study import Study
from fl_dp.reporting.tables.by_epsilon import by_epsilon
from fl_dp.reporting.tables.metrics import TableBuilder
from fl_dp.reporting.text import capitalised, numbered, where
from fl_dp.reporting.words import about, name_of

CLEAR = "clear"
UNCLEAR = "not clear"
ALONE = "no rival"
_MOST_NAMED = 3


class Contest(NamedTuple):
    """The outcome among the methods under one condition."""

    condition: Cell  # any of its cells, for the settings that they share
    winner: Cell | None
    second: Cell | None
    lead: Estimate | None  # the winner's metric less the second's, on held-out rows
    verdict: str


def condition_keys(study: Study, cells: Sequence[Cell], options: Options) -> list[str]:
    """Name the settings within which methods are compared: `by`, or else data, clients and ε.

    The trust is always one of them.
    """
    rivals = without_baselines(cells)
    keys = [key for key in varying(rivals, study.axes) if key not in TRUST]
    trust_kind, *trust_details = TRUST
    trust = varying(rivals, [trust_kind])
    trust += [key for key in trust_details if len({cell[key] for cell in rivals} - {None}) > 1]
    if options.by:
        return [*trust, *(key for key in keys if key in options.by)]
    return trust if all(map(is_condition, keys)) else [*trust, *filter(is_condition, keys)]


def chosen_on(cells: Sequence[Cell], best: str) -> str:
    """Say on which rows the best setting was chosen."""
    if selection_metric(without_baselines(cells), best).startswith("validation/"):
        return "The best is chosen on validation rows, and its scores are from held-out rows."
    return (
        "The best was chosen on the same held-out rows that score it, so it may look better than "
        "it is. To choose on separate rows, run all jobs with dataset.validation_fraction=0.1."
    )


def why_none(options: Options) -> str:
    """Say why no setting could be chosen."""
    if options.limits:
        return "none is within the limits"
    return "every model gives nearly all rows one class"


def contest(cells: Sequence[Cell], options: Options) -> Contest:
    """Find the winner. Its lead is clear if, over two seeds or more, it is ahead of every other."""
    ranked = best_within(cells, options.limits, options.best)
    if not ranked:
        return Contest(cells[0], None, None, None, why_none(options))
    winner, *others = ranked
    if not others:
        return Contest(cells[0], winner, None, None, ALONE)
    leads = [winner.change_from(other, options.best) for other in others]
    badness = about(options.best).badness
    clear = all(lead.count > 1 and max(badness(lead.low), badness(lead.high)) < 0 for lead in leads)
    return Contest(cells[0], winner, others[0], leads[0], CLEAR if clear else UNCLEAR)


def which_wins(study: Study, asked: Options) -> Section:
    """Make the section that names the winner under each condition, and tabulates results by ε."""
    section = Section("Which method wins")
    for number, cells in enumerate(comparable(study.cells), 1):
        options = asked.suiting(cells)
        rivals = without_baselines(cells)
        by = condition_keys(study, cells, options)
        winners = set()
        method_keys = [key for key in varying(rivals, study.axes) if key not in (*by, *TRUST)]
        # Cells that differ only in conditions, such as ε, compete only if the user asks for it.
        if method_keys and (options.by or not all(map(is_condition, method_keys))):
            contests = [contest(alike, options) for alike in split(rivals, by)]
            winners = {outcome.winner for outcome in contests if outcome.winner}
            names = titles(rivals, method_keys)
            rows_used = chosen_on(cells, options.best)
            rule = f"{_rule(options)} ({dataset_title(cells)})"
            text = _in_words(contests, by, names)
            section.parts.append(Note(f"Which method has {rule}?", text, leads=True))
            caption = (
                f"The method with {rule}, under each condition. The difference is from the second "
                "best, on the same seeds and held-out rows. A lead is clear if the 95% interval of "
                f"the difference from every other method excludes zero. {rows_used}"
            )
            table = _table(contests, by, names, options)
            section.parts.append(table.build(numbered("winners", number), caption, prose=True))
        if len(cells) > 1:
            name = numbered("by_epsilon", number)
            section.parts.append(by_epsilon(name, study, cells, options, winners))
    has_winners = any(isinstance(part, Note) for part in section.parts)
    return section if has_winners else replace(section, title="Results by ε")


def _rule(options: Options) -> str:
    """Say what a winner must have, as in "the highest AUC, with ε ≤ 3"."""
    within = f", with {' and '.join(map(str, options.limits))}" if options.limits else ""
    lower = about(options.best).better == "lower"
    return f"the {'lowest' if lower else 'highest'} {name_of(options.best)}{within}"


def _in_words(contests: list[Contest], by: list[str], names: dict[Cell, str]) -> str:
    """Say where the methods that win most often do so, and where a lead is clear."""

    def places(outcomes: list[Contest]) -> str:
        return where([outcome.condition.title(by) for outcome in outcomes], len(contests))

    wins = defaultdict(list)
    for outcome in contests:
        if outcome.winner:
            wins[names[outcome.winner]].append(outcome)
    most_wins = sorted(wins, key=lambda name: -len(wins[name]))[:_MOST_NAMED]
    sentences = [f"{name} is best {places(wins[name])}." for name in most_wins]
    if clear := [outcome for outcome in contests if outcome.verdict == CLEAR]:
        sentences.append(f"The lead is clear {places(clear)}.")
    elif any(outcome.verdict == UNCLEAR for outcome in contests):
        sentences.append("The lead could be due to chance.")
    elif wins:
        sentences.append("No other can be chosen.")
    if unwon := [outcome for outcome in contests if not outcome.winner]:
        sentences.append(f"{capitalised(places(unwon))}, {unwon[0].verdict}.")
    return " ".join(sentences)


def _table(
    contests: list[Contest], by: list[str], names: dict[Cell, str], options: Options
) -> TableBuilder:
    """Tabulate each contest's winner, with its metrics and its lead over the second."""

    def titled(cell: Cell | None) -> str:
        return names[cell] + "".join(f" ({flag})" for flag in cell.flags) if cell else ""

    table = TableBuilder(
        stored={key: [outcome.condition[key] for outcome in contests] for key in by},
        shown={"condition": [outcome.condition.title(by) for outcome in contests]},
    )
    table.add("winner", [titled(outcome.winner) for outcome in contests])
    table.add("lead", [outcome.verdict for outcome in contests])
    table.stored["second"] = [titled(outcome.second) for outcome in contests]
    for metric in (options.best, *options.frontier):
        if metric != EPSILON:
            estimates = [
                outcome.winner.estimate(metric) if outcome.winner else None for outcome in contests
            ]
            table.add_estimates(metric, metric, estimates)
    table.shown["second"] = table.stored["second"]  # the page has it beside the difference
    table.add_estimates("difference", "difference", [outcome.lead for outcome in contests])
    return table
