"""What datasets, partitions, tasks, methods, audits and metrics of your own build on."""

from fl_dp.accounting.correlation import Correlation
from fl_dp.accounting.costs import Correlated, Gaussian, SampledGaussian, WholeRun
from fl_dp.accounting.entry import Entry, Sharing
from fl_dp.arrays import beside, namespace, sort
from fl_dp.audits.canary import Canary
from fl_dp.audits.membership import Membership
from fl_dp.data.labels import Outcome
from fl_dp.data.partitions import Partition
from fl_dp.data.source import Source
from fl_dp.engines.step_parts import ClientOptimizer, ClipRule, Step
from fl_dp.evaluation.decision import Decision
from fl_dp.evaluation.evaluator import Evaluator
from fl_dp.evaluation.held_out import HeldOut
from fl_dp.evaluation.metric import Metric
from fl_dp.evaluation.rows import PredictedRows
from fl_dp.federated.algorithm import Algorithm, Constraint
from fl_dp.federated.audit import Audit, verdict
from fl_dp.federated.mechanism import PrivacyMechanism
from fl_dp.federated.parts import Participation, Parts, Postprocessor, ServerOptimizer, WeightedMean
from fl_dp.federated.round import Round
from fl_dp.federated.statistics import Controller
from fl_dp.federated.trust import Trust
from fl_dp.gate.client import Steering
from fl_dp.gate.private_sum import PrivateSum
from fl_dp.gate.query import Answers, Histogram, Query
from fl_dp.gate.rows import ScoredRows
from fl_dp.methods.adaptive_clipping import AdaptiveClipNorm
from fl_dp.methods.client_level import ClientLevel
from fl_dp.methods.dpsgd import ClipOnly, DpSgd
from fl_dp.methods.f1_threshold import F1Threshold
from fl_dp.methods.fairfed import FairFed
from fl_dp.methods.fedadam import FedAdam
from fl_dp.methods.fedavgm import FedAvgM
from fl_dp.methods.fedprox import FedProx
from fl_dp.methods.group_thresholds import OddsThresholds, ParityThresholds
from fl_dp.methods.input import Input
from fl_dp.methods.local import Local
from fl_dp.methods.objective import Objective
from fl_dp.methods.output import Output
from fl_dp.methods.personal import Finetune, MrMtl
from fl_dp.methods.rate_constraint import Odds, Parity
from fl_dp.methods.reweigh import Reweigh
from fl_dp.methods.scaffold import Scaffold
from fl_dp.methods.shared_noise import SecureSum, TrustedServer
from fl_dp.needs import Need
from fl_dp.tasks.task import Task
