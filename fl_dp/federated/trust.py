"""The `trust` group: who may see what a client sends, and so who must add the noise."""

from dataclasses import dataclass
from typing import ClassVar

from fl_dp.accounting.entry import Sharing
from fl_dp.federated.training import Training


@dataclass(frozen=True)
class Trust:
    """Every client adds all its own noise, and so trusts nobody."""

    revision: ClassVar[int] = 1
    name: ClassVar[str] = "local"  # the value of the tag privacy.trust
    shares_noise: ClassVar[bool] = False  # whether only the sum of the messages is noisy enough
    trusts_server: ClassVar[bool] = False  # whether the server sees messages without noise

    @property
    def known_shares(self) -> int:
        """How many clients' parts of a sum's noise an insider may know, or find missing."""
        return 0

    def sharing(self, clients: int) -> Sharing:
        """How so many clients share the noise on a sum to which they all add."""
        return Sharing(clients)

    def among(self, clients: int) -> "Trust":
        """The trust that is used with so many clients. It is local if sharing gains nothing."""
        return self

    def batch_size(self, training: Training, rows: int) -> int:
        """The expected size of a batch, given the rows that it is drawn from."""
        return training.batch_size


def trust_label(name: str) -> str:
    """What tables and figures call a trust."""
    known = {"local": "local noise", "secure_sum": "secure sum", "server": "trusted server"}
    return known.get(name, f"trust = {name}")
