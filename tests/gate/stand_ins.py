"""A query that shows nothing but the gate's noise, rows that need no engine, and lanes for free."""

from dataclasses import dataclass

import numpy as np

from fl_dp.arrays import namespace
from fl_dp.gate.query import Query
from fl_dp.gate.rows import ScoredRows
from fl_dp.streams import Streams


@dataclass(frozen=True)
class Zeros(Query):
    size: int
    purpose: str = "statistics"
    key: str = "zeros"

    def answer(self, rows):
        return 0.0 * rows.labels.sum() + namespace(rows.labels).zeros(self.size)


def scored(groups_in_all=0, **columns):
    count = len(next(iter(columns.values())))
    columns = {"labels": np.zeros(count, int)} | columns
    return ScoredRows(columns.__getitem__, count, 0, groups_in_all)


def next_lanes(run):
    """The lanes of a run's next round, made past its gate, which would give them only once."""
    number, weights, participants, steering, _ = run.broadcast()
    return [
        run.clients[index].lane(weights, steering, Streams(run.state.seed, index, number), None)
        for index in participants
    ]
