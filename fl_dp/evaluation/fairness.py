"""Fairness of the positive prediction across groups.

Each metric is a function of `outcomes`, which counts rows as (..., group, label is positive,
prediction is positive). Differential fairness is from Foulds et al. 2020 and the generalised
entropy index from Speicher et al. 2018, both as AIF360 defines them. The two differences are as in
fairlearn.
"""

from collections.abc import Sequence

import numpy as np

from fl_dp.evaluation.metric import SHARE, SIZE, Metric
from fl_dp.evaluation.tally import is_positive, ratio

ODDS_DIFFERENCE = Metric(
    "fairness/equalized_odds_difference",
    "equalised-odds difference",
    "lower",
    "The largest gap between groups in the true- or the false-positive rate. Lower is fairer.",
    SHARE,
    heading="EO diff",
    figure="fairness",
    listed_in=("cost",),
)
PARITY_DIFFERENCE = Metric(
    "fairness/demographic_parity_difference",
    "demographic-parity difference",
    "lower",
    "The largest gap between groups in the share predicted positive. Lower is fairer.",
    SHARE,
    heading="DP diff",
    figure="fairness",
)
DFBA = Metric(
    "fairness/dfba",
    "bias amplification (DFBA)",
    "lower",
    "Differential-fairness bias amplification: how much more the groups differ in the predictions "
    "than in the true labels, as a log ratio. Lower is fairer.",
    heading="DFBA",
    figure="fairness",
)
GEI = Metric(
    "fairness/gei",
    "inequality index (GEI)",
    "lower",
    "The generalised entropy index: how unevenly the model's errors favour or harm rows. Lower is "
    "fairer.",
    SIZE,
    heading="GEI",
    figure="fairness",
)
EOR = Metric(
    "fairness/eor",
    "equal-opportunity ratio (EOR)",
    None,
    "Of the rows that truly have the favourable class, the share that is given it, in a group and "
    "divided by that in the privileged group. 1 is fair.",
    SIZE,
)
TPR = Metric(
    "fairness/tpr",
    "true-positive rate",
    "higher",
    "The share of a group's positives that are found. Equal is fair.",
    SHARE,
)
FPR = Metric(
    "fairness/fpr",
    "false-positive rate",
    "lower",
    "The share of a group's negatives that are called positive. Equal is fair.",
    SHARE,
)
SELECTION_RATE = Metric(
    "fairness/selection_rate",
    "selection rate",
    None,
    "The share of a group that is predicted positive. Equal is fair.",
    SHARE,
)
FAIRNESS_METRICS = ODDS_DIFFERENCE, PARITY_DIFFERENCE, DFBA, GEI, EOR, TPR, FPR, SELECTION_RATE


def differential_fairness(positives: np.ndarray, rows: np.ndarray) -> float:
    """Find the largest gap between two groups in the log of either outcome's smoothed rate."""
    rates = np.where(rows > 0, (positives + 0.5) / (rows + 1), np.nan)
    return float(np.maximum(gap(np.log(rates)), gap(np.log1p(-rates))))


def _favourable_as_positive(outcomes: np.ndarray, favourable: int) -> np.ndarray:
    return outcomes if is_positive(favourable) else outcomes[..., ::-1, ::-1]


def generalised_entropy(outcomes: np.ndarray, favourable: int) -> np.ndarray:
    """Compute the generalised entropy index, with α = 2 and benefit = prediction - label + 1."""
    outcomes = _favourable_as_positive(outcomes, favourable)
    benefits, rows = np.array([[1, 2], [0, 1]]), outcomes.sum(axis=(-3, -2, -1))
    mean, square = ((outcomes * benefits**power).sum(axis=(-3, -2, -1)) / rows for power in (1, 2))
    return (ratio(square, mean**2) - 1) / 2


def rates_by_group(outcomes: np.ndarray, privileged: int, favourable: int) -> dict[str, np.ndarray]:
    """Compute the metrics that each group has a value of, as arrays of (..., group)."""
    actual, predicted = outcomes.sum(axis=-1), outcomes[..., 1]
    fpr, tpr = np.moveaxis(ratio(predicted, actual), -1, 0)
    deserving = _favourable_as_positive(outcomes, favourable)[..., 1, :]
    granted = ratio(deserving[..., 1], deserving.sum(axis=-1))
    return {
        EOR.name: ratio(granted, granted[..., [privileged]]),
        TPR.name: tpr,
        FPR.name: fpr,
        SELECTION_RATE.name: ratio(predicted.sum(axis=-1), actual.sum(axis=-1)),
    }


def named_by_group(values: dict[str, np.ndarray], groups: Sequence[str]) -> dict[str, np.ndarray]:
    """Split arrays of (..., group) into one for each group, under the name that is logged."""
    return {
        f"{name}/{group}": by_group[..., index]
        for name, by_group in values.items()
        for index, group in enumerate(groups)
    }


def fairness(
    outcomes: np.ndarray, groups: Sequence[str], privileged: int, favourable: int
) -> dict[str, float]:
    """Compute every metric of this module for one model."""
    rows, actual = outcomes.sum(axis=(1, 2)), outcomes.sum(axis=2)
    in_predictions = differential_fairness(outcomes[:, :, 1].sum(axis=1), rows)
    rates = rates_by_group(outcomes, privileged, favourable)
    metrics = {
        DFBA.name: in_predictions - differential_fairness(actual[:, 1], rows),
        GEI.name: generalised_entropy(outcomes, favourable),
        ODDS_DIFFERENCE.name: np.maximum(gap(rates[TPR.name]), gap(rates[FPR.name])),
        PARITY_DIFFERENCE.name: gap(rates[SELECTION_RATE.name]),
        **named_by_group(rates, groups),
    }
    return {name: float(value) for name, value in metrics.items()}


def gap(values: np.ndarray) -> np.ndarray:
    """Take the range along the last axis, over the groups that have a value. It needs two."""
    by_group = np.moveaxis(values, -1, 0).copy()  # NumPy is slow to reduce a short last axis
    spread = np.fmax.reduce(by_group) - np.fmin.reduce(by_group)
    return np.where((~np.isnan(by_group)).sum(axis=0) > 1, spread, np.nan)
