"""Fairness of the positive prediction across groups.

Differential fairness is from Foulds et al. 2020 and the generalised entropy index from Speicher
et al. 2018, both as AIF360 defines them. The two differences are as in fairlearn.
"""

from collections.abc import Sequence

import numpy as np

from fl_dp.data.dataset import POSITIVE
from fl_dp.evaluation.tally import ratio


def differential_fairness(positives: np.ndarray, rows: np.ndarray) -> float:
    """The largest gap between two groups in the log of either outcome's smoothed rate."""
    rates = np.where(rows > 0, (positives + 0.5) / (rows + 1), np.nan)
    return float(np.maximum(gap(np.log(rates)), gap(np.log1p(-rates))))


def _towards(favourable: int, outcomes: np.ndarray) -> np.ndarray:
    """With the favourable class in the positive one's place."""
    return outcomes if favourable == POSITIVE else outcomes[..., ::-1, ::-1]


def generalised_entropy(outcomes: np.ndarray, favourable: int = POSITIVE) -> np.ndarray:
    """With α = 2 and benefit = prediction - label + 1, for (..., group, label, prediction)."""
    outcomes = _towards(favourable, outcomes)
    benefits, rows = np.array([[1, 2], [0, 1]]), outcomes.sum(axis=(-3, -2, -1))
    mean, square = ((outcomes * benefits**power).sum(axis=(-3, -2, -1)) / rows for power in (1, 2))
    return (ratio(square, mean**2) - 1) / 2


def rates_by_group(
    outcomes: np.ndarray, privileged: int, favourable: int = POSITIVE
) -> dict[str, np.ndarray]:
    """(..., group), for (..., group, label, prediction)."""
    actual, predicted = outcomes.sum(axis=-1), outcomes[..., 1]
    fpr, tpr = np.moveaxis(ratio(predicted, actual), -1, 0)
    deserving = _towards(favourable, outcomes)[..., 1, :]
    granted = ratio(deserving[..., 1], deserving.sum(axis=-1))
    return {
        "eor": ratio(granted, granted[..., [privileged]]),
        "tpr": tpr,
        "fpr": fpr,
        "selection_rate": ratio(predicted.sum(axis=-1), actual.sum(axis=-1)),
    }


def fairness(
    outcomes: np.ndarray, groups: Sequence[str], privileged: int, favourable: int = POSITIVE
) -> dict[str, float]:
    """`outcomes` counts (group, label, prediction)."""
    rows, actual = outcomes.sum(axis=(1, 2)), outcomes.sum(axis=2)
    predicted = outcomes[:, :, 1].sum(axis=1)
    by_group = rates_by_group(outcomes, privileged, favourable)
    metrics = {
        "dfba": differential_fairness(predicted, rows) - differential_fairness(actual[:, 1], rows),
        "gei": generalised_entropy(outcomes, favourable),
        "equalized_odds_difference": np.maximum(gap(by_group["tpr"]), gap(by_group["fpr"])),
        "demographic_parity_difference": gap(by_group["selection_rate"]),
    }
    for name, values in by_group.items():
        metrics |= {f"{name}/{group}": value for group, value in zip(groups, values, strict=True)}
    return {f"fairness/{name}": float(value) for name, value in metrics.items()}


def gap(values: np.ndarray) -> np.ndarray:
    """The range along the last axis, over the groups that have a value; it needs two of them."""
    spread = np.fmax.reduce(values, axis=-1) - np.fmin.reduce(values, axis=-1)
    return np.where((~np.isnan(values)).sum(axis=-1) > 1, spread, np.nan)
