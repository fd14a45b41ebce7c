"""The `constraint` group: what training must keep to."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from fl_dp.data.dataset import Dataset
from fl_dp.federated.parts import Parts


@dataclass(frozen=True)
class Constraint:
    """No constraint."""

    revision: ClassVar[int] = 1

    def check(self, data: Dataset) -> None:
        """Refuse data that this cannot use."""

    def configure(self, parts: Parts) -> Parts:
        return parts

    def violation(self, metrics: Mapping[str, float], data: Dataset) -> float:
        """How far a tuning trial clearly breaks it on the validation rows. This counts against the
        trial, which would otherwise win by ignoring the constraint."""
        return 0.0
