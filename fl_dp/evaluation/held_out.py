"""The truth about rows that models are scored on, on the engine's device."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from fl_dp.arrays import Array
from fl_dp.data.dataset import POSITIVE, Dataset, Split
from fl_dp.evaluation.chance import GroupSizes
from fl_dp.models.losses import Loss


@dataclass(frozen=True, eq=False)
class HeldOut:
    """The held-out rows, or the validation rows. No client trains on either."""

    labels: Array  # (rows,), indices into `class_names`
    groups: Array  # (rows,), indices into `group_names`
    one_hot: Array  # (rows, classes), true at each row's label
    class_names: tuple[str, ...]
    group_names: tuple[str, ...]  # empty without a protected attribute
    privileged: int
    loss: Loss
    on_host: Split
    _put: Callable[[np.ndarray], Array]
    favourable: int
    has_positive: bool  # whether one class is the positive one
    task: Any

    @classmethod
    def of(
        cls,
        data: Dataset,
        rows: Split,
        loss: Loss,
        put: Callable[[np.ndarray], Array],
        task: Any = None,
    ) -> "HeldOut":
        labels, groups = (array.astype(np.int64) for array in (rows.labels, rows.groups))
        arrays = (
            put(labels),
            put(groups),
            put(replace(rows, values=None).targets(len(data.classes))),
        )
        return cls(
            *arrays,
            data.classes,
            data.groups,
            data.privileged,
            loss,
            rows,
            put,
            data.favourable,
            data.has_positive,
            task,
        )

    @cached_property
    def targets(self) -> Array:
        """What the loss compares the scores with."""
        return self.one_hot if self.on_host.values is None else self._put(self.on_host.values)

    @cached_property
    def coins(self) -> Array:
        """For a randomised decision. Every model gets the same, so that comparisons are paired."""
        return self._put(np.random.default_rng(0).random(len(self.on_host)))

    @cached_property
    def group_sizes(self) -> np.ndarray:
        """(group, label is positive), on the host."""
        if not self.group_names:
            return np.zeros((0, 2), np.intp)
        return GroupSizes.of(self.group_names, self.on_host.groups, self.on_host.labels).sizes

    @cached_property
    def rows_of_class(self) -> list[Array]:
        labels = self.on_host.labels
        return [self._put(np.flatnonzero(labels == each)) for each in range(len(self.class_names))]

    @cached_property
    def rows_of_group(self) -> list[tuple[Array, Array]]:
        """For each group, all its rows and its positive ones."""
        positive = self.on_host.labels == POSITIVE
        within = [self.on_host.groups == group for group in range(len(self.group_names))]
        return [
            (self._put(np.flatnonzero(own)), self._put(np.flatnonzero(own & positive)))
            for own in within
        ]
