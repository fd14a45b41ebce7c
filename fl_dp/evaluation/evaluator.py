"""The `metrics` group: from an engine's scores to a round's metrics."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from fl_dp.arrays import Array
from fl_dp.evaluation.held_out import HeldOut
from fl_dp.evaluation.metric import Metric, values_of

_COLUMN_PREFIX = "column/"  # marks the arrays of a summary that have a value for each row


@dataclass(frozen=True)
class Evaluator:
    """Computes the task's standard metrics, and those that a subclass lists in `declared`.

    A declared metric that defines its `value` needs nothing more. For any other, extend what both
    methods return.
    """

    revision: ClassVar[int] = 1
    declared: ClassVar[tuple[Metric, ...]] = ()  # its metrics that are not built in

    @property
    def computed(self) -> list[Metric]:
        """The declared metrics that define their `value`."""
        return [metric for metric in self.declared if metric.has_value]

    def summarise(self, scores: Array, predictions: Array, held_out: HeldOut) -> dict[str, Array]:
        """Reduce scores of (models, rows, outputs) and predictions of (models, rows) on the device.

        Each array of the result is (models, ...), and is then copied to the host.
        """
        summary = held_out.task.summarise(scores, predictions, held_out)
        if self.computed:
            columns = {"prediction": predictions, **held_out.task.columns(scores)}
            summary |= {_COLUMN_PREFIX + name: values for name, values in columns.items()}
        return summary

    def metrics(self, summary: dict[str, np.ndarray], held_out: HeldOut) -> dict[str, float]:
        """Compute one model's metrics from its part of the summary, on the host."""
        metrics = held_out.task.measure(summary, held_out)
        if self.computed:
            columns = held_out.true_columns | {
                name.removeprefix(_COLUMN_PREFIX): values
                for name, values in summary.items()
                if name.startswith(_COLUMN_PREFIX)
            }
            columns["group"] = np.array([*held_out.group_names, None])[held_out.on_host.groups]
            rows = held_out.predicted_rows(columns)
            values = values_of(self.computed, rows, held_out.indices_by_group)
            metrics |= {name: float(value) for name, value in values.items()}
        return metrics
