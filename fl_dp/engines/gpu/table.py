"""What the GPU needs to draw each lane's batches and noise."""

import math
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from fl_dp.engines.lane import Lane


class DrawTable(NamedTuple):
    """The lanes' rows, sampling rates and keys. All but `pool` have an entry for each lane."""

    pool: Tensor  # every client's rows, end to end
    first: Tensor  # where the lane's rows start in the pool
    rows: Tensor
    steps: Tensor
    gap_scale: Tensor  # 1 / ln(1 − sample rate), in float64
    in_order: Tensor
    secret: Tensor
    batch_key: Tensor  # (lanes, 8), of which Philox reads the first 4
    noise_key: Tensor


def _keys(lanes: Sequence[Lane], purpose: str) -> np.ndarray:
    keys = np.zeros((len(lanes), 8), np.uint32)
    for row, key in zip(keys, (lane.key(purpose) for lane in lanes), strict=True):
        row[: len(key)] = key
    return keys.view(np.int32)


class RowPool:
    """A store that keeps clients' rows on the device between rounds.

    It knows an array of rows by its identity, so such an array must never change.
    """

    def __init__(self, put: Callable[[np.ndarray], Tensor]) -> None:
        self._put = put
        self._pooled: dict[int, tuple[weakref.ref[np.ndarray], int]] = {}

    def table(self, lanes: Sequence[Lane]) -> DrawTable:
        """Build the lanes' table on the device, and upload any rows that are not there yet."""
        if not all(self._holds(lane.rows) for lane in lanes):
            self._refill([lane.rows for lane in lanes])
        rates = [lane.schedule.sample_rate for lane in lanes]
        columns: dict[str, np.ndarray] = {
            "first": np.array([self._pooled[id(lane.rows)][1] for lane in lanes], np.int64),
            "rows": np.array([len(lane.rows) for lane in lanes], np.int32),
            "steps": np.array([lane.schedule.steps for lane in lanes], np.int32),
            "gap_scale": np.array([1 / math.log1p(-rate) if rate < 1 else 0.0 for rate in rates]),
            "in_order": np.array([lane.schedule.in_order for lane in lanes], np.int32),
            "secret": np.array([lane.secret for lane in lanes], np.int32),
            "batch_key": _keys(lanes, "batches"),
            "noise_key": _keys(lanes, "noise"),
        }
        return DrawTable(
            self._pool, **{name: self._put(column) for name, column in columns.items()}
        )

    def _holds(self, rows: np.ndarray) -> bool:
        return id(rows) in self._pooled and self._pooled[id(rows)][0]() is rows

    def _refill(self, wanted: list[np.ndarray]) -> None:
        alive = [rows for kept, _ in self._pooled.values() if (rows := kept()) is not None]
        distinct = list({id(rows): rows for rows in [*alive, *wanted]}.values())
        self._pool = self._put(np.concatenate(distinct, dtype=np.int32))
        firsts = np.cumsum([0, *map(len, distinct)])
        self._pooled = {
            id(rows): (weakref.ref(rows), first)
            for rows, first in zip(distinct, firsts, strict=False)
        }
