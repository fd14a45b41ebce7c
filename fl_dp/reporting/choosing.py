"""The frontier of privacy, utility and fairness, and the best settings within a user's limits."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from matplotlib.figure import Figure

from fl_dp.errors import FlDpError, suggest
from fl_dp.evaluation.direction import badness
from fl_dp.reporting.cell import Cell
from fl_dp.reporting.listing import results_table
from fl_dp.reporting.parts import Chart, Section
from fl_dp.reporting.plots import COLOURS, MARKERS, NAMES, log_places
from fl_dp.reporting.study import Study, caveats, comparable

EPSILON, UNFAIRNESS = "privacy/epsilon", "fairness/equalized_odds_difference"
_LISTED = 10


@dataclass(frozen=True)
class Limit:
    metric: str
    at_most: bool
    bound: float

    @classmethod
    def parse(cls, text: str, study: Study) -> "Limit":
        found = re.fullmatch(
            r"(.+?)\s*(<=|>=|≤|≥)\s*([-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?)", text.strip()
        )
        if not found:
            raise FlDpError(f"--limit {text!r}: write it as 'epsilon<=3' or 'recall>=0.4'.")
        return cls(metric_named(found[1], study), found[2] in ("<=", "≤"), float(found[3]))

    def admits(self, cell: Cell) -> bool:
        """An undefined value is within no limit."""
        found = value(cell, self.metric)
        return found <= self.bound if self.at_most else found >= self.bound

    def may_admit(self, cell: Cell) -> bool:
        """Whether the held-out interval reaches the limit, even if the mean does not."""
        _, low, high, _ = cell.estimate(self.metric)
        reaches = low <= self.bound if self.at_most else high >= self.bound
        return self.admits(cell) or (reaches and self.metric != EPSILON)

    def __str__(self) -> str:
        name = "ε" if self.metric == EPSILON else NAMES.get(self.metric, self.metric)
        return f"{name} {'≤' if self.at_most else '≥'} {self.bound:g}"


def metric_named(name: str, study: Study) -> str:
    """A metric, by its name with or without its family."""
    metrics = {metric for cell in study.cells for metric in cell.metrics}
    # These need their family, since the short name is another metric's.
    plain = [m for m in sorted(metrics) if not m.startswith(("validation/", "audit/auc"))]
    short = {metric.split("/", 1)[-1]: metric for metric in plain}
    short |= {"auc": "roc_auc"} if "roc_auc" in metrics else {}
    if name not in metrics and name not in short:
        raise FlDpError(f"These runs have no metric {name!r}. {suggest(name, short)}")
    return name if name in metrics else short[name]


def value(cell: Cell, metric: str) -> float:
    """The mean over seeds; for ε the worst, and infinity if it is nominal or was refuted."""
    if metric != EPSILON:
        return cell.values(metric).mean()
    holds = cell.tag("privacy.guarantee") == "proved" and "failed" not in cell.verdicts
    return cell.values(metric).max() if holds else math.inf


def _cost(cell: Cell, metric: str) -> float:
    return badness(metric, value(cell, metric))


def judged(cells: Sequence[Cell], metric: str) -> str:
    """The metric on the validation rows if all the cells have that, and otherwise as it is."""
    on_validation = f"validation/{metric}"
    return on_validation if all(on_validation in cell.metrics for cell in cells) else metric


def _budget(cell: Cell) -> float:
    """What is spent differs by a hair between equal budgets, which must not decide the frontier."""
    spent = value(cell, EPSILON)
    return (cell["epsilon"] or spent) if spent < math.inf else math.inf


def _of_use(cell: Cell) -> bool:
    return not (cell.one_class or cell.few_positives)


def frontier(cells: Sequence[Cell], best: str) -> list[Cell]:
    """The cells that no other beats in one of ε, `best` and fairness without losing in another."""
    eligible = [cell for cell in cells if _of_use(cell)]
    best, unfairness = judged(cells, best), judged(cells, UNFAIRNESS)
    costs = np.array([(_budget(c), _cost(c, best), _cost(c, unfairness)) for c in eligible])
    return [
        cell
        for cell, own in zip(eligible, costs, strict=True)
        if not np.any((costs <= own).all(axis=1) & (costs < own).any(axis=1))
    ]


def _admitted(cells: Sequence[Cell], limits: Sequence[Limit]) -> list[Cell]:
    limits = [replace(limit, metric=judged(cells, limit.metric)) for limit in limits]
    return [cell for cell in cells if all(limit.admits(cell) for limit in limits)]


def _best(cells: Sequence[Cell], best: str) -> list[Cell]:
    return sorted(filter(_of_use, cells), key=lambda cell: _cost(cell, best))[:_LISTED]


def best_within(cells: Sequence[Cell], limits: Sequence[Limit], best: str) -> list[Cell]:
    return _best(_admitted(cells, limits), judged(cells, best))


def not_ruled_out(cells: Sequence[Cell], limits: Sequence[Limit], best: str) -> list[Cell]:
    """The best of the cells that miss a limit by no more than chance could explain."""
    admitted = _admitted(cells, limits)
    near = [c for c in cells if c not in admitted and all(limit.may_admit(c) for limit in limits)]
    return _best(near, judged(cells, best))


def choosing(study: Study, limits: Sequence[Limit], best: str) -> Section:
    section = Section("Choosing")
    section.parts.append(
        "Choosing among runs spends privacy that ε does not count: each ε covers one run, as if it "
        "were the only one. A model that predicts one class or few positives, for any seed, looks "
        "fair and is of no use; it is flagged and never chosen. A nominal ε, or one that failed "
        "its audit, counts as no privacy."
    )
    used = [best, *(limit.metric for limit in limits)]
    within = " and ".join(map(str, limits)) or "no limits (set them with --limit)"
    for count, cells in enumerate(comparable(study.cells), 1):
        suffix, kept = f"_{count}" * (count > 1), frontier(cells, best)
        about = ", ".join(filter(None, [cells[0].label(["dataset"]), caveats(cells)]))
        section.parts.append(
            f"These are chosen on validation rows, and scored on held-out rows ({about})."
            if judged(cells, best).startswith("validation/")
            else f"These had to be chosen on held-out rows, which flatters the winners ({about}). "
            "Set dataset.validation_fraction=0.1 for all the runs to choose on other rows."
        )
        draw = partial(_draw, cells, kept, best, about)
        section.parts.append(Chart(f"frontier{suffix}", f"The frontier ({about}).", draw))
        caption = f"The settings on the frontier ({about})."
        section.parts.append(results_table(f"frontier{suffix}", caption, kept, study.axes, used))
        chosen = best_within(cells, limits, best)
        caption = f"The best settings by {NAMES.get(best, best)}, within {within} ({about})."
        caption += "" if chosen else " None is within these limits."
        section.parts.append(results_table(f"best{suffix}", caption, chosen, study.axes, used))
        if near := not_ruled_out(cells, limits, best):
            caption = f"These miss a limit, but their intervals reach it ({about})."
            table = results_table(f"not_ruled_out{suffix}", caption, near, study.axes, used)
            section.parts.append(table)
    return section


def _draw(cells: Sequence[Cell], kept: Sequence[Cell], best: str, title: str) -> Figure:
    fair = any(UNFAIRNESS in cell.metrics for cell in cells)
    figure = Figure((7.5 if fair else 5, 3.8), layout="constrained")
    panels = figure.subplots(1, 1 + fair, squeeze=False, sharey=True)[0]
    budgets = sorted(set(map(_budget, cells)))
    places, handles = log_places(panels[0], budgets), {}
    for cell in sorted(cells, key=lambda cell: (cell in kept, _budget(cell))):
        rank = budgets.index(_budget(cell)) % 8
        look = {"color": COLOURS[rank], "marker": "x" if cell.one_class else MARKERS[rank]}
        look |= {} if cell in kept else {"markerfacecolor": "none", "alpha": 0.5, "markersize": 4}  # type: ignore[dict-item]
        for axes, x in zip(panels, (places[_budget(cell)], value(cell, UNFAIRNESS)), strict=False):
            mark = axes.plot(x, value(cell, best), linestyle="none", **look)[0]
        name = f"ε = {_budget(cell):g}" if _budget(cell) < math.inf else "no guarantee"
        handles["predicts one class" if cell.one_class else name] = mark
    panels[0].set(xlabel="ε", ylabel=NAMES.get(best, best))
    if fair:
        panels[1].set(xlabel=NAMES[UNFAIRNESS])
    figure.legend(handles.values(), handles, loc="outside lower center", ncols=5 if fair else 3)
    figure.suptitle(f"{title}; filled marks are on the frontier", fontsize=9)
    return figure
