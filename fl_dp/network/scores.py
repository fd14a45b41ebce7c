"""A model's metrics on the sites' held-out rows, from histograms to which each row adds one.

The noisy counts are used as they are, negative ones too, since cutting them off would bias every
metric. Only the result is held within its range.
"""

import math
from collections.abc import Iterator

import numpy as np

from fl_dp.data.dataset import POSITIVE, Dataset, Split
from fl_dp.evaluation.fairness import fairness
from fl_dp.models.losses import sigmoid
from fl_dp.tasks.regression import Regression
from fl_dp.tasks.survival import Survival
from fl_dp.tasks.task import Task

Histograms = dict[str, np.ndarray]

_DRAWS, _BINS = 200, (10, 80)


def bins_for(rows: int, std: float) -> int:
    """As many as the noise allows, since wide bins lower an AUC. It is even, for an edge at 0.5."""
    return 2 * round(float(np.clip(math.sqrt(rows / std), *_BINS)) / 2)


def _risks(bins: int) -> np.ndarray:
    """Edges at even steps of log-odds. More bins reach further towards 0 and 1."""
    return np.r_[0, sigmoid(np.linspace(-1, 1, bins - 1) * 0.9 * math.sqrt(bins)), 1]


def _distances(bins: int) -> np.ndarray:
    """Edges of the errors, in the target's scale."""
    return 3 * np.linspace(0, 1, bins + 1) ** 2


def _targets(bins: int) -> np.ndarray:
    return np.linspace(-2, 2, bins + 1)


def _bins(values: np.ndarray, edges: np.ndarray) -> tuple[np.ndarray, int]:
    return np.searchsorted(edges[1:-1], values), len(edges) - 1


def _middles(edges: np.ndarray) -> np.ndarray:
    return (edges[1:] + edges[:-1]) / 2


def _counted(*axes: tuple[np.ndarray, int]) -> np.ndarray:
    places, shape = zip(*axes, strict=True)
    counts = np.zeros(shape)
    np.add.at(counts, tuple(own.astype(int) for own in places), 1)
    return counts


def histograms(
    task: Task, data: Dataset, rows: Split, outputs: np.ndarray, bins: int
) -> Histograms:
    """`outputs` is (rows, outputs). Without rows, it gives their shapes."""
    predicted, score = task.predict(outputs[None])[0], task.columns(outputs[None])["score"][0]
    if isinstance(task, Survival):
        lasted, event = rows.targets(0)[:, :2].T
        reached = (np.floor(lasted) - event, len(task.ends) + 1)  # intervals survived whole
        return {"times": _counted(reached, (event, 2), _bins(score, _risks(bins)))}
    if isinstance(task, Regression):
        targets = rows.targets(1)[:, 0]
        errors = _counted(_bins(abs(outputs[:, 0] - targets), _distances(bins)))
        return {"errors": errors, "targets": _counted(_bins(targets, _targets(bins)))}
    found, positive = {}, (rows.labels == POSITIVE, 2)
    if data.has_positive:
        found["risks"] = _counted(positive, _bins(score, _risks(bins)))
    if len(data.classes) > 2:
        found["right"] = _counted((predicted == rows.labels, 2))
    if data.groups:
        groups = rows.groups + 1, len(data.groups) + 1
        found["groups"] = _counted(groups, positive, (predicted == POSITIVE, 2))[1:]
    return found


def metrics_of(task: Task, data: Dataset, counts: Histograms, std: float) -> dict[str, float]:
    """Each with `metric_noise/NAME`: how far noise of this size moves it, as a standard error."""
    generator = np.random.default_rng(0)
    with np.errstate(all="ignore"):
        found = dict(_metrics(task, data, counts))
        again = [
            dict(_metrics(task, data, {k: generator.normal(own, std) for k, own in counts.items()}))
            for _ in range(_DRAWS)
        ]
    spreads = {name: np.ma.masked_invalid([each[name] for each in again]).std() for name in found}
    return found | {
        f"metric_noise/{k}": float(np.ma.filled(v, np.nan))
        for k, v in spreads.items()
        if k.count("/") < 2
    }


def _metrics(task: Task, data: Dataset, counts: Histograms) -> Iterator[tuple[str, float]]:
    if isinstance(task, Survival):
        events, everyone = counts["times"][:, 1], counts["times"].sum(axis=1)
        later = everyone[::-1].cumsum(axis=0)[::-1] - everyone
        ordered = sum(_pairs_above(*both) for both in zip(events, later, strict=True))
        yield "c_index", np.clip(ordered / (events.sum(axis=1) @ later.sum(axis=1)), 0, 1)
    if isinstance(task, Regression):
        errors, targets = (counts[name] / counts[name].sum() for name in ("errors", "targets"))
        distances = _middles(_distances(len(errors)))
        squared, middles = max(errors @ distances**2, 0), _middles(_targets(len(targets)))
        yield "mse", squared * task.scale**2
        yield "mae", max(errors @ distances, 0) * task.scale
        yield "r2", 1 - squared / abs(targets @ middles**2 - (targets @ middles) ** 2)
    if "risks" in counts:
        yield from _of_risks(counts["risks"], two_classes="right" not in counts)
    if "right" in counts:
        yield "accuracy", np.clip(counts["right"][1] / counts["right"].sum(), 0, 1)
    if "groups" in counts:
        outcomes = counts["groups"].clip(min=0)  # its rates must be shares
        yield from fairness(outcomes, data.groups, data.privileged, data.favourable).items()


def _pairs_above(higher: np.ndarray, lower: np.ndarray) -> float:
    """Of two histograms of risks. A pair in one bin counts half."""
    return float(higher @ (lower.cumsum() - lower / 2))


def _of_risks(counts: np.ndarray, two_classes: bool) -> Iterator[tuple[str, float]]:
    (no, yes), risks, rows = counts, _middles(_risks(counts.shape[1])), counts.sum()
    shares = {
        "roc_auc": _pairs_above(yes, no) / (yes.sum() * no.sum()),
        "brier": (yes @ (1 - risks) ** 2 + no @ risks**2) / rows,
    }
    if two_classes:
        called = risks > 0.5
        shares["accuracy"] = (yes @ called + no @ ~called) / rows
        shares["f1"] = 2 * (yes @ called) / (yes.sum() + (yes + no) @ called)
    yield from ((name, np.clip(share, 0, 1)) for name, share in shares.items())
    yield "calibration/mean_error", ((yes + no) @ risks - yes.sum()) / rows
