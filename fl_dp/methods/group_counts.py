"""What the methods that count or weight rows by group and label have in common."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fl_dp.evaluation.decision import predict
from fl_dp.evaluation.tally import is_positive
from fl_dp.federated.round import Memory
from fl_dp.gate.client import Steering
from fl_dp.gate.query import Answers, Axis
from fl_dp.gate.rows import ScoredRows

MOST_WEIGHT = 10.0


def group_axis(rows: ScoredRows) -> Axis:
    """A histogram's axis of groups, on which a row of no known group is not counted."""
    return rows.groups, rows.group_count


def label_axis(rows: ScoredRows) -> Axis:
    """A histogram's axis that says whether a row's label is the positive class."""
    return is_positive(rows.labels), 2


def prediction_axis(rows: ScoredRows) -> Axis:
    """A histogram's axis that says whether a row is predicted to be positive."""
    return is_positive(predict(rows.scores[None])[0]), 2


def no_sizes(clients: int, *shape: int) -> Memory:
    """The memory of `with_sizes` before any client has answered, for counts of this shape."""
    return {"sizes": np.zeros((clients, *shape)), "answers": np.zeros(clients)}


def with_sizes(memory: Memory, answers: Answers, sizes: np.ndarray) -> Memory:
    """Each client's estimated counts, after it has given these noisy `sizes`.

    The true counts do not change, so the estimate is the mean of all that it has said so far.
    """
    places = [client.index for client in answers.clients]
    means, counts = memory["sizes"].copy(), memory["answers"].copy()
    counts[places] += 1
    means[places] += (sizes - means[places]) / counts[places, None, None]
    return {"sizes": means, "answers": counts}


def weighted(steering: Steering, weights: np.ndarray) -> Steering:
    """The steering with these weights of (group, label is positive), on top of any that it has."""
    product = (weights * np.array(steering.step.group_weights or 1.0)).tolist()
    return replace(steering, step=replace(steering.step, group_weights=tuple(map(tuple, product))))


def weight_metrics(family: str, weights: np.ndarray, groups: Sequence[str]) -> dict[str, float]:
    """The weights of (group, label is positive), as metrics whose names start with `family`."""
    return {
        f"{family}/{label}_weight/{group}": weight
        for label, column in zip(("negative", "positive"), weights.T, strict=True)
        for group, weight in zip(groups, column, strict=True)
    }
