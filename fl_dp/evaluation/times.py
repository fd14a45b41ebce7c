"""The metrics of predicted risks over time, allowing for censoring.

The concordance is Harrell's. The Brier score (Graf et al. 1999) and the calibration slope weigh
each row by one over its chance of still being followed, and the mean error is against the
Kaplan–Meier estimate. All assume that censoring does not depend on a row's risk.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from fl_dp.arrays import Array, namespace
from fl_dp.evaluation.evaluator import Evaluator
from fl_dp.evaluation.held_out import HeldOut
from fl_dp.evaluation.risks import logistic_line, logit
from fl_dp.evaluation.tally import ratio
from fl_dp.models.losses import HAZARD


def risk_name(time: float) -> str:
    return f"risk at {time:.10g}"


def at(metric: str, horizon: float) -> str:
    return f"{metric}/at_{horizon:.10g}"


def kaplan_meier(time: np.ndarray, event: np.ndarray, times: Any) -> np.ndarray:
    """The chance of the event by each of `times`; NaN where no row was followed that far."""
    distinct, level = np.unique(time, return_inverse=True)
    at_risk = np.bincount(level)[::-1].cumsum()[::-1]
    surviving = np.append(1, np.cumprod(1 - np.bincount(level, event) / at_risk))
    found = 1 - surviving[np.searchsorted(distinct, times, "right")]
    return np.where((times <= distinct.max(initial=-1)) | (found == 1), found, np.nan)


def status_at(time: np.ndarray, event: np.ndarray, horizon: Any) -> tuple[np.ndarray, np.ndarray]:
    """Whether each row had the event by the horizon, and its weight: 0 if it was censored before.
    Of an event and a censoring at one time, the event comes first."""
    distinct, level = np.unique(time, return_inverse=True)
    at_risk = np.bincount(level)[::-1].cumsum()[::-1] - np.bincount(level, event)
    followed = np.append(1, np.cumprod(1 - np.bincount(level, ~event) / at_risk.clip(min=1)))
    had = event & (time <= horizon)
    chances = followed[np.searchsorted(distinct, np.minimum(time, horizon))]
    weights = (had | (time >= horizon)) / chances
    return had, weights if weights.sum() > 0.999 * len(time) else np.full(len(time), np.nan)


def _later(order: np.ndarray, ranks: np.ndarray, counted: np.ndarray) -> np.ndarray:
    """(2, rows): how many `counted` rows come later in the order, and of those how many rank
    lower, with a tie as half. It compares the halves of ever larger spans, as a merge sort does."""
    found, size = np.zeros((2, len(order))), ranks.max() + 1
    for bit in range(int(order.max()).bit_length()):
        span = order >> bit
        keys, own = np.sort((span * size + ranks)[counted]), span % 2 == 0
        first, rank = (span[own] + 1) * size, ranks[own]
        start, low, high, end = (
            np.searchsorted(keys, first + k) for k in (0, rank, rank + 1, size)
        )
        found[:, own] += end - start, (low + high) / 2 - start
    return found


def pairs(
    time: np.ndarray, event: np.ndarray, risks: np.ndarray, as_the_later: bool = False
) -> np.ndarray:
    """(2, rows): the pairs in which a row had its event before the other's follow-up ended, and
    those of them in which it had the higher risk. With `as_the_later`, those in which it is the
    other."""
    order = 2 * np.unique(time, return_inverse=True)[1] + ~event
    ranks = np.unique(risks, return_inverse=True)[1]
    if as_the_later:
        return _later(order.max() - order, ranks.max() - ranks, event)
    return _later(order, ranks, np.ones(len(time), bool)) * event


def concordance(time: np.ndarray, event: np.ndarray, risks: np.ndarray) -> float:
    if not len(time):
        return np.nan
    comparable, concordant = pairs(time, event, risks).sum(axis=1)
    return float(ratio(concordant, comparable))


@dataclass(frozen=True)
class Times(Evaluator):
    """A metric without a horizon in its name is at the last."""

    def summarise(self, scores: Array, predictions: Array, held_out: HeldOut) -> dict[str, Array]:
        task = held_out.task
        risks = task.risks(scores)
        at_horizons = [risks[..., task.ends.index(horizon)] for horizon in task.horizons]
        return {
            "risks": namespace(scores).stack(at_horizons, 1),
            "loss": HAZARD.of_log_odds(scores, held_out.targets).mean(axis=-1),
        }

    def metrics(self, summary: dict[str, np.ndarray], held_out: HeldOut) -> dict[str, float]:
        rows, horizons = held_out.on_host, held_out.task.horizons
        assert rows.values is not None
        time, event = rows.values[:, 2], rows.labels == 1
        found = {"loss": float(summary["loss"])}
        for horizon, risks in zip(horizons, summary["risks"], strict=True):
            when = np.float32(horizon)
            had, weights = status_at(time, event, when)
            own = {
                "brier": np.mean(weights * (risks - had) ** 2),
                "calibration/mean_error": risks.mean() - kaplan_meier(time, event, when),
                "calibration/slope": logistic_line(logit(risks), weights, weights * had)[1],
            }
            found |= {at(name, horizon): value for name, value in own.items()} | own
        found["c_index"] = concordance(time, event, risks)
        for place, group in enumerate(held_out.group_names):
            its = rows.groups == place
            observed = kaplan_meier(time[its], event[its], when) if its.any() else np.nan
            found[f"calibration/mean_error/{group}"] = ratio(risks @ its, its.sum()) - observed
            found[f"fairness/c_index/{group}"] = concordance(time[its], event[its], risks[its])
        return found
