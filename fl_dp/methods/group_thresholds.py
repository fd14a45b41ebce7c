"""`decision=parity|odds`: the most accurate thresholds by group that keep the gap within the slack.

As in Hardt, Price and Srebro (2016), a group's rule may mix thresholds, and so reach any point
under its ROC curve's convex hull. A linear programme chooses the mixtures on the validation rows.

With `private`, it sees those rows only through one Gaussian histogram of group, label and score.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from fl_dp.arrays import Array, beside, fetch
from fl_dp.errors import require
from fl_dp.evaluation.decision import GROUP_RULE, Decision, log_odds, predict_by_group
from fl_dp.evaluation.held_out import HeldOut
from fl_dp.evaluation.tally import fewest_rows
from fl_dp.needs import Need

_NEVER = 1e9  # a threshold that no score passes; JSON has no infinity


class Hull(NamedTuple):
    """One group's thresholds, from never to always, with the rows that lie above each."""

    thresholds: np.ndarray
    above: np.ndarray  # (label, thresholds)

    @classmethod
    def of(cls, cuts: np.ndarray, counts: np.ndarray) -> "Hull":
        """The hull of (label, bins) counts of the rows below, between and above rising cuts."""
        from scipy.optimize import isotonic_regression

        ends, rows = np.concatenate([[-_NEVER], cuts, [_NEVER]]), counts.sum(axis=0)
        filled = np.flatnonzero(rows > 0)
        if not len(filled):
            return cls(np.zeros(1), np.zeros((2, 1)))
        fit = isotonic_regression(counts[1, filled] / rows[filled], weights=rows[filled])
        kept = np.array([0, *filled[fit.blocks[1:-1]], len(rows)])
        above = np.pad(counts[:, ::-1].cumsum(axis=1), ((0, 0), (1, 0)))[:, ::-1]
        return cls(ends[kept][::-1], above[:, kept][:, ::-1])


@dataclass(frozen=True)
class ParityThresholds(Decision):
    """Keeps the groups' rates of positive predictions within `slack` of each other."""

    slack: float
    private: bool = False

    name: ClassVar[str] = "parity"
    needs: ClassVar = Need.CLASSES, Need.TWO_CLASSES, Need.GROUPS, Need.VALIDATION
    cuts: ClassVar = np.array([-4, -3, -2.25, -1.5, -1, -0.5, 0, 0.5, 1, 1.5, 2.25, 3, 4])
    by_group: ClassVar = True
    # Each kind of rate, by the labels whose rows it counts.
    rates: ClassVar[tuple[tuple[int, int], ...]] = ((1, 1),)

    def __post_init__(self) -> None:
        require(0 <= self.slack <= 1, "decision.slack", self.slack, "give a gap from 0 to 1.")

    @property
    def charged(self) -> bool:
        """Whether `private` is set."""
        return self.private

    def choose(self, scores: Array, validation: HeldOut) -> dict[str, Array]:
        """Each model's rule for each group. It waits for the device, to solve on the host."""
        rows, names = validation.on_host, validation.group_names
        in_groups = [rows.groups == group for group in range(len(names))]
        by_model = [
            self._chosen([_hull(odds[within], rows.labels[within]) for within in in_groups], names)
            for odds in np.nan_to_num(fetch(log_odds(scores)).astype(float))
        ]
        table = beside(scores, np.array([list(chosen.values()) for chosen in by_model]))
        return {name: table[:, place] for place, name in enumerate(by_model[0])}

    def choose_from_counts(self, counts: np.ndarray, groups: Sequence[str]) -> dict[str, float]:
        """The rule for each group, with its thresholds among the cuts."""
        return self._chosen([Hull.of(self.cuts, of_group) for of_group in counts], groups)

    def _chosen(self, hulls: list[Hull], groups: Sequence[str]) -> dict[str, float]:
        return {
            f"{part}/{group}": value
            for group, rule in zip(groups, self._rules(hulls), strict=True)
            for part, value in zip(GROUP_RULE, rule, strict=True)
        }

    def _rules(self, hulls: list[Hull]) -> list[np.ndarray]:
        """Each group's rule, from the linear programme.

        Its unknowns are each threshold's chance, and then a centre for each kind of rate.
        """
        from scipy.linalg import block_diag
        from scipy.optimize import linprog

        kinds, centres = np.array(self.rates), np.eye(len(self.rates))
        counted = [kinds @ hull.above for hull in hulls]
        rates = block_diag(*(above / above[:, -1:].clip(min=1e-9) for above in counted))
        defined = np.concatenate([above[:, -1] >= 1 for above in counted])
        off_centre = np.hstack([rates, -np.tile(centres, (len(hulls), 1))])[defined]
        sums_to_one = block_diag(*(np.ones(len(hull.thresholds)) for hull in hulls))
        errors = np.concatenate([hull.above[0] - hull.above[1] for hull in hulls])
        solution = linprog(
            np.pad(errors, (0, len(kinds))),
            np.vstack([off_centre, -off_centre]),
            np.full(2 * len(off_centre), self.slack / 2),
            np.pad(sums_to_one, ((0, 0), (0, len(kinds)))),
            np.ones(len(hulls)),
            method="highs-ds",
        )
        chances = np.split(solution.x, np.cumsum([len(hull.thresholds) for hull in hulls]))
        return [_rule(hull.thresholds, mix) for hull, mix in zip(hulls, chances, strict=False)]

    def predict(self, scores: Array, chosen: dict[str, Array], rows: HeldOut) -> Array:
        """Each row's class by its group's rule."""
        return predict_by_group(scores, chosen, rows.group_names, rows.groups, rows.coins)

    def metrics(self, validation: HeldOut, noise: float) -> dict[str, float]:
        """The standard error of the least certain rate, from few rows and from any noise."""
        fewest = fewest_rows(validation.on_host, len(validation.group_names), len(self.rates) > 1)
        added = noise**2 * (len(self.cuts) + 1) / 4
        return {"noise/decision": min(math.sqrt(fewest / 4 + added) / fewest, 1)}


@dataclass(frozen=True)
class OddsThresholds(ParityThresholds):
    """Keeps both the false-positive and the true-positive rates within `slack`."""

    name: ClassVar[str] = "odds"
    rates: ClassVar[tuple[tuple[int, int], ...]] = (1, 0), (0, 1)


def _hull(odds: np.ndarray, labels: np.ndarray) -> Hull:
    """The hull of one group's rows, with a cut halfway between each two scores."""
    distinct = np.unique(odds)
    cuts = (distinct[:-1] + distinct[1:]) / 2
    cells = 2 * np.searchsorted(cuts, odds) + labels
    return Hull.of(cuts, np.bincount(cells, minlength=2 * len(cuts) + 2).reshape(-1, 2).T * 1.0)


def _rule(thresholds: np.ndarray, chances: np.ndarray) -> np.ndarray:
    """A mixture as a `GROUP_RULE`. A vertex of the programme mixes at most three thresholds."""
    likeliest = np.argsort(-chances, kind="stable")[:3]
    used = np.sort(likeliest[chances[likeliest] > 1e-9])[::-1]
    passed = np.pad(chances[used].cumsum() / chances[used].sum(), (0, 3 - len(used)), "edge")
    return np.concatenate([np.pad(thresholds[used], (0, 3 - len(used)), "edge"), passed[:2]])
