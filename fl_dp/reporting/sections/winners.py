"""Which method wins under each condition of a study."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from fl_dp.evaluation.metrics import EPSILON
from fl_dp.reporting.content import Note, Section
from fl_dp.reporting.options import Options
from fl_dp.reporting.runs.cell import Cell
from fl_dp.reporting.runs.estimates import BETTER, Result, result_of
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

_CLEAR = "clear"
_NOT_CLEAR = "not clear"
_MOST_NAMED = 3

# The winner's result against each other method under one condition, with the second best first.
# A winner without a rival has one result without a base, and the list is empty if nothing wins.
Leads = list[Result]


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


def _leads(cells: Sequence[Cell], options: Options) -> Leads:
    """Find the winner among the cells of one condition, and compare it with the others."""
    if not (ranked := best_within(cells, options.limits, options.best)):
        return []
    winner, *others = ranked
    if not others:
        return [result_of(winner, options.best)]
    return [result_of(winner, options.best, other) for other in others]


def _outcome(leads: Leads, options: Options) -> str:
    """Judge a winner's lead, which is clear if it is better than each other over several seeds."""
    if not leads:
        return why_none(options)
    if not leads[0].base:
        return "no rival"
    clear = all(lead.verdict == BETTER and lead.change and lead.change.count > 1 for lead in leads)
    return _CLEAR if clear else _NOT_CLEAR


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
            # Each condition goes by its first cell.
            contests = {alike[0]: _leads(alike, options) for alike in split(rivals, by)}
            winners = {leads[0].cell for leads in contests.values() if leads}
            names = titles(rivals, method_keys)
            rows_used = chosen_on(cells, options.best)
            rule = f"{_rule(options)} ({dataset_title(cells)})"
            text = _in_words(contests, by, names, options)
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


def _in_words(
    contests: dict[Cell, Leads], by: list[str], names: dict[Cell, str], options: Options
) -> str:
    """Say where the methods that win most often do so, and where a lead is clear."""

    def places(conditions: list[Cell]) -> str:
        return where([condition.title(by) for condition in conditions], len(contests))

    by_winner = defaultdict(list)
    by_outcome = defaultdict(list)
    for condition, leads in contests.items():
        by_outcome[_outcome(leads, options)].append(condition)
        if leads:
            by_winner[names[leads[0].cell]].append(condition)
    most_wins = sorted(by_winner, key=lambda name: -len(by_winner[name]))[:_MOST_NAMED]
    sentences = [f"The winner {places(by_winner[name])} is {name}." for name in most_wins]
    if _CLEAR in by_outcome:
        sentences.append(f"The lead is clear {places(by_outcome[_CLEAR])}.")
    elif _NOT_CLEAR in by_outcome:
        sentences.append("The lead could be due to chance.")
    elif by_winner:
        sentences.append("No other can be chosen.")
    if unwon := by_outcome.get(why_none(options)):
        sentences.append(f"{capitalised(places(unwon))}, {why_none(options)}.")
    return " ".join(sentences)


def _table(
    contests: dict[Cell, Leads], by: list[str], names: dict[Cell, str], options: Options
) -> TableBuilder:
    """Tabulate each condition's winner, with its metrics and its lead over the second."""

    def titled(cell: Cell | None) -> str:
        return names[cell] + "".join(f" ({flag})" for flag in cell.flags) if cell else ""

    table = TableBuilder(
        stored={key: [condition[key] for condition in contests] for key in by},
        shown={"condition": [condition.title(by) for condition in contests]},
    )
    rows = [leads[0] if leads else None for leads in contests.values()]
    table.add("winner", [titled(row.cell if row else None) for row in rows])
    table.add("lead", [_outcome(leads, options) for leads in contests.values()])
    table.stored["second"] = [titled(row.base if row else None) for row in rows]
    for metric in (options.best, *options.frontier):
        if metric != EPSILON:
            estimates = [row.cell.estimate(metric) if row else None for row in rows]
            table.add_estimates(metric, metric, estimates)
    table.shown["second"] = table.stored["second"]  # the page has it beside the difference
    table.add_estimates("difference", "difference", [row.change if row else None for row in rows])
    return table
