"""DP-SGD as a user of Opacus would write it, in each of Opacus's modes."""

import time
import warnings
from collections.abc import Iterator
from itertools import islice, product
from typing import cast

import numpy as np
import torch
from opacus import PrivacyEngine
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from fl_dp.arrays import fetch
from fl_dp.engines.lane import Lane
from fl_dp.federated.run import Run
from fl_dp.models.losses import Loss

MODES = tuple(product(("hooks", "functorch", "ew", "ghost"), ("loader", "indexed")))


class _OfTask(nn.Module):
    """A task's loss, in the form that Opacus takes."""

    def __init__(self, loss: Loss) -> None:
        super().__init__()
        self.loss, self.reduction = loss, "mean"  # which ghost clipping sets to "none"

    def forward(self, scores: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        by_row = self.loss.value(scores, targets)
        return by_row.mean() if self.reduction == "mean" else by_row


class Trainer:
    """Opacus on one lane's rows and settings, in one of the `MODES`."""

    def __init__(self, run: Run, lane: Lane, mode: tuple[str, str], device: str) -> None:
        train, schedule = run.data.train, lane.schedule
        self._mode, self._device, self._rate = mode, device, schedule.sample_rate
        self._order = run.architecture.order()
        home = device if mode[1] == "indexed" else "cpu"
        inputs = train.features.reshape(-1, *run.architecture.shape)
        targets, loss = train.labels, cast(nn.Module, nn.CrossEntropyLoss())
        if train.values is not None:
            targets, loss = train.values, _OfTask(run.job.task.loss)
        self._rows = [torch.tensor(a[lane.rows], device=home) for a in (inputs, targets)]
        module = run.architecture.module().to(device)
        start = torch.tensor(fetch(lane.start)[self._order], device=device)
        nn.utils.vector_to_parameters(start, module.parameters())
        warnings.simplefilter("ignore")
        self._module, self._optimizer, *rest, self._loader = PrivacyEngine().make_private(
            module=module,
            optimizer=torch.optim.SGD(module.parameters(), lane.step.lr, weight_decay=lane.step.l2),
            criterion=loss,
            data_loader=DataLoader(TensorDataset(*self._rows), round(schedule.batch_size)),
            noise_multiplier=schedule.noise_multiplier,
            max_grad_norm=schedule.clip_norm,
            grad_sample_mode=mode[0],
        )
        self._loss = rest[0] if rest else loss

    def _batches(self) -> Iterator[list[torch.Tensor]]:
        while True:
            if self._mode[1] == "loader":
                yield from ([part.to(self._device) for part in batch] for batch in self._loader)
            else:
                drawn = torch.rand(len(self._rows[0]), device=self._device) < self._rate
                taken = drawn.nonzero().flatten()
                yield [part.index_select(0, taken) for part in self._rows]

    def rate(self, steps: int) -> float:
        """Take steps, and return how many it took a second."""
        start = time.perf_counter()
        for features, labels in islice(self._batches(), steps):
            self._optimizer.zero_grad(set_to_none=True)
            self._loss(self._module(features), labels).backward()
            self._optimizer.step()
        self.weights()  # waits for the device
        return steps / (time.perf_counter() - start)

    def weights(self) -> np.ndarray:
        """Return the module's weights, in the order in which the engines keep them."""
        flat = np.empty(len(self._order), np.float32)
        vector = nn.utils.parameters_to_vector(self._module.parameters())
        flat[self._order] = vector.detach().cpu().numpy()
        return flat
