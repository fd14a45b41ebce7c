"""The truth about rows that models are scored on, on the engine's device."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from fl_dp.arrays import Array
from fl_dp.data.dataset import Dataset, Split
from fl_dp.evaluation.chance import GroupSizes
from fl_dp.evaluation.rows import PredictedRows
from fl_dp.evaluation.tally import is_positive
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
    _put: Callable[[np.ndarray], Array]  # copies an array to the device
    favourable: int  # the class that people want
    has_positive: bool  # whether one class is the positive one
    task: Any  # a `Task`, which is defined above this package

    @classmethod
    def of(
        cls,
        data: Dataset,
        rows: Split,
        loss: Loss,
        put: Callable[[np.ndarray], Array],
        task: Any = None,
    ) -> "HeldOut":
        """Put some rows of `data` on a device, with `put`. An evaluator needs the `task` too."""
        labels, groups = (array.astype(np.int64) for array in (rows.labels, rows.groups))
        return cls(
            put(labels),
            put(groups),
            put(replace(rows, values=None).targets(len(data.classes))),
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

    @property
    def has_classes(self) -> bool:
        """Whether the targets are classes, as they are if the task's reader gave no `values`."""
        return self.on_host.values is None

    def predicted_rows(self, columns: Mapping[str, Array]) -> PredictedRows:
        """Read these rows' columns of predictions.parquet as the rows that a `Metric` takes."""
        rows = self.task.predicted_rows(columns, self.has_positive)
        # A task of the user's may not know that it has classes, and so a positive one.
        return replace(rows, has_positive=self.has_positive) if self.has_classes else rows

    @cached_property
    def targets(self) -> Array:
        """The targets that the loss compares the scores with."""
        return self.one_hot if self.on_host.values is None else self._put(self.on_host.values)

    @cached_property
    def coins(self) -> Array:
        """A uniform draw for each row, for a randomised decision. All models share them."""
        return self._put(np.random.default_rng(0).random(len(self.on_host)))

    @cached_property
    def group_sizes(self) -> np.ndarray:
        """The number of rows by (group, label is positive), on the host."""
        if not self.group_names:
            return np.zeros((0, 2), np.intp)
        return GroupSizes.of(self.group_names, self.on_host.groups, self.on_host.labels).sizes

    @cached_property
    def true_columns(self) -> dict[str, np.ndarray]:
        """The columns of predictions.parquet that hold each row's truth, on the host."""
        rows = self.on_host
        return {"label": rows.labels, **self.task.truth(rows.targets(len(self.class_names)))}

    @cached_property
    def indices_by_group(self) -> dict[str, np.ndarray]:
        """The indices of each group's rows, on the host."""
        groups = self.on_host.groups
        return {name: np.flatnonzero(groups == i) for i, name in enumerate(self.group_names)}

    @cached_property
    def rows_of_class(self) -> list[Array]:
        """The indices of each class's rows."""
        labels = self.on_host.labels
        return [self._put(np.flatnonzero(labels == i)) for i in range(len(self.class_names))]

    @cached_property
    def rows_of_group(self) -> list[tuple[Array, Array]]:
        """The indices of each group's rows, and those of its positive rows."""
        positive = is_positive(self.on_host.labels)
        return [
            (self._put(indices), self._put(indices[positive[indices]]))
            for indices in self.indices_by_group.values()
        ]
