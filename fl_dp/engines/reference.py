"""The `opacus` engine: one client at a time, with real per-example gradients, which Opacus clips.

It is the reference that the others are tested against, so it shares only their random draws, and
works out the rest in its own way. Opacus's hooks take the gradients of the built-in models. They
trust a module to keep its rows apart, so a user's module is shown one row at a time instead.
"""

import warnings
from collections.abc import Callable, Sequence

import numpy as np
import torch
from opacus import GradSampleModule
from opacus.optimizers import DPOptimizer
from torch import nn

from fl_dp.arrays import upload
from fl_dp.data.dataset import Dataset
from fl_dp.engines.draws import batch_of, noise_of
from fl_dp.engines.lane import CANARY_GRADIENT, Lane
from fl_dp.engines.precision import full_precision
from fl_dp.models.custom import Wrapped, seeded, tensor_scores, trainable
from fl_dp.models.interface import Architecture
from fl_dp.models.losses import HINGE_WIDTH

# PyTorch says this of Opacus's hooks on the first layer, whose input needs no gradient.
warnings.filterwarnings("ignore", "Full backward hook is firing")


class OpacusEngine:
    def __init__(self, data: Dataset, architecture: Architecture, device: str = "cpu") -> None:
        self._data, self._architecture, self._device = data, architecture, device
        order = architecture.order()
        self._order, self._inverse = self.put(order), self.put(np.argsort(order))
        self._features, self._labels = self.put(data.train.features), self.put(data.train.labels)
        self._held_out = self.put(data.test.features)

    def on(self, data: Dataset, architecture: Architecture) -> "OpacusEngine":
        return OpacusEngine(data, architecture, self._device)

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
            if not isinstance(self._architecture, Wrapped):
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
        for step in range(schedule.steps):
            batch = batch_of(lane, step)
            labels = self._data.train.labels[batch]
            row_weights = np.where(labels < 0, 1.0, class_weights[labels.clip(0)])
            total = torch.zeros_like(start)
            for weight in np.unique(row_weights):  # class weights apply after clipping
                total += weight * self._gradient_sum(module, clipper, batch[row_weights == weight])
            if schedule.noise_multiplier:
                noise = self.put(noise_of(lane, step, len(start)))[self._order]
                total += schedule.noise_multiplier * schedule.clip_norm * noise
            gradient = total / schedule.batch_size + lane.step.l2 * weights
            gradient += lane.step.proximal * (weights - start)
            weights = weights - lane.step.lr * gradient
            nn.utils.vector_to_parameters(weights, parameters)
        return weights

    def _gradient_sum(
        self, module: nn.Module, clipper: DPOptimizer | None, batch: np.ndarray
    ) -> torch.Tensor:
        features, labels = self._features[batch], self._labels[batch]
        if clipper is None:
            loss = self._loss(module(features), labels.clamp(min=0))
            parts = torch.autograd.grad(loss, trainable(module), materialize_grads=True)
            return torch.cat([part.flatten() for part in parts])
        clipper.zero_grad(set_to_none=True)
        if isinstance(self._architecture, Wrapped):
            by_row = self._architecture.rows_apart.gradients(module, features, labels)
            for parameter, samples in zip(clipper.params, by_row, strict=True):
                vars(parameter)["grad_sample"] = samples
        else:
            self._loss(module(features), labels.clamp(min=0)).backward()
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
        score: Callable[[nn.Module, torch.Tensor], torch.Tensor] = tensor_scores
        if isinstance(self._architecture, Wrapped) and not held_out:  # a query counts these rows
            score = self._architecture.rows_apart.scores
        with full_precision():
            return torch.stack([score(self._module(each), features) for each in models])
