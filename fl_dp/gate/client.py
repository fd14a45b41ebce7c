"""One client: what is public about it, which rows it has, and the steps that it takes on them.

Where ε protects people, a client trains on one row of each person. DP-SGD then samples people, and
each adds at most one clipped gradient to a step, so the accountant and the clipping stay as they
are.
"""

import math
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from fl_dp.accounting.ledger import Ledger
from fl_dp.accounting.schedule import Schedule
from fl_dp.arrays import Array
from fl_dp.data.dataset import Split
from fl_dp.engines.lane import ClientStep, Lane
from fl_dp.engines.step_parts import StepParts
from fl_dp.gate.private_sum import PrivateSum, UnchargedError
from fl_dp.streams import Streams

SERVER = -1  # the index that stands for the server, where a client's is expected


@dataclass(frozen=True, eq=False)
class ClientPlan:
    """What one client does in a run, and what that spends. All of it is public."""

    index: int
    size: int  # its rows or people, blank ones too, without those that an audit planted
    plain_steps: Schedule  # its local steps in a round, unless they are clipped
    ledger: Ledger
    clip_norm: float = math.inf
    absent: frozenset[int] = frozenset()  # the rounds that it sits out, and does not pay for
    members: int = 1  # the clients that it stands for, where all of them take each step together

    @classmethod
    def without_training(cls, index: int, size: int) -> "ClientPlan":
        """The plan of a party that has rows to answer about, and takes no steps on them."""
        return cls(index, size, Schedule(size, 0.0, 0), Ledger())

    @property
    def schedule(self) -> Schedule:
        """Its local steps in a round. Clipped ones are those that its ledger was charged for."""
        if self.clip_norm == math.inf:
            return self.plain_steps
        entry = self.ledger.training
        return Schedule(
            rows=self.plain_steps.rows,
            sample_rate=entry.sample_rate,
            steps=entry.steps_in_a_round,
            clip_norm=self.clip_norm,
            noise_multiplier=entry.noise_multiplier * entry.sharing.whole,
            cycle=entry.cycle,
        )

    def joins(self, round: int) -> bool:
        """Whether it has rows, and takes part in this round."""
        return self.size > 0 and round not in self.absent

    def steps_before(self, round: int) -> int:
        """The number of local steps that it is scheduled to take before this round."""
        missed = sum(number < round for number in self.absent)
        return max(round - 1 - missed, 0) * self.schedule.steps

    def stride(self, most_rows: int | None) -> int:
        """The step between evenly spaced rows, so that no member gives more than `most_rows`."""
        return math.ceil(self.size / self.members / most_rows) if most_rows else 1


@dataclass(frozen=True)
class Steering:
    """All that the server can change of a round's local steps.

    The noise and the sampling are not here. They come from each client's ledger, and the noise
    grows with the clip norm.
    """

    step: ClientStep
    clip_norm: float


class People(NamedTuple):
    """A client's rows, sorted by person, with each person's blank rows last."""

    rows: np.ndarray
    starts: np.ndarray  # the place of each person's first row
    usable: np.ndarray  # how many of each person's rows are not blank

    @classmethod
    def of(cls, rows: np.ndarray, people: np.ndarray, train: Split) -> "People":
        """Group a client's `rows`, given whose each of the training rows is."""
        blank = np.zeros(len(rows), bool) if train.blank is None else train.blank[rows]
        order = np.lexsort((blank, people[rows]))
        _, starts, person = np.unique(people[rows[order]], return_index=True, return_inverse=True)
        return cls(rows[order], starts, np.bincount(person, ~blank[order], len(starts)))

    def first(self, count: int) -> "People":
        """The first so many people."""
        end = self.starts[count] if count < len(self.starts) else len(self.rows)
        return People(self.rows[:end], self.starts[:count], self.usable[:count])

    def at_most(self, count: int) -> "People":
        """The same people, each with up to `count` rows, evenly spaced among their usable ones."""
        sizes = np.diff(self.starts, append=len(self.rows)).clip(max=count)
        starts = np.cumsum(sizes) - sizes
        person = np.repeat(np.arange(len(sizes)), sizes)
        strides = (self.usable / count).clip(min=1)
        places = ((np.arange(len(person)) - starts[person]) * strides[person]).astype(int)
        return People(self.rows[self.starts[person] + places], starts, self.usable.clip(max=count))

    def one_row_each(self, streams: Streams) -> np.ndarray:
        """A random row of each person, which is blank only if all of that person's rows are."""
        draws = streams.generator("people").random(len(self.starts))
        return self.rows[self.starts + (draws * self.usable).astype(int)]


@dataclass(frozen=True, eq=False)
class Client(ClientPlan):
    """A client as its gate holds it."""

    # Indices into the training rows, one for each row or person that the plan counts. An audit's
    # come last.
    rows: np.ndarray = field(kw_only=True)
    people: People | None = field(default=None, kw_only=True)  # to draw anew from, in each round
    whole_people: People | None = field(default=None, kw_only=True)  # for a `Moment` to read
    parts: StepParts = field(default_factory=StepParts, kw_only=True)
    # The noise of the round at hand. The gate sets it for a solver or a row release.
    private_sum: PrivateSum = field(default=None, kw_only=True, repr=False)  # type: ignore[assignment]

    def lane(self, start: Array, steering: Steering, streams: Streams, drift: Array) -> Lane:
        """Its local steps in one round. Whatever the server asks, the noise is its ledger's."""
        schedule = self.schedule
        if self.clip_norm < np.inf and steering.clip_norm != self.clip_norm:
            if not 0 < steering.clip_norm < np.inf:
                raise ArithmeticError(f"a controller set the clip norm to {steering.clip_norm:g}")
            schedule = replace(schedule, clip_norm=steering.clip_norm)
        if schedule.cycle and not self.parts.noise:
            raise UnchargedError(
                "the ledger pays for correlated noise, and these steps would have independent "
                "noise. Give the mechanism's `correlation` the one that its cost has"
            )
        rows = self.people.one_row_each(streams) if self.people else self.rows
        lane = Lane(start, rows, schedule, streams, steering.step, drift, self.parts)
        if self.parts.are_set:
            lane = replace(lane, steps_before=self.steps_before(streams.round))
        return lane
