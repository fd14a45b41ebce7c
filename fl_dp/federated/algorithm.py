"""The `algorithm` group: how clients train around the global model, and how the server moves it."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from fl_dp.data.dataset import Dataset
from fl_dp.federated.parts import Parts


@dataclass(frozen=True)
class Algorithm:
    """Federated averaging. Another algorithm replaces some of its parts."""

    weighting: Literal["size", "equal"]

    revision: ClassVar[int] = 1
    query_reads: ClassVar[tuple[str, ...]] = ("composition",)  # `privacy` settings, if it has one

    def check(self, data: Dataset) -> None:
        """Refuse data that this cannot use."""

    def configure(self, parts: Parts) -> Parts:
        return parts
