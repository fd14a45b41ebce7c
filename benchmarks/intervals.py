"""How often the 95% intervals hold the truth, in a synthetic study whose truth is true_values.

    python -m benchmarks.intervals [STUDIES]

The groups have Census's numbers of positives, down to 31, among fewer negatives. Each study draws
new held-out rows and new seeds, and scores two settings on them: one with exactly equal odds, and
one that is worse for the smallest group. A row's score is normal, and partly shared by all models.
"""

import sys
from collections import defaultdict

import numpy as np
import pandas as pd
from scipy.special import ndtr, ndtri

from fl_dp.evaluation.bootstrap import Bootstrap
from fl_dp.evaluation.fairness import fairness
from fl_dp.evaluation.intervals import estimate
from fl_dp.evaluation.ranking import AVERAGE_PRECISION, ROC_AUC
from fl_dp.evaluation.rows import PredictedRows
from fl_dp.evaluation.utility import ClassCounts, class_metrics

GROUPS = ("large", "second", "third", "small")
_EXPECTED_ROWS = np.array([[9000, 3260], [1200, 150], [600, 140], [600, 31]])  # (group, label)
_SEPARATION = {"fair": np.full(4, 2.0), "unfair": np.array([2.0, 1.9, 2.0, 1.5])}
_THRESHOLD, _SEED_SPREAD = 2.1, 0.05  # a seed moves its model's threshold
_SHARED = 0.8  # of the variance of a row's score
METRICS = (
    *("accuracy", "f1", "roc_auc", "average_precision"),
    *("fairness/gei", "fairness/eor/small", "fairness/roc_auc/small"),
    *("fairness/equalized_odds_difference", "fairness/demographic_parity_difference"),
    "fairness/dfba",
)


def _of_outcomes(outcomes: np.ndarray) -> dict[str, float]:
    metrics = class_metrics(ClassCounts.of_confusion(outcomes.sum(axis=0), has_positive=True))
    return {name: float(value) for name, value in metrics.items()} | fairness(
        outcomes, GROUPS, 0, 1
    )


def _truth(separation: np.ndarray, shifts: np.ndarray) -> pd.Series:
    """Compute each metric on endless rows, as the mean over seeds with these shifts."""
    means = separation[:, None] * [0, 1]
    rates = ndtr(means - _THRESHOLD - shifts[:, None, None])
    outcomes = 1e9 * _EXPECTED_ROWS[..., None] * np.stack([1 - rates, rates], axis=-1)
    metrics = pd.DataFrame(map(_of_outcomes, outcomes)).mean()
    shares = _EXPECTED_ROWS[:, 1] / _EXPECTED_ROWS[:, 1].sum()
    above = (_EXPECTED_ROWS * ndtr(means - np.linspace(8, -6, 20_000)[:, None, None])).sum(axis=1)
    gained = np.diff(above[:, 1], prepend=0) / above[-1, 1]
    metrics["average_precision"] = gained @ (above[:, 1] / above.sum(axis=1))
    metrics["roc_auc"] = shares @ ndtr(separation / 2**0.5)
    metrics["fairness/roc_auc/small"] = ndtr(separation[-1] / 2**0.5)
    return metrics


def _measured(rows: Bootstrap, model: PredictedRows) -> dict[str, float]:
    cells = 4 * rows.groups + 2 * rows.labels + model.predictions
    metrics = _of_outcomes(np.bincount(cells, minlength=16).reshape(4, 2, 2))
    return metrics | {
        "roc_auc": ROC_AUC.value(model),
        "average_precision": AVERAGE_PRECISION.value(model),
        "fairness/roc_auc/small": ROC_AUC.value(model.subset(np.flatnonzero(rows.groups == 3))),
    }


def _predicted(labels: np.ndarray, scores: np.ndarray) -> PredictedRows:
    columns = {"label": labels, "prediction": (scores > _THRESHOLD).astype(int), "score": scores}
    return PredictedRows(columns, has_positive=True)


def _study(shifts: np.ndarray, generator: np.random.Generator) -> dict[str, dict[str, np.ndarray]]:
    """Draw one study, and return each metric's sample for each setting and their difference."""
    total = _EXPECTED_ROWS.sum()
    groups, labels = np.divmod(generator.choice(8, total, p=_EXPECTED_ROWS.ravel() / total), 2)
    rows, shared = Bootstrap(labels, groups, GROUPS, 0, 1), generator.normal(size=total)
    samples = {}
    for name, separation in _SEPARATION.items():
        noise = _SHARED**0.5 * shared + generator.normal(
            0, (1 - _SHARED) ** 0.5, (len(shifts), total)
        )
        scores = separation[groups] * labels + noise - shifts[:, None]
        models = [_predicted(labels, of_seed) for of_seed in scores]
        measured = [_measured(rows, model) for model in models]
        moves = rows.of_classifiers(models, int(generator.integers(2**32)))
        samples[name] = {m: [[values[m]] for values in measured] + moves[m] for m in METRICS}
    samples["difference"] = {m: samples["unfair"][m] - samples["fair"][m] for m in METRICS}
    return samples


def coverage(studies: int, seeds: int) -> pd.DataFrame:
    """Measure how often an interval holds the truth, as a table of (metric, setting).

    With one seed, the truth is that of the one model.
    """
    generator, covered = np.random.default_rng(seeds), defaultdict(list)
    spread = _SEED_SPREAD if seeds > 1 else 0.0
    every_seed = spread * ndtri((np.arange(200) + 0.5) / 200)
    truths = {name: _truth(separation, every_seed) for name, separation in _SEPARATION.items()}
    truths["difference"] = truths["unfair"] - truths["fair"]
    true_values = {name: truth.to_dict() for name, truth in truths.items()}
    for _ in range(studies):
        for name, samples in _study(generator.normal(0, spread, seeds), generator).items():
            for metric, sample in samples.items():
                _, low, high, _ = estimate(sample)
                covered[metric, name].append(low <= true_values[name][metric] <= high)
    return pd.DataFrame(covered).mean().unstack(sort=False)


if __name__ == "__main__":
    count = int(sys.argv[1]) if sys.argv[1:] else 2000
    tables = {f"{seeds} seed(s)": coverage(count, seeds) for seeds in (1, 5)}
    print(pd.concat(tables, axis=1).to_string(float_format="{:.3f}".format))
