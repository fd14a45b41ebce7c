"""What each side is asked to do, and what the peers' programs have in common."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from sklearn.metrics import roc_auc_score
from torch import Tensor, nn

from fl_dp.data.dataset import Dataset

DELTA, HIDDEN = 1e-5, (64, 32)


@dataclass(frozen=True)
class Study:
    """IID clients take one epoch of SGD a round, and the last round's model is scored."""

    nodes: int
    rounds: int
    batch_size: int
    lr: float
    clip_norm: float
    sample_rate: float | None = None  # of the clients, under client-level DP
    budgets: tuple[float, ...] = (1, 10, 100)


class Utility(NamedTuple):
    accuracy: float
    auc: float


def network(data: Dataset) -> nn.Sequential:
    first, second = HIDDEN
    hidden = nn.Linear(data.width, first), nn.ReLU(), nn.Linear(first, second), nn.ReLU()
    return nn.Sequential(*hidden, nn.Linear(second, len(data.classes)))


def dealt(data: Dataset, nodes: int, seed: int) -> list[tuple[Tensor, Tensor]]:
    shares = np.array_split(np.random.default_rng(seed).permutation(len(data.train)), nodes)
    train = data.train
    return [(torch.tensor(train.features[own]), torch.tensor(train.labels[own])) for own in shares]


@torch.no_grad()
def utility(model: nn.Module, data: Dataset) -> Utility:
    scores, labels = model(torch.from_numpy(data.test.features)).numpy(), data.test.labels
    accuracy = np.mean(scores.argmax(axis=1) == labels)
    return Utility(float(accuracy), roc_auc_score(labels, scores[:, 1] - scores[:, 0]))
