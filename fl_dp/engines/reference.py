"""The `opacus` engine: one client at a time, with real per-example gradients.

It runs any module that Opacus accepts, and is the reference that the others are tested against.
It therefore shares only their random draws, and works out the rest in its own way.
"""

from collections.abc import Sequence

import numpy as np
import torch
from opacus import GradSampleModule
from opacus.optimizers import DPOptimizer
from torch import nn

from fl_dp.arrays import upload
from fl_dp.data.dataset import Dataset
from fl_dp.engines.cpu.draws import noise_blocks, poisson_batch, unit_noise
from fl_dp.engines.lane import CANARY_GRADIENT, Lane
from fl_dp.engines.precision import full_precision
from fl_dp.models.custom import seeded, tensor_scores, trainable
from fl_dp.models.interface import Architecture
from fl_dp.models.losses import HINGE_WIDTH


class OpacusEngine:
    def __init__(self, data: Dataset, architecture: Architecture, device: str = "cpu") -> None:
        self._data, self._architecture, self._device = data, architecture, device
        order = architecture.order()
        self._order, self._inverse = self.put(order), self.put(np.argsort(order))
        self._features, self._labels = self.put(data.train.features), self.put(data.train.labels)
        self._held_out = self.put(data.test.features)

    def put(self, array: np.ndarray) -> torch.Tensor:
        return upload(array, self._device)

    def _module(self, weights: torch.Tensor) -> nn.Module:
        module = self._architecture.module().to(self._device)
        nn.utils.vector_to_parameters(weights[self._order], trainable(module))
        return module

    def train(self, lanes: Sequence[Lane]) -> torch.Tensor:
        trained = torch.empty(len(lanes), len(self._order), device=self._device)
        for index, lane in enumerate(lanes):
            with seeded(lane.streams, "dropout", self._device), full_precision():
                trained[index] = self._train_lane(lane)[self._inverse]
        return trained

    def _train_lane(self, lane: Lane) -> torch.Tensor:
        schedule, module = lane.schedule, self._module(lane.start)
        parameters, clipper = trainable(module), None
        if schedule.clip_norm < np.inf:
            module = GradSampleModule(module, loss_reduction="sum")
            clipper = DPOptimizer(
                torch.optim.SGD(parameters, lr=lane.step.lr),
                noise_multiplier=schedule.noise_multiplier,
                max_grad_norm=schedule.clip_norm,
                expected_batch_size=None,
                loss_reduction="sum",
            )
        weights = start = lane.start[self._order]
        class_weights = lane.step.weight_by_class(len(self._data.classes))
        taken, noise = (
            np.empty(schedule.rows, np.int64),
            np.empty(4 * noise_blocks(len(start)), "f4"),
        )
        batch_key, noise_key = lane.streams.key("batches"), lane.streams.key("noise")
        for step in range(schedule.steps):
            if schedule.in_order:
                batch = lane.rows[[step % schedule.rows]]
            else:
                count = poisson_batch(taken, schedule.rows, schedule.sample_rate, batch_key, step)
                batch = lane.rows[taken[:count]]
            labels = self._data.train.labels[batch]
            row_weights = np.where(labels < 0, 1.0, class_weights[labels.clip(0)])
            total = torch.zeros_like(start)
            for weight in np.unique(row_weights):  # class weights apply after clipping
                total += weight * self._gradient_sum(module, clipper, batch[row_weights == weight])
            if schedule.noise_multiplier:
                unit_noise(noise, np.empty(len(noise), np.uint32), noise_key, step)
                total += (
                    schedule.noise_multiplier * schedule.clip_norm * self.put(noise)[self._order]
                )
            gradient = total / schedule.batch_size + lane.step.l2 * weights
            gradient += lane.step.proximal * (weights - start)
            weights = weights - lane.step.lr * gradient
            nn.utils.vector_to_parameters(weights, parameters)
        return weights

    def _gradient_sum(
        self, module: nn.Module, clipper: DPOptimizer | None, batch: np.ndarray
    ) -> torch.Tensor:
        features, labels = self._features[batch], self._labels[batch]
        loss, parameters = self._loss(module(features), labels.clamp(min=0)), trainable(module)
        if clipper is None:
            return torch.cat([part.flatten() for part in torch.autograd.grad(loss, parameters)])
        clipper.zero_grad(set_to_none=True)
        loss.backward()
        canaries = torch.nonzero(labels < 0).flatten()
        if len(canaries):
            for samples in clipper.grad_samples:
                samples[canaries] = 0
            units = -1 - labels[canaries]
            clipper.grad_samples[0][canaries, units] = CANARY_GRADIENT * features[canaries]
        clipper.clip_and_accumulate()
        return torch.cat([parameter.summed_grad.flatten() for parameter in clipper.params])

    def _loss(self, scores: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        if not self._architecture.hinge:
            return nn.functional.cross_entropy(scores, labels, reduction="sum")
        margins = scores * (2 * nn.functional.one_hot(labels, scores.shape[1]) - 1)
        gaps = (1 + HINGE_WIDTH - margins).relu()
        return nn.functional.smooth_l1_loss(gaps, 0 * gaps, reduction="sum", beta=2 * HINGE_WIDTH)

    def scores(self, models: torch.Tensor, *, held_out: bool) -> torch.Tensor:
        features = self._held_out if held_out else self._features
        with full_precision():
            return torch.stack([tensor_scores(self._module(each), features) for each in models])
