"""The `algorithm` group: how clients train around the global model, and how the server moves it."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar

from fl_dp.accounting.costs import Gaussian
from fl_dp.accounting.ledger import Charge
from fl_dp.data.dataset import Dataset
from fl_dp.federated.parts import Parts, Weighting

if TYPE_CHECKING:
    from fl_dp.federated.job import Job


@dataclass(frozen=True)
class Algorithm:
    """Federated averaging. Another algorithm replaces some of its parts."""

    weighting: Weighting
    participation: float = field(default=1.0, kw_only=True, metadata={"neutral": True})

    revision: ClassVar[int] = 1
    aggregates: ClassVar[bool] = True  # whether there is one global model
    query_reads: ClassVar[tuple[str, ...]] = ("composition",)  # `privacy` settings, if it has one
    follows_ledger: ClassVar[bool] = True  # whether its query's noise is what each client's says

    def check(self, data: Dataset) -> None:
        """Refuse data that this cannot use."""

    def configure(self, parts: Parts) -> Parts:
        return parts

    def statistics(self, job: "Job") -> Charge | None:
        """What the job's statistics are charged, within their own share of the budget."""
        if not job.query_share or job.budget.noiseless:
            return None
        return Gaussian().calibrate(job.privacy.share(job.query_share), job.rounds)
