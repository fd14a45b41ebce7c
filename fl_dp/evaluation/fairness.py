"""Fairness of the positive prediction across groups.

Differential fairness is from Foulds et al. 2020 and the generalised entropy index from Speicher
et al. 2018, both as AIF360 defines them. The two differences are as in fairlearn.
"""

from collections.abc import Sequence

import numpy as np

from fl_dp.evaluation.tally import ratio


def differential_fairness(positives: np.ndarray, rows: np.ndarray) -> float:
    """The largest gap between two groups in the log of either outcome's smoothed rate."""
    rates = np.where(rows > 0, (positives + 0.5) / (rows + 1), np.nan)
    return float(np.maximum(_gap(np.log(rates)), _gap(np.log1p(-rates))))


def generalised_entropy(outcomes: np.ndarray) -> float:
    """With α = 2 and benefit = prediction - label + 1."""
    shares = outcomes.sum(axis=0) / outcomes.sum()
    benefits = np.array([[1, 2], [0, 1]])
    return float((ratio((shares * benefits**2).sum(), (shares * benefits).sum() ** 2) - 1) / 2)


def fairness(outcomes: np.ndarray, groups: Sequence[str], privileged: int) -> dict[str, float]:
    """`outcomes` counts (group, label, prediction)."""
    rows, actual = outcomes.sum(axis=(1, 2)), outcomes.sum(axis=2)
    predicted = outcomes[:, :, 1].sum(axis=1)
    fpr, tpr = ratio(outcomes[:, :, 1], actual).T
    by_group = {
        "eor": ratio(tpr, tpr[privileged]),
        "tpr": tpr,
        "fpr": fpr,
        "selection_rate": ratio(predicted, rows),
    }
    metrics = {
        "dfba": differential_fairness(predicted, rows) - differential_fairness(actual[:, 1], rows),
        "gei": generalised_entropy(outcomes),
        "equalized_odds_difference": np.maximum(_gap(tpr), _gap(fpr)),
        "demographic_parity_difference": _gap(by_group["selection_rate"]),
    }
    for name, values in by_group.items():
        metrics |= {f"{name}/{group}": value for group, value in zip(groups, values, strict=True)}
    return {f"fairness/{name}": float(value) for name, value in metrics.items()}


def _gap(values: np.ndarray) -> float:
    """The range over the groups that have a value; undefined with fewer than two."""
    defined = values[~np.isnan(values)]
    return float(np.ptp(defined)) if len(defined) > 1 else np.nan
