"""What the metrics might have been on other held-out rows: a Bayesian bootstrap (Rubin 1981).

The rows are dealt into blocks at random, and each replicate gives every block an exponential
weight. The weights depend on nothing but the number of rows, so all the models that were scored on
the same rows share them, and differences between those models are paired.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np
from scipy.special import expit, logit

from fl_dp.data.dataset import POSITIVE
from fl_dp.evaluation.fairness import generalised_entropy, rates_by_group
from fl_dp.evaluation.influence import Influence, ranking_influences
from fl_dp.evaluation.largest_gap import LargestGap, deviations_of_mean, differential_fairness_gap
from fl_dp.evaluation.tally import ratio
from fl_dp.evaluation.utility import class_metrics

REPLICATES = 1000
_MOST_BLOCKS = 1024
_PRIOR = 0.5  # Jeffreys's rows in each count, without which a count of 0 could never vary


class Predictions(NamedTuple):
    classes: np.ndarray
    scores: np.ndarray | None = None  # the positive class's probability


@cache
def _weights() -> np.ndarray:
    """(1 + replicates, blocks). The first row leaves the rows as they are."""
    drawn = np.random.default_rng(0).standard_exponential((1 + REPLICATES, _MOST_BLOCKS), "float32")
    drawn[0] = 1
    return drawn


@dataclass(frozen=True, eq=False)
class Bootstrap:
    labels: np.ndarray
    groups: np.ndarray  # indices into `group_names`
    group_names: Sequence[str]
    privileged: int
    favourable: int = POSITIVE
    named_positive: bool = False

    def deviations(self, models: Sequence[Predictions], seed: int) -> dict[str, np.ndarray]:
        """For each metric, (models, 1 + replicates): how far each replicate lies from what was
        measured. The models are one setting's seeds, and `seed` must differ between settings."""
        class_count = 1 + max(POSITIVE, self.labels.max(), *(m.classes.max() for m in models))
        each, gaps = [], []
        for model in models:
            generator = np.random.default_rng(seed)
            found = self._utility(model.classes, class_count, generator)
            if model.scores is not None:
                found |= self._rankings(
                    model.scores, class_count == 2 or self.named_positive, generator
                )
            if self.group_names:
                outcomes = self._outcomes(model.classes)
                smoothed = _with_prior(outcomes, generator)
                found |= self._by_group(model.classes, outcomes, smoothed, generator)
                gaps.append(_largest_gaps(outcomes[0], smoothed[1:]))
            each.append(found)
        shared = [name for name in each[0] if all(name in found for found in each)]
        stacked = {name: np.array([found[name] for found in each]) for name in shared}
        result = {name: values - values[:, :1] for name, values in stacked.items()}
        for name in gaps[0] if gaps else ():
            moves = deviations_of_mean([own[name] for own in gaps])
            moves -= self._gap_of_labels if name == "dfba" else 0
            result[f"fairness/{name}"] = np.tile(np.append(0, moves), (len(models), 1))
        return result

    def to_first_order(self, influence: np.ndarray) -> np.ndarray:
        """(1 + replicates,): the deviations of a metric that the rows move by this much each."""
        by_block = np.bincount(self._blocks, influence, _MOST_BLOCKS)
        return (_weights() - 1) @ by_block.astype(np.float32)

    @cached_property
    def _blocks(self) -> np.ndarray:
        return np.random.default_rng(0).permutation(len(self.labels)) % _MOST_BLOCKS

    @cached_property
    def _gap_of_labels(self) -> np.ndarray:
        """The deviations of DFBA's other term, which is the same for every model."""
        counts = self._outcomes(self.labels).sum(axis=-1)
        drawn = _with_prior(counts, np.random.default_rng(0))[1:]
        return deviations_of_mean([differential_fairness_gap(counts[0], drawn)])

    def _totals(self, cells: np.ndarray, size: int) -> np.ndarray:
        """(1 + replicates, size): the weighted count of each cell's rows. A row of no group has a
        negative cell, and is left out."""
        by_block = np.bincount(
            (self._blocks * size + cells)[cells >= 0], minlength=_MOST_BLOCKS * size
        )
        return (_weights() @ by_block.reshape(-1, size).astype(np.float32)).astype(float)

    def _utility(
        self, predicted: np.ndarray, class_count: int, generator: np.random.Generator
    ) -> dict[str, np.ndarray]:
        if class_count == 2:
            confusion = self._totals(2 * self.labels + predicted, 4).reshape(-1, 2, 2)
            confusion = _with_prior(confusion, generator)
            hits = confusion.diagonal(axis1=1, axis2=2)
            return class_metrics(hits, confusion.sum(axis=2), confusion.sum(axis=1), True)
        right = self._totals(2 * self.labels + (predicted == self.labels), 2 * class_count)
        hits, misses = right[:, 1::2], right[:, ::2]
        return class_metrics(
            hits, hits + misses, self._totals(predicted, class_count), self.named_positive
        )

    def _outcomes(self, predicted: np.ndarray) -> np.ndarray:
        """(1 + replicates, group, label is positive, prediction is positive)."""
        cells = 4 * self.groups + 2 * (self.labels == POSITIVE) + (predicted == POSITIVE)
        return self._totals(cells, 4 * len(self.group_names)).reshape(1 + REPLICATES, -1, 2, 2)

    def _by_group(
        self,
        predicted: np.ndarray,
        outcomes: np.ndarray,
        smoothed: np.ndarray,
        generator: np.random.Generator,
    ) -> dict[str, np.ndarray]:
        names = self.group_names
        right = self._totals(2 * self.groups + (predicted == self.labels), 2 * len(names))
        right = _with_prior(right.reshape(1 + REPLICATES, -1, 2), generator)
        rates = rates_by_group(smoothed, self.privileged, self.favourable)
        rates["accuracy"] = ratio(right[..., 1], right.sum(axis=-1))
        return {"fairness/gei": generalised_entropy(outcomes, self.favourable)} | {
            f"fairness/{rate}/{name}": values[:, place]
            for rate, values in rates.items()
            for place, name in enumerate(names)
        }

    def _rankings(
        self, scores: np.ndarray, binary: bool, generator: np.random.Generator
    ) -> dict[str, np.ndarray]:
        """Without a positive class, one score gives each group's AUC but not the overall one."""
        positive, found = self.labels == POSITIVE, {}
        if binary:
            for name, influence in ranking_influences(scores, positive).items():
                found[name] = self._moved(influence, slice(None), generator)
        for place, name in enumerate(self.group_names):
            rows = np.flatnonzero(self.groups == place)
            if influences := ranking_influences(scores[rows], positive[rows]):
                found[f"fairness/roc_auc/{name}"] = self._moved(
                    influences["roc_auc"], rows, generator
                )
        return found

    def _moved(
        self, influence: Influence, rows: np.ndarray | slice, generator: np.random.Generator
    ) -> np.ndarray:
        """To first order in the log-odds, which keeps it between 0 and 1. The prior is half a row
        of the rarer class, ranked anywhere."""
        by_block = np.bincount(self._blocks[rows], influence.of_rows, _MOST_BLOCKS)
        shifts = _weights()[1:] @ by_block.astype(np.float32)
        value = np.clip(influence.value, 1e-6, 1 - 1e-6)
        moved = expit(logit(value) + shifts / (value * (1 - value)))
        prior, positive = generator.gamma(_PRIOR, size=REPLICATES), self.labels[rows] == POSITIVE
        share = prior / (prior + min(positive.sum(), (~positive).sum()))
        return np.append(value, (1 - share) * moved + share * generator.random(REPLICATES))


def _with_prior(counts: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """The prior's rows are added to each replicate, wherever the last axis has rows to split."""
    prior = generator.gamma(_PRIOR, size=counts.shape) * (counts[0].sum(axis=-1, keepdims=True) > 0)
    prior[0] = 0
    return counts + prior


def _largest_gaps(outcomes: np.ndarray, replicates: np.ndarray) -> dict[str, LargestGap]:
    """Of DFBA, the predictions' term."""
    selected, drawn = outcomes.sum(axis=-2), replicates.sum(axis=-2)
    by_label = outcomes.swapaxes(-2, -3), replicates.swapaxes(-2, -3)
    return {
        "equalized_odds_difference": LargestGap.of(*by_label),
        "demographic_parity_difference": LargestGap.of(selected[None], drawn[:, None]),
        "dfba": differential_fairness_gap(selected, drawn),
    }
