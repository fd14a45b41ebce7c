"""The classes that datasets, partitions, mechanisms and algorithms of your own build on."""

from fl_dp.accounting.calibration import gaussian_ledger, sampled_ledger
from fl_dp.data.partitions import Partition
from fl_dp.data.source import Source
from fl_dp.engines.lane import Engine, Lane
from fl_dp.engines.schedule import ClientPlan
from fl_dp.federated.algorithm import FedAvg
from fl_dp.federated.mechanism import Mechanism
from fl_dp.federated.run import Federation
from fl_dp.methods.dpsgd import DpSgd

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
