"""What the methods that weight rows by group and label have in common."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fl_dp.arrays import Array
from fl_dp.evaluation.tally import count_outcomes
from fl_dp.federated.round import Memory
from fl_dp.federated.statistics import Answers, ScoredRows, Steering

MOST_WEIGHT = 10.0


def counts_by_group(rows: ScoredRows, predictions: Array, groups: int) -> Array:
    """(group, label is positive, prediction is positive). A row of no group is not counted."""
    return count_outcomes(rows.groups + 1, rows.labels, predictions[None], groups + 1)[0, 1:]


def no_sizes(clients: int, *shape: int) -> Memory:
    return {"sizes": np.zeros((clients, *shape)), "answers": np.zeros(clients)}


def with_sizes(memory: Memory, answers: Answers, sizes: np.ndarray) -> Memory:
    """Sizes do not change, so each client's is the mean of all that it has said so far."""
    places = [client.index for client in answers.clients]
    means, counts = memory["sizes"].copy(), memory["answers"].copy()
    counts[places] += 1
    means[places] += (sizes - means[places]) / counts[places, None, None]
    return {"sizes": means, "answers": counts}


def weighted(steering: Steering, weights: np.ndarray) -> Steering:
    """With these weights of (group, label is positive), on top of any that it has."""
    product = (weights * np.array(steering.step.group_weights or 1.0)).tolist()
    return replace(steering, step=replace(steering.step, group_weights=tuple(map(tuple, product))))


def weight_metrics(family: str, weights: np.ndarray, groups: Sequence[str]) -> dict[str, float]:
    return {
        f"{family}/{label}_weight/{group}": weight
        for label, column in zip(("negative", "positive"), weights.T, strict=True)
        for group, weight in zip(groups, column, strict=True)
    }
