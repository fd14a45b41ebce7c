"""The classes that datasets, partitions, mechanisms and algorithms of your own build on."""

from fl_dp.data.partitions import Partition
from fl_dp.data.source import Source
from fl_dp.privacy.accounting import gaussian_ledger, sampled_ledger
from fl_dp.privacy.mechanisms.base import Mechanism
from fl_dp.privacy.mechanisms.dpsgd import DpSgd
from fl_dp.training.algorithms.fedavg import FedAvg
from fl_dp.training.engines.lane import Engine, Lane
from fl_dp.training.federation import Federation
from fl_dp.training.plan import ClientPlan

__all__ = [
    "ClientPlan",
    "DpSgd",
    "Engine",
    "FedAvg",
    "Federation",
    "Lane",
    "Mechanism",
    "Partition",
    "Source",
    "gaussian_ledger",
    "sampled_ledger",
]
