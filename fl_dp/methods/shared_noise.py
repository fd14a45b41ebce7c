"""`trust=secure_sum|server`: the clients' messages are added up, and the sum gets the noise once.

Under a secure sum (Bonawitz et al. 2017), each of K clients adds Gaussian noise of variance
σ²/(K − c − d). If c colluders subtract their own shares and d others fail to send, σ² is left.
A client knows its own share, so c is at least 1.

With DP-SGD the sum is taken at every step. After a local step, a client's next gradient would
depend on its own under-noised one, and the shares would no longer add up to what is accounted.
"""

import math
from dataclasses import dataclass
from typing import ClassVar

from fl_dp.accounting.entry import Sharing
from fl_dp.errors import require
from fl_dp.federated.training import Training
from fl_dp.federated.trust import Trust


@dataclass(frozen=True, kw_only=True)
class SharedNoise(Trust):
    """A trust under which only the sum over the clients has all the noise."""

    steps: int | None  # the most in an epoch; each is an exchange with all the clients

    shares_noise: ClassVar = True

    def __post_init__(self) -> None:
        advice = "give the most steps in an epoch, or null for batches of training.batch_size."
        require(self.steps is None or self.steps >= 1, "trust.steps", self.steps, advice)

    def batch_size(self, training: Training, rows: int) -> int:
        """The batch grows until an epoch over the pooled rows takes at most `steps` steps."""
        return max(training.batch_size, math.ceil(rows / self.steps) if self.steps else 1)


@dataclass(frozen=True, kw_only=True)
class SecureSum(SharedNoise):
    """Each client adds a share of the noise, and nobody sees anything but the sum."""

    colluders: int
    dropouts: int

    name: ClassVar = "secure_sum"

    def __post_init__(self) -> None:
        super().__post_init__()
        advice = "give at least 1, since every client knows its own share of the noise."
        require(self.colluders >= 1, "trust.colluders", self.colluders, advice)
        require(self.dropouts >= 0, "trust.dropouts", self.dropouts, "give zero or more.")

    @property
    def known_shares(self) -> int:
        """The colluders' shares, and those that dropouts never send."""
        return self.colluders + self.dropouts

    def sharing(self, clients: int) -> Sharing:
        """The shares that no insider knows make up the noise that is accounted."""
        return Sharing(clients, clients - self.known_shares, clients - self.dropouts)

    def among(self, clients: int) -> Trust:
        """It becomes local where a share would be the whole noise, and a sum gains nothing."""
        return self if self.sharing(clients).honest > 1 else Trust()


@dataclass(frozen=True, kw_only=True)
class TrustedServer(SharedNoise):
    """The server sees the clients' clipped sums, and adds the noise once."""

    name: ClassVar = "server"
    trusts_server: ClassVar = True

    def sharing(self, clients: int) -> Sharing:
        """The server's one Gaussian is the same as a share for each client that nobody knows."""
        return Sharing(clients, clients, clients)
