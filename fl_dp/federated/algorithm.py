"""The `algorithm` and `constraint` groups, which replace parts of a round before the mechanism."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np

from fl_dp.arrays import Array
from fl_dp.data.dataset import Dataset
from fl_dp.federated.parts import Parts, Weighting
from fl_dp.needs import Need, Requirement


class Method:
    """What algorithms and constraints have in common."""

    revision: ClassVar[int] = 1  # raise it when a correction changes the results
    needs: ClassVar[tuple[Need, ...]] = ()

    def check(self, data: Dataset) -> None:
        """Refuse data that this cannot use, where `needs` cannot say it."""

    def configure(self, parts: Parts) -> Parts:
        """The parts of a round, with this method's in place of some."""
        return parts


@dataclass(frozen=True)
class Algorithm(Method):
    """Federated averaging. Another algorithm replaces some of its parts."""

    weighting: Weighting
    participation: float = field(default=1.0, kw_only=True, metadata={"neutral": True})

    aggregates: ClassVar[bool] = True  # whether there is one global model
    communicates: ClassVar[bool] = True  # whether the clients send anything
    takes_one_round: ClassVar[bool] = False  # whatever `rounds` says

    def requirements(self) -> Iterator[Requirement]:
        """What the settings that every algorithm has need, at their values here."""
        if self.weighting == "noise":
            yield Requirement("algorithm.weighting", "noise", [Need.SENT_AS_TRAINED])
        if self.weighting != "size":
            yield Requirement("algorithm.weighting", self.weighting, [Need.EACH_MESSAGE])
        if self.participation < 1:
            needs = [Need.EACH_MESSAGE, Need.OWN_NOISE, Need.NOISE_IN_STEPS]
            needs += [Need.SENT_AS_TRAINED, Need.GLOBAL_MODEL]
            yield Requirement("algorithm.participation", self.participation, needs)

    def for_noise(self, step_noise: float, clients: int) -> "Algorithm":
        """Return the algorithm with a number for each of its `auto` settings.

        `step_noise` is the standard deviation in one weight of a client's gradient, as a mean over
        the `clients` by their shares. It follows from public sizes, so the choice is free.
        """
        return self

    def shared(self, models: Array, sizes: np.ndarray) -> Array:
        """The model that stands for all, where there is no global one. It is the largest client's.

        This model is stored, audited, and given to the rows of no client.
        """
        return models[int(np.argmax(sizes))]


@dataclass(frozen=True)
class Constraint(Method):
    """No constraint on training. A subclass imposes one."""

    def violation(self, metrics: Mapping[str, float], data: Dataset) -> float:
        """How far a tuning trial clearly breaks the constraint on the validation rows.

        This counts against the trial, which would otherwise win by ignoring the constraint.
        """
        return 0.0
