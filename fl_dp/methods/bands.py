"""`mechanism.bands`: noise that is correlated over several steps, for `dpsgd` and `client_level`.

`accounting/banded.py` has the strategy, and `accounting/correlation.py` its guarantee.
"""

from dataclasses import dataclass, field

from fl_dp.accounting.banded import Banded
from fl_dp.accounting.correlation import Correlation
from fl_dp.accounting.costs import Correlated, Cost, SampledGaussian
from fl_dp.engines.recurrence import MOST_SLOTS
from fl_dp.errors import require
from fl_dp.federated.mechanism import JobView, PrivacyMechanism
from fl_dp.federated.training import require_count


@dataclass(frozen=True)
class WithBands(PrivacyMechanism):
    """A mechanism that releases noisy sums over samples, whose noise may be correlated."""

    bands: int = field(default=1, kw_only=True, metadata={"neutral": True})

    def __post_init__(self) -> None:
        require_count("mechanism.bands", self.bands, MOST_SLOTS)
        is_read = self.bands == 1 or isinstance(self.correlation, Banded)
        advice = "this mechanism correlates its noise in another way; leave it at 1."
        require(is_read, "mechanism.bands", self.bands, advice)

    @property
    def correlation(self) -> Correlation | None:
        """The banded strategy, or None for the independent noise of one band."""
        return Banded(self.bands) if self.bands > 1 else None

    def cost_of_sums(self, job: JobView, sample_rate: float, steps: int) -> Cost:
        """Return the cost of so many noisy sums a round, each over this share of the units."""
        if self.correlation and not job.budget.noiseless:
            return Correlated(self.correlation, sample_rate, steps)
        return SampledGaussian(sample_rate, steps)
