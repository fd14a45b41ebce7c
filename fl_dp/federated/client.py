"""One client: its rows, and the only steps that it will take on them."""

from dataclasses import dataclass, field, replace

import numpy as np

from fl_dp.arrays import Array
from fl_dp.engines.lane import Lane
from fl_dp.federated.round import ClientPlan
from fl_dp.federated.statistics import Steering
from fl_dp.streams import Streams


@dataclass(frozen=True, eq=False)
class Client(ClientPlan):
    rows: np.ndarray = field(kw_only=True)  # indices into the training rows; an audit's come last

    def lane(self, start: Array, steering: Steering, streams: Streams, drift: Array) -> Lane:
        """Its local steps in one round. Whatever the server asks, the noise is its ledger's."""
        schedule = self.schedule
        if self.clip_norm < np.inf and steering.clip_norm != self.clip_norm:
            if not 0 < steering.clip_norm < np.inf:
                raise ArithmeticError(f"a controller set the clip norm to {steering.clip_norm:g}")
            schedule = replace(schedule, clip_norm=steering.clip_norm)
        return Lane(start, self.rows, schedule, streams, steering.step, drift)
