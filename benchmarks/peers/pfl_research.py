"""Client-level DP FedAvg in pfl-research (Granqvist et al. 2024).

It takes a cohort of a fixed size, and batches in turn, where fl_dp samples both by Poisson. Its
noise is calibrated as for a Poisson cohort.
"""

import io
from contextlib import redirect_stdout
from typing import Any

import numpy as np
import torch
from opacus.accountants.utils import get_noise_multiplier
from pfl.aggregate.simulate import SimulatedBackend
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data.dataset import Dataset as UserDataset
from pfl.data.federated_dataset import FederatedDataset
from pfl.data.sampling import get_user_sampler
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.metrics import Metrics
from pfl.model.pytorch import PyTorchModel
from pfl.privacy import CentrallyAppliedPrivacyMechanism, GaussianMechanism
from torch import Tensor, nn

from benchmarks.peers.study import DELTA, Study, Utility, dealt, network, utility
from fl_dp.data.dataset import Dataset


class Classifier(nn.Sequential):
    def loss(self, features: Tensor, labels: Tensor) -> Tensor:
        return nn.functional.cross_entropy(self(features), labels)

    def metrics(self, features: Tensor, labels: Tensor) -> dict:
        return {}


class Scoring(TrainingProcessCallback):
    def __init__(self, module: nn.Module, data: Dataset) -> None:
        self._module, self._data = module, data

    def after_central_iteration(self, *_: Any, **__: Any) -> tuple[bool, Metrics]:
        self.last = utility(self._module, self._data)
        return False, Metrics()


def _one_job(study: Study, data: Dataset, epsilon: float, seed: int) -> Utility:
    assert study.sample_rate
    torch.manual_seed(seed)
    np.random.seed(seed)
    module, shares = Classifier(*network(data)), dealt(data, study.nodes, seed)
    sampler = get_user_sampler("random", list(range(study.nodes)))
    users = FederatedDataset(lambda user: UserDataset(shares[user]), sampler)
    sigma = get_noise_multiplier(
        target_epsilon=epsilon,
        target_delta=DELTA,
        sample_rate=study.sample_rate,
        steps=study.rounds,
    )
    privacy = CentrallyAppliedPrivacyMechanism(GaussianMechanism(study.clip_norm, sigma))
    scoring = Scoring(module, data)
    FederatedAveraging().run(
        algorithm_params=NNAlgorithmParams(
            central_num_iterations=study.rounds,
            evaluation_frequency=study.rounds + 1,  # on the clients, which is not asked for
            train_cohort_size=round(study.sample_rate * study.nodes),
            val_cohort_size=0,
        ),
        backend=SimulatedBackend(users, users, postprocessors=[privacy]),
        model=PyTorchModel(module, torch.optim.SGD, torch.optim.SGD(module.parameters(), 1.0)),
        model_train_params=NNTrainHyperParams(
            local_batch_size=study.batch_size, local_num_epochs=1, local_learning_rate=study.lr
        ),
        model_eval_params=NNEvalHyperParams(local_batch_size=None),
        callbacks=[scoring],
    )
    return scoring.last


def run(study: Study, data: Dataset, seed: int) -> list[Utility]:
    with redirect_stdout(io.StringIO()):  # it prints every round's metrics
        return [_one_job(study, data, epsilon, seed) for epsilon in study.budgets]
