"""The frontier of privacy and two metrics, and the best settings within a user's limits."""

from functools import partial

from fl_dp.evaluation.metrics import EPSILON
from fl_dp.reporting.content import Chart, Section
from fl_dp.reporting.figures.frontier import draw_frontier
from fl_dp.reporting.options import Options
from fl_dp.reporting.runs.grouping import by_trust, comparable, dataset_title, split
from fl_dp.reporting.runs.ranking import best_within, frontier, not_ruled_out
from fl_dp.reporting.runs.study import Study
from fl_dp.reporting.sections.winners import cell_keys, chosen_on
from fl_dp.reporting.tables.metrics import results_table
from fl_dp.reporting.text import listed, numbered
from fl_dp.reporting.words import name_of

_LISTED = 10
_RULES = (
    "Each ε covers one run. Choosing among several runs reveals a little more about the data, and "
    "no ε here counts that. Baselines are never chosen. Nor is a model that hardly ever predicts "
    "the positive class, since it looks fair and is of no use. An ε that no proof covers (a "
    "nominal ε), or one that failed its audit, counts as no privacy."
)


def best_settings(study: Study, options: Options) -> Section:
    """Make the section that draws the frontier, and lists the best settings within the limits."""
    limits = options.limits
    section = Section("Choosing a setting", [_RULES], folded=not limits)
    within = " and ".join(map(str, limits))
    for number, cells in enumerate(comparable(study.cells), 1):
        options = options.suiting(cells[0])
        best, table = options.best, partial(results_table, study=study, options=options)
        where, by = dataset_title(cells), cell_keys(study, cells, options)
        apart = split(cells, [key for key in by if key != "epsilon"])
        kept = [cell for alike in apart for cell in frontier(alike, *options.frontier)]
        name = numbered("frontier", number)
        judged = ["ε", *(name_of(metric) for metric in options.frontier if metric != EPSILON)]
        caption = (
            f"The best trade-offs between {listed(judged)} ({where}). Filled marks are on the "
            "frontier: to do better on one of these, you must do worse on another. Bars are 95% "
            "intervals, and any grey lines are baselines."
        )
        draw = partial(draw_frontier, study, cells, kept, options.frontier, by)
        section.parts.extend([chosen_on(cells, best), Chart(name, caption, draw)])
        section.parts.append(table(name, f"The settings on the frontier ({where}).", kept))
        chosen = [
            cell for alike in by_trust(cells) for cell in best_within(alike, limits, best)[:_LISTED]
        ]
        caption = f"The settings in order of their {name_of(best)}, the best first ({where})."
        caption += f" Only those with {within} are listed." if within else ""
        caption += " Each kind of trust is ranked by itself." if len(by_trust(chosen)) > 1 else ""
        caption += "" if chosen else " None is within these limits."
        section.parts.append(table(numbered("best", number), caption, chosen))
        if near := not_ruled_out(cells, limits, best)[:_LISTED]:
            caption = f"These settings miss a limit, but perhaps only by chance ({where})."
            section.parts.append(table(numbered("not_ruled_out", number), caption, near))
    return section
