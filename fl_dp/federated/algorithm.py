"""The `algorithm` and `constraint` groups, which replace parts of a round before the mechanism."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np

from fl_dp.arrays import Array
from fl_dp.data.dataset import Dataset
from fl_dp.federated.parts import Parts, Weighting
from fl_dp.needs import Need


class Method:
    revision: ClassVar[int] = 1
    needs: ClassVar[tuple[Need, ...]] = ()

    def check(self, data: Dataset) -> None:
        """Refuse data that this cannot use, where `needs` cannot say it."""

    def configure(self, parts: Parts) -> Parts:
        return parts


@dataclass(frozen=True)
class Algorithm(Method):
    """Federated averaging. Another algorithm replaces some of its parts."""

    weighting: Weighting
    participation: float = field(default=1.0, kw_only=True, metadata={"neutral": True})

    aggregates: ClassVar[bool] = True  # whether there is one global model
    communicates: ClassVar[bool] = True  # whether the clients send anything

    def shared(self, models: Array, sizes: np.ndarray) -> Array:
        """Without a global model, the one that is stored, audited, and given to rows of no client.
        By default it is the largest client's."""
        return models[int(np.argmax(sizes))]


@dataclass(frozen=True)
class Constraint(Method):
    """No constraint on training."""

    def violation(self, metrics: Mapping[str, float], data: Dataset) -> float:
        """How far a tuning trial clearly breaks it on the validation rows. This counts against the
        trial, which would otherwise win by ignoring the constraint."""
        return 0.0
