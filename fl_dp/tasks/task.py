"""The interface of a task. Each is one module, and a YAML file in conf/task/.

Whatever depends on the kind of target is a member of this class, so nothing else tests a task's
type. A subclass must give `loss`, `read`, `outputs` and `predict`, and the rest have defaults.
Where its reader gives no `values`, the target is a class, and it is measured as one.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import pandas as pd

from fl_dp.arrays import Array
from fl_dp.data.dataset import POSITIVE, Dataset, Split
from fl_dp.data.encoding.schema import Schema
from fl_dp.data.labels import Outcome
from fl_dp.data.names import first_few
from fl_dp.evaluation.class_summary import CLASS_METRICS, measure_classes, summarise_classes
from fl_dp.evaluation.evaluator import Evaluator
from fl_dp.evaluation.held_out import HeldOut
from fl_dp.evaluation.histograms import Axis, Counts
from fl_dp.evaluation.metric import Metric
from fl_dp.evaluation.metrics import LOSS
from fl_dp.evaluation.rows import PredictedRows
from fl_dp.models.losses import Loss


class Coefficients(NamedTuple):
    """A linear model, in the terms in which its export explains it."""

    weights: np.ndarray  # (inputs, sums)
    intercepts: np.ndarray  # (sums,)
    titles: list[str]  # of the sums
    meaning: str  # a sentence on how a prediction follows from them


class Effect(NamedTuple):
    """What each input of a linear model adds to the one number that a report draws."""

    label: str
    weights: np.ndarray  # (inputs,)


@dataclass(frozen=True)
class Task:
    """What a target means. Scores are (models, rows, outputs), on the engine's device."""

    revision: ClassVar[int] = 1
    loss: ClassVar[Loss]
    # Whether it is known to predict classes where there is no table to ask, as by a stored model.
    has_classes: ClassVar[bool] = False
    predicts_risks: ClassVar[bool] = False  # whether a row's `score` is the chance of an event
    # The settings under `dataset` that mean nothing for it, and so are refused.
    unused_settings: ClassVar[tuple[str, ...]] = ("event", "competing", "entry", "horizons")
    # The usual norms of a row's `derivatives`, beyond which they are clipped. A task without them
    # is not recalibrated.
    derivative_bounds: ClassVar[tuple[float, ...]] = ()

    evaluator: ClassVar[Evaluator] = Evaluator()  # what `metrics=standard` means for it
    metrics: ClassVar[tuple[Metric, ...]] = CLASS_METRICS  # built-in ones that `measure` may give
    headline: ClassVar[str] = LOSS  # the metric by which tuning chooses, unless told otherwise

    gives: ClassVar[str] = "a number"  # what a stored model says that it predicts
    export_key: ClassVar[str] = ""  # under which an export's encoding.json has the task's fields
    export_rule: ClassVar[str] = (  # how that file says that outputs become a prediction
        "The outputs are raw: the task that the model was trained for gives their units."
    )

    # Reading the target

    def configured(self, schema: Schema) -> Self:
        """Return the task with what it takes from the settings under `dataset`."""
        return self

    def read(self, column: pd.Series, positive: Sequence[object], notes: list[str]) -> Outcome:
        """Read the target's cells as what a model learns. The split is stratified by the labels."""
        raise NotImplementedError

    def fitted(self, data: Dataset) -> "Task":
        """Return the task with what it takes from the table's schema. The model stores that."""
        return self

    def encode(self, values: np.ndarray) -> np.ndarray:
        """Turn the `values` that were read into the targets that the loss is given."""
        return values

    def describe(self, data: Dataset) -> list[str]:
        """Return the lines about the target that are printed before training."""
        if data.test.values is not None:
            return []
        marks = {POSITIVE: "positive"} if data.has_positive else {}
        lines = [f"classes: {shares_in_words(data.classes, data.held_out.labels, marks)}"]
        if data.favourable != POSITIVE:
            lines.append(f"favourable: {data.classes[data.favourable]}")
        return lines

    # Training

    def outputs(self, classes: Sequence[str]) -> int:
        """Return how many scores a model gives a row."""
        raise NotImplementedError

    def most_rate(self, squared_norm: float, linear: bool) -> float:
        """Return the most that `training.lr=auto` may be, for rows of about this squared norm."""
        return 0.5

    def link(self, scores: Array) -> Array:
        """Apply an affine map to each row's scores.

        It becomes part of the stored model, and all the methods below are given its result.
        """
        return scores

    def derivatives(self, scores: Array, targets: Array) -> tuple[Array, Array, Array]:
        """Return what recalibration needs, as three arrays in the shape of the scores.

        They are the scores without any part that has no effect, the slope of a row's loss in each,
        and a bound on its curvature there.
        """
        raise NotImplementedError

    # Predicting

    def predict(self, scores: Array) -> Array:
        """Return each row's prediction, as (models, rows)."""
        raise NotImplementedError

    def columns(self, scores: Array) -> dict[str, Array]:
        """Return what else predictions.parquet keeps of a model, each as (models, rows).

        Rows are ranked by the column `score`.
        """
        return {"score": self.predict(scores)}

    def truth(self, targets: np.ndarray) -> dict[str, np.ndarray]:
        """Return what predictions.parquet keeps of each row's target, besides its label."""
        return {}

    def decode(self, predictions: np.ndarray, classes: Sequence[str]) -> np.ndarray:
        """Put one model's predictions in the terms of the user's column."""
        return predictions

    @property
    def last_horizon(self) -> float | None:
        """The time by which a prediction gives the risk, for a task that has `risks_by_time`."""
        return None

    def risks_by_time(self, scores: Array) -> dict[float, Array]:
        """Return each row's chance of the event by each of some times, if the task has times."""
        return {}

    # Measuring

    def predicted_rows(self, columns: Mapping[str, Array], has_positive: bool) -> PredictedRows:
        """Read the columns of predictions.parquet as the rows that a `Metric` takes."""
        return PredictedRows(columns)

    def main_metrics(self, has_positive: bool) -> tuple[Metric, ...]:
        """Return the metrics by which a report judges a site. The first also ranks settings."""
        return ()

    def summarise(self, scores: Array, predictions: Array, held_out: HeldOut) -> dict[str, Array]:
        """Reduce the scores on the device to arrays of (models, ...), for `measure`."""
        if held_out.has_classes:
            return summarise_classes(scores, predictions, held_out)
        return {LOSS: held_out.loss.value(scores, held_out.targets).mean(axis=-1)}

    def measure(self, summary: dict[str, np.ndarray], held_out: HeldOut) -> dict[str, float]:
        """Compute one model's standard metrics on the host, from its part of the summary.

        They are a classifier's if the targets are classes, and otherwise only the loss.
        """
        if held_out.has_classes:
            return measure_classes(summary, held_out)
        return {LOSS: float(summary[LOSS])}

    def score_histograms(
        self, data: Dataset, rows: Split, outputs: np.ndarray, bins: int
    ) -> dict[str, list[Axis]]:
        """Describe the histograms from which real sites' metrics are estimated.

        Each is a list of axes: every row's index along the axis, and its length. `outputs` is
        (rows, outputs), and only what is public may be read from `data`. A row's indices must
        depend on that row alone, and no value may raise an error. -1 leaves the row uncounted.
        """
        return {}

    def metrics_from_histograms(self, data: Dataset, counts: Counts) -> dict[str, float]:
        """Estimate metrics from the noisy counts of `score_histograms`, which may be negative."""
        return {}

    # Explaining what was stored

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        """Rebuild the task from the fields that a model or an export keeps of it."""
        values = {field.name: stored[field.name] for field in fields(cls) if field.name in stored}
        return cls(**{name: tuple(v) if isinstance(v, list) else v for name, v in values.items()})

    @classmethod
    def from_logged(cls, metrics: Collection[str]) -> Self:
        """Rebuild as much of the task as a report needs, from the names of a run's metrics."""
        return cls()

    def coefficients(
        self, weights: np.ndarray, biases: np.ndarray, about: Mapping[str, Any]
    ) -> Coefficients:
        """Explain a linear model's weights of (inputs, outputs). `about` is its encoding.json."""
        titles = [f"output {index + 1}" for index in range(len(biases))]
        return Coefficients(weights, biases, titles, "It is raw.")

    def effect(
        self, weights: np.ndarray, target: str, classes: Sequence[str], has_positive: bool
    ) -> Effect | None:
        """Reduce weights of (inputs, outputs) to their effect on one number, if any stands out."""
        return None


def shares_in_words(names: Sequence[str], indices: np.ndarray, marks: Mapping[int, str]) -> str:
    """List the share of the rows that each name has, as in "no 70.0%, yes 30.0% (positive)"."""
    shares = np.bincount(indices[indices >= 0], minlength=len(names)) / len(indices)
    items = [f"{name} {share:.1%}" for name, share in zip(names, shares, strict=True)]
    for index, mark in marks.items():
        items[index] += f" ({mark})"
    return first_few(items)
