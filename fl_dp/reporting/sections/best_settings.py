"""The frontier of privacy and two metrics, and the best settings within a user's limits."""

from functools import partial

from fl_dp.reporting.content import Chart, Section
from fl_dp.reporting.figures.frontier import draw_frontier
from fl_dp.reporting.options import Options
from fl_dp.reporting.runs.grouping import by_trust, comparable, dataset_title, split
from fl_dp.reporting.runs.ranking import best_within, frontier, not_ruled_out
from fl_dp.reporting.runs.study import Study
from fl_dp.reporting.sections.winners import cell_keys, chosen_on
from fl_dp.reporting.tables.metrics import results_table
from fl_dp.reporting.text import numbered
from fl_dp.reporting.words import name_of

_LISTED = 10
_RULES = (
    "Choosing among runs spends privacy that ε does not count: each ε covers one run, as if it "
    "were the only one. Baselines never compete. A model that predicts one class or few positives, "
    "for any seed, looks fair and is of no use; it is flagged and never chosen. A nominal ε, or "
    "one that failed its audit, counts as no privacy."
)


def best_settings(study: Study, options: Options) -> Section:
    section, limits = Section("Choosing", [_RULES]), options.limits
    within = " and ".join(map(str, limits)) or "no limits (set them with --limit)"
    for number, cells in enumerate(comparable(study.cells), 1):
        options = options.suiting(cells[0].metrics)
        best, table = options.best, partial(results_table, study=study, options=options)
        where, by = dataset_title(cells), cell_keys(study, cells, options)
        apart = split(cells, [key for key in by if key != "epsilon"])
        kept = [cell for own in apart for cell in frontier(own, *options.frontier)]
        name = numbered("frontier", number)
        caption = (
            f"The frontier ({where}). Filled marks are on it, bars are 95% intervals, and dashed "
            "lines are baselines."
        )
        draw = partial(draw_frontier, study, cells, kept, options.frontier, by)
        section.parts.extend([f"On {where}: {chosen_on(cells, best)}", Chart(name, caption, draw)])
        section.parts.append(table(name, f"The settings on the frontier ({where}).", kept))
        chosen = [c for own in by_trust(cells) for c in best_within(own, limits, best)[:_LISTED]]
        caption = f"The best settings by {name_of(best)}, within {within} ({where})."
        caption += " Each trust is ranked apart." if len(by_trust(chosen)) > 1 else ""
        caption += "" if chosen else " None is within these limits."
        section.parts.append(table(numbered("best", number), caption, chosen))
        if near := not_ruled_out(cells, limits, best)[:_LISTED]:
            caption = f"These miss a limit, but their intervals reach it ({where})."
            section.parts.append(table(numbered("not_ruled_out", number), caption, near))
    return section
