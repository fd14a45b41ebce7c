"""A user's metrics, kept with a run's predictions so that a report need not run their code.

A report is made in a later process, from a store that others may have written. So a run computes
what intervals and results by site need, while it has the user's code, and keeps that as further
columns of predictions.parquet.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from fl_dp.evaluation.metric import Metric
from fl_dp.evaluation.rows import PredictedRows
from fl_dp.evaluation.sites import is_judged

_SITE_COLUMNS = "client", "site"


def _column(metric: Metric, quantity: str, scope: str) -> str:
    return f"{metric.name}: {quantity} within {scope}"


class StoredMetric(Metric):
    """Stands in for a user's metric, by reading the columns that `stored_columns` made."""

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "StoredMetric":
        """Rebuild a metric from the fields that a run stored."""
        values: dict[str, Any] = {
            name: tuple(value) if isinstance(value, list) else value
            for name, value in fields.items()
        }
        return cls(**values)

    def applies_to(self, rows: PredictedRows) -> bool:
        return _column(self, "influence", "all") in rows.columns

    def value(self, rows: PredictedRows) -> float:
        return self._read(rows, "value")[0]

    def influence(self, rows: PredictedRows) -> np.ndarray:
        return self._read(rows, "influence")

    def _read(self, rows: PredictedRows, quantity: str) -> np.ndarray:
        return rows.columns.get(_column(self, quantity, rows.scope), np.full(len(rows), np.nan))


def stored_columns(metrics: Iterable[Metric], rows: PredictedRows) -> dict[str, np.ndarray]:
    """Compute each row's influence on the metrics, overall and within its group, client and site.

    Each row also gets the value at its client and site. One that is too small to be judged gets no
    interval, and so its rows have no influence.
    """
    columns = {}
    for metric in metrics:
        columns[_column(metric, "influence", "all")] = metric.influence(rows)
        if metric.by_group:
            columns[_column(metric, "influence", "group")] = influence = np.zeros(len(rows))
            for indices in rows.indices_by("group").values():
                influence[indices] = metric.influence(rows.subset(indices, "group"))
        for scope in _SITE_COLUMNS:
            if metric.by_site and scope in rows.columns:
                columns |= _at_sites(metric, rows, scope)
    return columns


def _at_sites(metric: Metric, rows: PredictedRows, scope: str) -> dict[str, np.ndarray]:
    values, influence = np.full((2, len(rows)), np.nan)
    for indices in rows.indices_by(scope).values():
        site = rows.subset(indices, scope)
        if is_judged(site):
            influence[indices] = metric.influence(site)
        if is_judged(site) or not metric.needs_many_rows:
            values[indices] = metric.value(site)
    return {_column(metric, "value", scope): values, _column(metric, "influence", scope): influence}
