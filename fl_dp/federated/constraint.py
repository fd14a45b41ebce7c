"""The `constraint` group: what training must keep to."""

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
