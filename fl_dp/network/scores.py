"""A model's metrics on the sites' held-out rows, from histograms to which each row adds one.

The noisy counts are used as they are, negative ones too, since cutting them off would bias every
metric. Only the result is held within its range.
"""

from collections.abc import Iterator

import numpy as np

from fl_dp.data.dataset import POSITIVE, Dataset, Split
from fl_dp.evaluation.fairness import fairness
from fl_dp.tasks.regression import Regression
from fl_dp.tasks.survival import Survival
from fl_dp.tasks.task import Task

Histograms = dict[str, np.ndarray]

_RISKS = np.array([0, 0.03, 0.08, 0.15, 0.25, 0.37, 0.5, 0.63, 0.75, 0.87, 1])
_DISTANCES = np.array([0, 0.1, 0.2, 0.3, 0.45, 0.6, 0.8, 1, 1.3, 1.7, 2.2, 3])  # in the scale
_TARGETS = np.linspace(-2, 2, 17)
_DRAWS = 200


def _bins(values: np.ndarray, edges: np.ndarray) -> tuple[np.ndarray, int]:
    return np.searchsorted(edges[1:-1], values), len(edges) - 1


def _middles(edges: np.ndarray) -> np.ndarray:
    return (edges[1:] + edges[:-1]) / 2


def _counted(*axes: tuple[np.ndarray, int]) -> np.ndarray:
    places, shape = zip(*axes, strict=True)
    counts = np.zeros(shape)
    np.add.at(counts, tuple(own.astype(int) for own in places), 1)
    return counts


def histograms(task: Task, data: Dataset, rows: Split, outputs: np.ndarray) -> Histograms:
    """`outputs` is (rows, outputs). Without rows, it gives their shapes."""
    predicted, score = task.predict(outputs[None])[0], task.columns(outputs[None])["score"][0]
    if isinstance(task, Survival):
        lasted, event = rows.targets(0)[:, :2].T
        reached = (np.floor(lasted) - event, len(task.ends) + 1)  # intervals survived whole
        return {"times": _counted(reached, (event, 2), _bins(score, _RISKS))}
    if isinstance(task, Regression):
        targets = rows.targets(1)[:, 0]
        errors = _counted(_bins(abs(outputs[:, 0] - targets), _DISTANCES))
        return {"errors": errors, "targets": _counted(_bins(targets, _TARGETS))}
    found, positive = {}, (rows.labels == POSITIVE, 2)
    if data.has_positive:
        found["risks"] = _counted(positive, _bins(score, _RISKS))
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
        squared, middles = max(errors @ _middles(_DISTANCES) ** 2, 0), _middles(_TARGETS)
        yield "mse", squared * task.scale**2
        yield "mae", max(errors @ _middles(_DISTANCES), 0) * task.scale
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
    (no, yes), risks, rows = counts, _middles(_RISKS), counts.sum()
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
