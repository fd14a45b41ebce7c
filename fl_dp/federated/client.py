"""One client: its rows, and the only steps that it will take on them.

Where ε protects people, a client trains on one row of each person. DP-SGD then samples people, and
each adds at most one clipped gradient to a step, so the accountant and the clipping stay as they
are.
"""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from fl_dp.arrays import Array
from fl_dp.data.dataset import Dataset, Split
from fl_dp.engines.lane import Lane
from fl_dp.federated.round import ClientPlan
from fl_dp.federated.statistics import Steering
from fl_dp.streams import Streams


class People(NamedTuple):
    """A client's rows, sorted by person, with each person's blank rows last."""

    rows: np.ndarray
    starts: np.ndarray
    usable: np.ndarray  # how many of each person's rows are not blank

    @classmethod
    def of(cls, rows: np.ndarray, people: np.ndarray, train: Split) -> "People":
        blank = np.zeros(len(rows), bool) if train.blank is None else train.blank[rows]
        order = np.lexsort((blank, people[rows]))
        _, starts, person = np.unique(people[rows[order]], return_index=True, return_inverse=True)
        return cls(rows[order], starts, np.bincount(person, ~blank[order], len(starts)))

    def one_row_each(self, streams: Streams) -> np.ndarray:
        draws = streams.generator("people").random(len(self.starts))
        return self.rows[self.starts + (draws * self.usable).astype(int)]


@dataclass(frozen=True, eq=False)
class Client(ClientPlan):
    # Indices into the training rows, one for each row or person that the plan counts. An audit's
    # come last.
    rows: np.ndarray = field(kw_only=True)
    people: People | None = field(default=None, kw_only=True)  # to draw anew from, in each round

    def lane(
        self, start: Array, steering: Steering, streams: Streams, drift: Array, data: Dataset
    ) -> Lane:
        """Its local steps in one round. Whatever the server asks, the noise is its ledger's."""
        schedule, step = self.schedule, steering.step
        if self.clip_norm < np.inf and steering.clip_norm != self.clip_norm:
            if not 0 < steering.clip_norm < np.inf:
                raise ArithmeticError(f"a controller set the clip norm to {steering.clip_norm:g}")
            schedule = replace(schedule, clip_norm=steering.clip_norm)
        rows = self.people.one_row_each(streams) if self.people else self.rows
        if data.train.blank is not None and (blank := data.train.blank[rows]).any():
            if blank.all():  # an engine needs some rows, so these stay, with no weight
                step = replace(step, class_weights=(0.0,) * len(data.classes))
            else:
                rows = rows[~blank]
                schedule = replace(schedule, rows=len(rows), blanks=int(blank.sum()))
        return Lane(start, rows, schedule, streams, step, drift)
