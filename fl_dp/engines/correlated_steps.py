"""The batches and the noise of local steps whose schedule has a `Cycle`, for many lanes at once.

The engine draws each step's Gaussians as it does for DP-SGD. They are combined here, by the weights
from which the accountant worked out the sensitivity.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np

from fl_dp.accounting.schedule import Schedule
from fl_dp.arrays import Array
from fl_dp.engines.lane import Lane
from fl_dp.engines.recurrence import correlate, recurrence_of
from fl_dp.engines.step_parts import Memory

# The positions of each group's rows, which are sorted out once for a lane and end with it.
_members: WeakKeyDictionary[Lane, list[np.ndarray]] = WeakKeyDictionary()


@dataclass(frozen=True)
class CorrelatedSteps:
    """It implements `StepNoise`. Each client keeps `slots` earlier vectors of noise."""

    slots: int = 0

    @classmethod
    def for_all(cls, schedules: Iterable[Schedule]) -> "CorrelatedSteps":
        """Return the steps with as many slots as any of these clients' schedules needs."""
        cycles = {schedule.cycle for schedule in schedules if schedule.cycle}
        slots = (recurrence_of(cycle.correlation, cycle.steps).slots for cycle in cycles)
        return cls(max(slots, default=0))

    def init(self, weights: int, schedule: Schedule) -> Memory:
        """Return a client's empty slots."""
        return {"kept": np.zeros((self.slots, weights), np.float32)}

    def batch(self, lane: Lane, step: int) -> np.ndarray | None:
        """Return the positions in `lane.rows` of a sample of the group whose turn it is."""
        if not (cycle := lane.schedule.cycle):
            return None
        from fl_dp.engines.draws import poisson_positions  # Planning a job needs no Numba.

        if lane not in _members:
            groups = cycle.groups_of(lane.schedule.rows, lane.streams)
            ends = np.cumsum(np.bincount(groups, minlength=cycle.groups))
            _members[lane] = np.split(np.argsort(groups, kind="stable"), ends[:-1])
        members = _members[lane][(lane.steps_before + step) % cycle.groups]
        return members[poisson_positions(lane, step, len(members), cycle.rate_in_group)]

    def apply(
        self, fresh: Array, lanes: Sequence[Lane], step: int, memory: Memory
    ) -> tuple[Array, Memory]:
        """Return a step's unit noise, and the memory, which is changed in place."""
        steps = []
        for lane in lanes:
            assert lane.schedule.cycle  # a client without one takes no steps
            steps.append((lane.schedule.cycle, lane.steps_before + step))
        return correlate(fresh, memory["kept"], steps), memory
