"""What an audit may do to a run. Each hook's default does nothing."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from fl_dp.data.dataset import Dataset

if TYPE_CHECKING:
    from fl_dp.federated.job import Job
    from fl_dp.federated.run import Federation


@dataclass(frozen=True)
class Audit:
    changes_rows: ClassVar[bool] = False  # in `plant`

    def check(self, job: "Job") -> None:
        """Refuse a job that this cannot audit."""

    def plant(self, federation: "Federation") -> tuple[Dataset, list[np.ndarray]]:
        """The data and each client's rows. Added features come last, and are not exported."""
        return federation.data, federation.clients

    def observe(self, federation: "Federation", client: int, weights: np.ndarray) -> None:
        """See what a client sends to the server."""

    def results(self, federation: "Federation") -> dict[str, float]:
        """Metrics to log with the last round."""
        return {}
