"""The frontier of privacy and two metrics, and the best settings within a user's limits."""

from collections.abc import Iterator
from functools import partial

from fl_dp.evaluation.metrics import EPSILON
from fl_dp.reporting.content import Chart, Section, Table
from fl_dp.reporting.figures.frontier import draw_frontier
from fl_dp.reporting.options import Options
from fl_dp.reporting.runs.cell import Cell
from fl_dp.reporting.runs.grouping import by_trust, comparable, dataset_title, split
from fl_dp.reporting.runs.ranking import best_within, frontier, not_ruled_out
from fl_dp.reporting.runs.study import Study
from fl_dp.reporting.sections.winners import chosen_on, condition_keys, why_none
from fl_dp.reporting.tables.metrics import results_table
from fl_dp.reporting.text import capitalised, listed, numbered
from fl_dp.reporting.words import name_of

_MOST_LISTED = 10
_RULES = (
    "Each ε covers one run. Choosing among several runs reveals a little more about the data, and "
    "no ε here counts that. Baselines are never chosen. A model that hardly ever predicts the "
    "positive class looks fair by doing nothing, so it is never chosen by a metric that needs a "
    "threshold. An ε that no proof covers (a nominal ε), or one that failed its audit, counts as "
    "no privacy."
)


def best_settings(study: Study, options: Options) -> Section:
    """Make the section that draws the frontier, and lists the best settings within the limits."""
    section = Section("Choosing a setting", [_RULES], folded=not options.limits)
    for number, cells in enumerate(comparable(study.cells), 1):
        suited = options.suiting(cells)
        section.parts.append(chosen_on(cells, suited.best))
        section.parts.extend(_frontier(number, cells, study, suited))
        section.parts.extend(_rankings(number, cells, study, suited))
    return section


def _frontier(
    number: int, cells: list[Cell], study: Study, options: Options
) -> Iterator[Chart | Table]:
    """Draw and tabulate the frontier. Each condition other than ε has its own."""
    name = numbered("frontier", number)
    dataset = dataset_title(cells)
    by = condition_keys(study, cells, options)
    by_condition = split(cells, [key for key in by if key != "epsilon"])
    on_frontier = [cell for alike in by_condition for cell in frontier(alike, *options.frontier)]
    criteria = ["ε", *(name_of(metric) for metric in options.frontier if metric != EPSILON)]
    caption = (
        f"The best trade-offs between {listed(criteria)} ({dataset}). Filled marks are on the "
        "frontier: to do better on one of these, you must do worse on another. Bars are 95% "
        "intervals, and any grey lines are baselines."
    )
    draw = partial(draw_frontier, study, cells, on_frontier, options.frontier, by)
    yield Chart(name, caption, draw)
    caption = f"The settings on the frontier ({dataset})."
    yield results_table(name, caption, on_frontier, study, options)


def _rankings(number: int, cells: list[Cell], study: Study, options: Options) -> Iterator[Table]:
    """Tabulate the best settings within the limits, and any that only just miss one."""
    best, limits = options.best, options.limits
    dataset = dataset_title(cells)
    chosen = []
    for alike in by_trust(cells):
        chosen += best_within(alike, limits, best)[:_MOST_LISTED]
    caption = f"The settings in order of their {name_of(best)}, the best first ({dataset})."
    if limits:
        caption += f" Only those with {' and '.join(map(str, limits))} are listed."
    if len(by_trust(chosen)) > 1:
        caption += " Each kind of trust is ranked by itself."
    if not chosen:
        caption += f" {capitalised(why_none(options))}."
    yield results_table(numbered("best", number), caption, chosen, study, options)
    if near_misses := not_ruled_out(cells, limits, best)[:_MOST_LISTED]:
        caption = f"These settings miss a limit, but perhaps only by chance ({dataset})."
        yield results_table(numbered("not_ruled_out", number), caption, near_misses, study, options)
