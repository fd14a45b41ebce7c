"""The `opacus` engine: one client at a time, with real per-example gradients.

It runs any module that Opacus accepts, and is the reference that the lanes are tested against.
"""

from collections.abc import Sequence

import numpy as np
import torch
from fl_dp.engines.cpu.draws import noise_blocks, poisson_batch, unit_noise
from fl_dp.engines.lane import CANARY_GRADIENT, Lane
from opacus import GradSampleModule
from opacus.optimizers import DPOptimizer
from torch import nn

from fl_dp.data.dataset import Dataset, Split
from fl_dp.evaluation.tally import Tally, tally
from fl_dp.models.custom import module_scores, seeded, trainable
from fl_dp.models.dense import Architecture
from fl_dp.models.losses import HINGE_WIDTH, row_losses


class OpacusEngine:
    def __init__(self, data: Dataset, architecture: Architecture, hinge: bool, device: str) -> None:
        self._data, self._architecture, self._hinge = data, architecture, hinge
        self._device, self._order = device, architecture.order()
        self._features = torch.tensor(data.train.features, device=device)
        self._labels = torch.tensor(data.train.labels, device=device)

    def _module(self, weights: np.ndarray) -> nn.Module:
        module = self._architecture.module().to(self._device)
        nn.utils.vector_to_parameters(self._tensor(weights), trainable(module))
        return module

    def _tensor(self, flat: np.ndarray) -> torch.Tensor:
        return torch.tensor(flat[self._order], device=self._device)

    def train(self, lanes: Sequence[Lane]) -> np.ndarray:
        trained = np.empty((len(lanes), len(self._order)), np.float32)
        for index, lane in enumerate(lanes):
            with seeded(lane.streams, "dropout"):
                trained[index, self._order] = self._train_lane(lane).cpu().numpy()
        return trained

    def _train_lane(self, lane: Lane) -> torch.Tensor:
        plan, module = lane.schedule, self._module(lane.start)
        parameters, clipper = trainable(module), None
        if plan.clip_norm < np.inf:
            module = GradSampleModule(module, loss_reduction="sum")
            clipper = DPOptimizer(
                torch.optim.SGD(parameters, lr=lane.lr),
                noise_multiplier=plan.noise_multiplier,
                max_grad_norm=plan.clip_norm,
                expected_batch_size=None,
                loss_reduction="sum",
            )
        weights = start = self._tensor(lane.start)
        taken, noise = np.empty(plan.rows, np.int64), np.empty(4 * noise_blocks(len(start)), "f4")
        batch_key, noise_key = lane.streams.key("batches"), lane.streams.key("noise")
        for step in range(plan.steps):
            if plan.in_order:
                batch = lane.rows[[step % plan.rows]]
            else:
                count = poisson_batch(taken, plan.rows, plan.sample_rate, batch_key, step)
                batch = lane.rows[taken[:count]]
            labels = self._data.train.labels[batch]
            row_weights = np.where(labels < 0, 1.0, lane.class_weights[labels.clip(0)])
            total = torch.zeros_like(start)
            for weight in np.unique(row_weights):  # class weights apply after clipping
                total += weight * self._gradient_sum(module, clipper, batch[row_weights == weight])
            if plan.noise_multiplier:
                unit_noise(noise, np.empty(len(noise), np.uint32), noise_key, step)
                total += plan.noise_multiplier * plan.clip_norm * self._tensor(noise)
            gradient = (
                total / plan.batch_size + lane.l2 * weights + lane.proximal * (weights - start)
            )
            weights = weights - lane.lr * gradient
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
        if not self._hinge:
            return nn.functional.cross_entropy(scores, labels, reduction="sum")
        margins = scores * (2 * nn.functional.one_hot(labels, scores.shape[1]) - 1)
        gaps = (1 + HINGE_WIDTH - margins).relu()
        return nn.functional.smooth_l1_loss(gaps, 0 * gaps, reduction="sum", beta=2 * HINGE_WIDTH)

    def _scores(self, weights: np.ndarray, split: Split) -> np.ndarray:
        return module_scores(self._module(weights), split.features).astype(float)

    def predict(self, weights: np.ndarray, *, held_out: bool) -> np.ndarray:
        return self._scores(weights, self._data.test if held_out else self._data.train).argmax(1)

    def evaluate(self, models: np.ndarray) -> list[Tally]:
        tallies = []
        for weights in models:
            scores = self._scores(weights, self._data.test)
            loss = row_losses(scores, self._data.test.labels, self._hinge).sum()
            tallies.append(tally(self._data, scores.argmax(axis=1), loss))
        return tallies
