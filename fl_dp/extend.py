"""What datasets, partitions, mechanisms, algorithms and metrics of your own build on."""

from fl_dp.accounting.costs import Gaussian, SampledGaussian
from fl_dp.arrays import beside, namespace
from fl_dp.data.partitions import Partition
from fl_dp.data.source import Source
from fl_dp.evaluation.evaluator import Evaluator
from fl_dp.evaluation.held_out import HeldOut
from fl_dp.federated.algorithm import Algorithm
from fl_dp.federated.context import Round
from fl_dp.federated.mechanism import PrivacyMechanism
from fl_dp.federated.parts import Participation, Parts, ServerOptimizer, WeightedMean
from fl_dp.methods.released.hooks import (
    ClientPlan,
    DpSgd,
    Engine,
    FedAvg,
    Federation,
    Lane,
    Mechanism,
    gaussian_ledger,
    sampled_ledger,
)

__all__ = [
    "Algorithm",
    "ClientPlan",
    "DpSgd",
    "Engine",
    "Evaluator",
    "FedAvg",
    "Federation",
    "Gaussian",
    "HeldOut",
    "Lane",
    "Mechanism",
    "Participation",
    "Partition",
    "Parts",
    "PrivacyMechanism",
    "Round",
    "SampledGaussian",
    "ServerOptimizer",
    "Source",
    "WeightedMean",
    "beside",
    "gaussian_ledger",
    "namespace",
    "sampled_ledger",
]
