"""DP-SGD at each client by Opacus, under Flower's server and FedAvg strategy, in one process.

The clients are as fast as we could make them: each keeps its Opacus wrappers from round to round,
uses ghost clipping, and indexes its Poisson batches without a loader.
"""

import logging
import math
import os
import warnings
from typing import Any

os.environ["FLWR_TELEMETRY_ENABLED"] = "0"  # read when Flower is imported

import torch
from flwr.client import NumPyClient
from flwr.common import ndarrays_to_parameters
from flwr.server import Server, SimpleClientManager
from flwr.server.client_proxy import ClientProxy
from flwr.server.strategy import FedAvg
from opacus import PrivacyEngine
from opacus.accountants.utils import get_noise_multiplier
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.peers.study import DELTA, Study, Utility, dealt, network, utility
from fl_dp.data.dataset import Dataset


def _arrays(model: nn.Module) -> list:
    return [parameter.detach().numpy().copy() for parameter in model.parameters()]


@torch.no_grad()
def _load(model: nn.Module, arrays: list) -> None:
    for parameter, array in zip(model.parameters(), arrays, strict=True):
        parameter.copy_(torch.from_numpy(array))


class Client(NumPyClient):
    def __init__(
        self, model: nn.Module, rows: tuple[Tensor, Tensor], study: Study, sigma: float
    ) -> None:
        self.rows, self.batch_size = rows, study.batch_size
        self.model, self.optimizer, self.loss, _ = PrivacyEngine().make_private(
            module=model,
            optimizer=torch.optim.SGD(model.parameters(), study.lr),
            criterion=nn.CrossEntropyLoss(),
            data_loader=DataLoader(TensorDataset(*rows), study.batch_size),
            noise_multiplier=sigma,
            max_grad_norm=study.clip_norm,
            grad_sample_mode="ghost",
        )

    def fit(self, parameters: list, config: dict) -> tuple[list, int, dict]:
        _load(self.model, parameters)
        count = len(self.rows[0])
        steps = math.ceil(count / self.batch_size)
        for _ in range(steps):
            taken = (torch.rand(count) < 1 / steps).nonzero().flatten()
            features, labels = (part.index_select(0, taken) for part in self.rows)
            self.optimizer.zero_grad(set_to_none=True)
            self.loss(self.model(features), labels).backward()
            self.optimizer.step()
        return _arrays(self.model), count, {}


class InProcess(ClientProxy):
    """Calls its client directly. The server asks for nothing but training."""

    def __init__(self, name: str, client: Client) -> None:
        super().__init__(name)
        self._client = client.to_client()

    def fit(self, ins: Any, timeout: Any, group_id: Any) -> Any:
        return self._client.fit(ins)

    def _unasked(self, *_: Any, **__: Any) -> Any:
        raise NotImplementedError

    get_properties = get_parameters = evaluate = reconnect = _unasked


def _one_job(study: Study, data: Dataset, epsilon: float, seed: int) -> Utility:
    torch.manual_seed(seed)
    model, shares, found = network(data), dealt(data, study.nodes, seed), []
    steps = math.ceil(len(shares[0][0]) / study.batch_size)
    sigma = get_noise_multiplier(
        target_epsilon=epsilon,
        target_delta=DELTA,
        sample_rate=1 / steps,
        steps=steps * study.rounds,
    )
    manager = SimpleClientManager()
    for index, rows in enumerate(shares):
        manager.register(InProcess(str(index), Client(network(data), rows, study, sigma)))

    def score(number: int, arrays: list, config: dict) -> tuple[float, dict]:
        _load(model, arrays)
        found.append(utility(model, data))
        return 1 - found[-1].accuracy, {}

    strategy = FedAvg(
        fraction_evaluate=0,
        evaluate_fn=score,
        accept_failures=False,
        initial_parameters=ndarrays_to_parameters(_arrays(model)),
    )
    server = Server(client_manager=manager, strategy=strategy)
    server.set_max_workers(1)
    server.fit(study.rounds, timeout=None)
    return found[-1]


def run(study: Study, data: Dataset, seed: int) -> list[Utility]:
    logging.getLogger("flwr").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    return [_one_job(study, data, epsilon, seed) for epsilon in study.budgets]
