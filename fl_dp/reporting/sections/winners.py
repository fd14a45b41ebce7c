"""Which method wins in each cell of a study."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import pandas as pd

from fl_dp.evaluation.direction import badness
from fl_dp.evaluation.intervals import Estimate
from fl_dp.reporting.content import Section, Table
from fl_dp.reporting.options import Choices
from fl_dp.reporting.runs.cell import Cell
from fl_dp.reporting.runs.ranking import best_within, judged
from fl_dp.reporting.runs.study import Study, about, comparable, of_place, split, varying
from fl_dp.reporting.sections.privacy_cost import change
from fl_dp.reporting.tables.by_epsilon import by_epsilon
from fl_dp.reporting.tables.columns import estimates
from fl_dp.reporting.tables.metrics import interval_columns
from fl_dp.reporting.words import EPSILON, name_of

CLEAR, UNCLEAR, ALONE, NOBODY = "clear", "not clear", "no rival", "none is admitted"
_MOST_SENTENCES = 8


class Contest(NamedTuple):
    place: Cell  # any of its cells
    winner: Cell | None
    second: Cell | None
    lead: Estimate | None  # the winner's metric less the second's, on held-out rows
    verdict: str


def cell_keys(study: Study, cells: Sequence[Cell], choices: Choices) -> list[str]:
    """The user's `by`. Otherwise methods meet where the data, clients and ε are the same."""
    keys = varying([cell for cell in cells if not cell.baseline], study.axes)
    if choices.by:
        return [key for key in keys if key in choices.by]
    return [] if all(map(of_place, keys)) else list(filter(of_place, keys))


def chosen_on(cells: Sequence[Cell], best: str) -> str:
    if judged([cell for cell in cells if not cell.baseline], best).startswith("validation/"):
        return "Winners are chosen on validation rows, and scored on held-out rows."
    return (
        "Winners had to be chosen on held-out rows, which flatters them. Set "
        "dataset.validation_fraction=0.1 for all the runs to choose on other rows."
    )


def contest(cells: Sequence[Cell], choices: Choices) -> Contest:
    """The lead is clear if, over two seeds or more, the winner is ahead of every other."""
    ranked, best = best_within(cells, choices.limits, choices.best), choices.best
    if len(ranked) < 2:
        return Contest(cells[0], next(iter(ranked), None), None, None, ALONE if ranked else NOBODY)
    leads = [change(ranked[0], other, best) for other in ranked[1:]]
    clear = all(
        lead.count > 1 and max(badness(best, lead.low), badness(best, lead.high)) < 0
        for lead in leads
    )
    return Contest(cells[0], ranked[0], ranked[1], leads[0], CLEAR if clear else UNCLEAR)


def which_wins(study: Study, choices: Choices) -> list[Section]:
    section = Section("Which method wins")
    for count, cells in enumerate(comparable(study.cells), 1):
        suffix, own = f"_{count}" * (count > 1), [cell for cell in cells if not cell.baseline]
        by = cell_keys(study, cells, choices)
        rest = [key for key in varying(own, study.axes) if key not in by]
        contests = [contest(alike, choices) for alike in split(own, by)] if rest else []
        if contests:
            names = study.titles(own, rest)
            section.findings.extend(_in_words(contests, by, names, choices, cells))
            section.parts.append(_winners(f"winners{suffix}", contests, by, names, cells, choices))
        if len(cells) > 1:
            winners = {each.winner for each in contests}
            section.parts.append(by_epsilon(f"by_epsilon{suffix}", study, cells, choices, winners))
    return [section]


def _rule(choices: Choices) -> str:
    within = f", with {' and '.join(map(str, choices.limits))}" * bool(choices.limits)
    lower = badness(choices.best, 1) > 0
    return f"the {'lowest' if lower else 'highest'} {name_of(choices.best)}{within}"


def _in_words(
    contests: list[Contest],
    by: list[str],
    names: dict[Cell, str],
    choices: Choices,
    cells: list[Cell],
) -> list[str]:
    opening = f"The winner has {_rule(choices)} ({about(cells)}). {chosen_on(cells, choices.best)}"
    if len(contests) > _MOST_SENTENCES:
        wins = Counter(names[each.winner] for each in contests if each.winner).most_common(3)
        clear = sum(each.verdict == CLEAR for each in contests)
        tally = "; ".join(f"{name} wins {count:,}" for name, count in wins) or "none has one"
        return [f"{opening} Of {len(contests):,} cells, {tally}. The lead is clear in {clear:,}."]
    sentences = []
    for place, winner, _, _, verdict in contests:
        told = "no method is within the limits"
        if winner:
            told = f"{names[winner]} wins with {winner.estimate(choices.best)}"
            told += {CLEAR: ", by a clear lead", UNCLEAR: ", but its lead is not clear"}.get(
                verdict, ""
            )
        sentences.append(f"{f'At {place.title(by)}' if by else 'Overall'}, {told}.")
    return [opening, *sentences]


def _winners(
    name: str,
    contests: list[Contest],
    by: list[str],
    names: dict[Cell, str],
    cells: list[Cell],
    choices: Choices,
) -> Table:
    def titled(cell: Cell | None) -> str:
        return names[cell] + "".join(f" ({flag})" for flag in cell.flags) if cell else ""

    metrics = [m for m in dict.fromkeys([choices.best, *choices.frontier]) if m != EPSILON]
    found = {m: [c.winner.estimate(m) if c.winner else None for c in contests] for m in metrics}
    found["difference"] = [each.lead for each in contests]
    told = {
        "winner": [titled(each.winner) for each in contests],
        "lead": [each.verdict for each in contests],
        "second": [titled(each.second) for each in contests],
    }
    frame = pd.DataFrame([{key: each.place[key] for key in by} for each in contests]).assign(**told)
    shown = pd.DataFrame({"cell": [each.place.title(by) for each in contests]} | told)
    for metric, own in found.items():
        frame = frame.assign(**interval_columns(metric, own))
        shown[metric] = estimates(own)
    caption = (
        f"In each cell, the method with {_rule(choices)} ({about(cells)}). The difference is from "
        "the second, paired by seed and by held-out row. A lead is clear if the interval against "
        f"each other method excludes zero. {chosen_on(cells, choices.best)}"
    )
    order = ["cell", "winner", "lead", *metrics, "second", "difference"]
    return Table(name, caption, frame, shown[order], prose=True)
