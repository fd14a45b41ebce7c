"""Predictions beside the truth, with a weight for each row. A metric is a function of these."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd

from fl_dp.arrays import Array
from fl_dp.evaluation.tally import is_positive


@dataclass(frozen=True, eq=False)
class PredictedRows:
    """The columns of predictions.parquet, for some rows and one model.

    Here a row's `score` is the risk that it is positive. A task whose scores predict something
    else subclasses this, and says what in `outcomes`.
    """

    columns: Mapping[str, Array]  # the last axis of each is the rows
    has_positive: bool = False  # whether the label 1 marks a positive class or an event
    uneven_weights: np.ndarray | None = None  # None while every row weighs 1
    scope: str = "all"  # or the column, such as "client", in which these rows have one value

    def __len__(self) -> int:
        return next(iter(self.columns.values())).shape[-1]

    def __getitem__(self, column: str) -> Array:
        return self.columns[column]

    @property
    def labels(self) -> np.ndarray:
        """Each row's true class, as an index."""
        return self["label"]

    @property
    def predictions(self) -> Array:
        """Each row's predicted class, quantity or risk."""
        return self["prediction"]

    @property
    def scores(self) -> Array:
        """The numbers by which the model ranks the rows."""
        return self["score"]

    @cached_property
    def weights(self) -> np.ndarray:
        """How many rows each row stands for. A noisy count can make a weight negative."""
        return np.ones(len(self)) if self.uneven_weights is None else self.uneven_weights

    @cached_property
    def positive(self) -> np.ndarray:
        """Whether each row is of the positive class, or had the event."""
        return is_positive(self.labels)

    @property
    def outcomes(self) -> Array:
        """The values that the scores should match."""
        return self.positive

    @property
    def outcome_weights(self) -> Array:
        """A factor on each row's weight, which makes up for rows whose outcome was not seen."""
        return 1.0

    @property
    def observed(self) -> Array:
        """The mean outcome."""
        return self.mean(self.outcomes)

    def expected(self, predictions: Array) -> Array:
        """Take the mean of a prediction for each row, over the same population as `observed`."""
        return self.mean(predictions)

    def influence_on_outcome_mean(self, values: np.ndarray) -> np.ndarray:
        """Return each row's influence on the mean of these values under the `outcome_weights`.

        Those weights are taken as known.
        """
        weighted = self.outcome_weights * values
        return (weighted - weighted.mean()) / len(self)

    @property
    def influence_on_mean_error(self) -> np.ndarray:
        """Each row's influence on the `expected` score less what is `observed`."""
        outcomes, weights = self.outcomes, self.outcome_weights
        errors = self.scores - weights * (outcomes - np.mean(weights * outcomes))
        return (errors - errors.mean()) / len(self)

    @cached_property
    def errors(self) -> Array:
        """How far each score lies above its outcome."""
        return self.scores - self.outcomes

    @cached_property
    def ranks(self) -> np.ndarray:
        """Each score's place among the distinct scores, from 0 for the lowest."""
        return np.unique(self.scores, return_inverse=True)[1]

    @cached_property
    def weights_by_rank(self) -> tuple[np.ndarray, np.ndarray]:
        """The weight of the positive rows, and that of the negative ones, at each rank."""
        positives = np.bincount(self.ranks, self.weights * self.positive)
        return positives, np.bincount(self.ranks, self.weights * ~self.positive)

    @property
    def by_horizon(self) -> dict[float, "PredictedRows"]:
        """The same rows with their risks by each horizon as the scores, if they have horizons."""
        return {}

    @property
    def risks_by_time(self) -> dict[float, np.ndarray]:
        """Each row's predicted risk by each of some times, if the rows were followed over time."""
        return {}

    def observed_by(self, times: Array) -> np.ndarray:
        """Estimate the share of the rows that had the event by each of these times."""
        raise NotImplementedError

    def mean(self, values: Array) -> Array:
        """Take the weighted mean of a value for each row. Without rows, it is NaN."""
        if self.uneven_weights is None:
            return values.sum(axis=-1) / (len(self) or np.nan)
        return values @ self.weights / (self.weights.sum() or np.nan)

    def reweighted(self, weights: np.ndarray) -> Self:
        """Return the same rows with these weights."""
        return replace(self, uneven_weights=weights)

    def subset(self, indices: Array, scope: str = "all") -> Self:
        """Return the rows at these indices. `scope` names the column that chose them, if any."""
        columns = {name: values[..., indices] for name, values in self.columns.items()}
        weights = None if self.uneven_weights is None else self.uneven_weights[indices]
        return replace(self, columns=columns, uneven_weights=weights, scope=scope)

    def indices_by(self, column: str) -> dict[str, np.ndarray]:
        """Find the rows that have each value of a column. A row without a value is in none."""
        codes, values = pd.factorize(self[column])
        order = np.argsort(codes, kind="stable")
        starts = np.searchsorted(codes[order], np.arange(len(values)))
        return dict(zip(values, np.split(order, starts)[1:], strict=True))
