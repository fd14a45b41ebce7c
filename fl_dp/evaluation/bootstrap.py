"""What the metrics might have been on other held-out rows: a Bayesian bootstrap (Rubin 1981).

The rows are dealt into blocks at random, and each replicate gives every block an exponential
weight. The weights depend on nothing but the number of rows, so all the models that were scored on
the same rows share them, and differences between those models are paired.

A metric's deviations are an array of (1 + replicates,): how far each replicate lies from what was
measured, after a 0 for the measurement itself.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
from scipy.special import expit, logit

from fl_dp.evaluation.fairness import (
    DFBA,
    GEI,
    ODDS_DIFFERENCE,
    PARITY_DIFFERENCE,
    generalised_entropy,
    named_by_group,
    rates_by_group,
)
from fl_dp.evaluation.largest_gap import LargestGap, deviations_of_mean, differential_fairness_gap
from fl_dp.evaluation.metric import Metric
from fl_dp.evaluation.ranking import AVERAGE_PRECISION, ROC_AUC
from fl_dp.evaluation.rows import PredictedRows
from fl_dp.evaluation.tally import is_positive, ratio
from fl_dp.evaluation.utility import ACCURACY, ClassCounts, class_metrics

REPLICATES = 1000
_MOST_BLOCKS = 1024
_PRIOR = 0.5  # Jeffreys's rows in each count, without which a count of 0 could never vary


@cache
def _weights() -> np.ndarray:
    """Draw the weights, as (1 + replicates, blocks). The first leave the rows as they are."""
    drawn = np.random.default_rng(0).standard_exponential((1 + REPLICATES, _MOST_BLOCKS), "float32")
    drawn[0] = 1
    return drawn


@dataclass(frozen=True, eq=False)
class Bootstrap:
    """The replicates of one set of held-out rows."""

    labels: np.ndarray
    groups: np.ndarray  # indices into `group_names`
    group_names: Sequence[str]
    privileged: int
    favourable: int

    def to_first_order(self, influence: np.ndarray) -> np.ndarray:
        """Return the deviations of any metric, from each row's influence on it."""
        by_block = np.bincount(self._blocks, influence, _MOST_BLOCKS)
        return (_weights() - 1) @ by_block.astype(np.float32)

    def of_classifiers(self, models: Sequence[PredictedRows], seed: int) -> dict[str, np.ndarray]:
        """Return the deviations of the shares of rows that classifiers are judged by.

        Those are the metrics of counts, of rankings and of fairness, each as (models, 1 +
        replicates). First-order intervals would be too narrow where a count is small. The models
        are one setting's seeds, and `seed` must differ between settings.
        """
        class_count = 1 + max(1, self.labels.max(), *(rows.predictions.max() for rows in models))
        replicates, gaps = [], []
        for rows in models:
            generator = np.random.default_rng(seed)
            values = class_metrics(self._class_counts(rows, class_count, generator))
            if "score" in rows.columns:  # which the oldest stored runs lack
                values |= self._rankings(rows, generator)
            if self.group_names:
                outcomes = self._outcomes(rows.predictions)
                smoothed = _with_prior(outcomes, generator)
                values[GEI.name] = generalised_entropy(outcomes, self.favourable)
                values |= self._rates_by_group(rows.predictions, smoothed, generator)
                gaps.append(_largest_gaps(outcomes[0], smoothed[1:]))
            replicates.append(values)
        deviations = {}
        for name in replicates[0]:
            if all(name in values for values in replicates):
                stacked = np.array([values[name] for values in replicates])
                deviations[name] = stacked - stacked[:, :1]
        for name in gaps[0] if gaps else ():
            moves = deviations_of_mean([of_model[name] for of_model in gaps])
            if name == DFBA.name:
                moves -= self._gap_of_labels
            deviations[name] = np.tile(np.append(0, moves), (len(models), 1))
        return deviations

    @cached_property
    def _blocks(self) -> np.ndarray:
        """The block of each row."""
        return np.random.default_rng(0).permutation(len(self.labels)) % _MOST_BLOCKS

    @cached_property
    def _gap_of_labels(self) -> np.ndarray:
        """The deviations of DFBA's term for the labels, which is the same for every model."""
        counts = self._outcomes(self.labels).sum(axis=-1)
        drawn = _with_prior(counts, np.random.default_rng(0))[1:]
        return deviations_of_mean([differential_fairness_gap(counts[0], drawn)])

    def _totals(self, cells: np.ndarray, size: int) -> np.ndarray:
        """Weigh the rows in each cell, as (1 + replicates, size).

        A row of no group has a negative cell, and is left out.
        """
        by_block = np.bincount(
            (self._blocks * size + cells)[cells >= 0], minlength=_MOST_BLOCKS * size
        )
        return (_weights() @ by_block.reshape(-1, size).astype(np.float32)).astype(float)

    def _class_counts(
        self, rows: PredictedRows, class_count: int, generator: np.random.Generator
    ) -> ClassCounts:
        predicted = rows.predictions
        if class_count == 2:
            confusion = self._totals(2 * self.labels + predicted, 4).reshape(-1, 2, 2)
            return ClassCounts.of_confusion(_with_prior(confusion, generator), rows.has_positive)
        right = self._totals(2 * self.labels + (predicted == self.labels), 2 * class_count)
        hits, misses = right[:, 1::2], right[:, ::2]
        called = self._totals(predicted, class_count)
        return ClassCounts(hits, hits + misses, called, rows.has_positive)

    def _outcomes(self, predicted: np.ndarray) -> np.ndarray:
        """Weigh the rows as (1 + replicates, group, label is positive, prediction is positive)."""
        cells = 4 * self.groups + 2 * is_positive(self.labels) + is_positive(predicted)
        return self._totals(cells, 4 * len(self.group_names)).reshape(1 + REPLICATES, -1, 2, 2)

    def _rates_by_group(
        self, predicted: np.ndarray, outcomes: np.ndarray, generator: np.random.Generator
    ) -> dict[str, np.ndarray]:
        cells = 2 * self.groups + (predicted == self.labels)
        right = self._totals(cells, 2 * len(self.group_names))
        right = _with_prior(right.reshape(1 + REPLICATES, -1, 2), generator)
        rates = rates_by_group(outcomes, self.privileged, self.favourable)
        rates[ACCURACY.by_group] = ratio(right[..., 1], right.sum(axis=-1))
        return named_by_group(rates, self.group_names)

    def _rankings(
        self, rows: PredictedRows, generator: np.random.Generator
    ) -> dict[str, np.ndarray]:
        """Without a positive class, the one score gives each group's AUC but no overall one."""
        replicates = {}
        if rows.has_positive and _rarer_rows(rows):
            for metric in (ROC_AUC, AVERAGE_PRECISION):
                replicates[metric.name] = _replicates_of_share(
                    metric, rows, self._blocks, generator
                )
        for index, group in enumerate(self.group_names):
            indices = np.flatnonzero(self.groups == index)
            if _rarer_rows(members := rows.subset(indices, "group")):
                replicates[f"{ROC_AUC.by_group}/{group}"] = _replicates_of_share(
                    ROC_AUC, members, self._blocks[indices], generator
                )
        return replicates


def _rarer_rows(rows: PredictedRows) -> int:
    """Count the positive rows or the negative ones, whichever are fewer."""
    positives = np.count_nonzero(rows.positive)
    return int(min(positives, len(rows) - positives))


def _replicates_of_share(
    metric: Metric, rows: PredictedRows, blocks: np.ndarray, generator: np.random.Generator
) -> np.ndarray:
    """Move a metric of a ranking to first order in its log-odds, which keeps it between 0 and 1.

    The prior is half a row of the rarer class, ranked anywhere.
    """
    by_block = np.bincount(blocks, metric.influence(rows), _MOST_BLOCKS)
    shifts = _weights()[1:] @ by_block.astype(np.float32)
    value = np.clip(metric.value(rows), 1e-6, 1 - 1e-6)
    moved = expit(logit(value) + shifts / (value * (1 - value)))
    prior = generator.gamma(_PRIOR, size=REPLICATES)
    share = prior / (prior + _rarer_rows(rows))
    return np.append(value, (1 - share) * moved + share * generator.random(REPLICATES))


def _with_prior(counts: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """Add the prior's rows to each replicate, wherever the last axis has rows to split."""
    has_rows = counts[0].sum(axis=-1, keepdims=True) > 0
    prior = np.where(has_rows, generator.gamma(_PRIOR, size=counts.shape), 0)
    prior[0] = 0
    return counts + prior


def _largest_gaps(outcomes: np.ndarray, replicates: np.ndarray) -> dict[str, LargestGap]:
    """Find the limits of each gap between groups. Of DFBA, this is the predictions' term."""
    selected, drawn = outcomes.sum(axis=-2), replicates.sum(axis=-2)
    by_label = outcomes.swapaxes(-2, -3), replicates.swapaxes(-2, -3)
    return {
        ODDS_DIFFERENCE.name: LargestGap.of(*by_label),
        PARITY_DIFFERENCE.name: LargestGap.of(selected[None], drawn[:, None]),
        DFBA.name: differential_fairness_gap(selected, drawn),
    }
