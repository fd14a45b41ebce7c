"""The `opacus` engine: one client at a time, with real per-example gradients, which Opacus clips.

It is the reference that the others are tested against, so it shares only their random draws, the
rows' weights and copies, and the calls of a step's own parts. It works out the rest in its own way.
Opacus's hooks take the gradients of the built-in models. They trust a module to keep its rows
apart, so a user's module is shown one row at a time instead.
"""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from opacus import GradSampleModule
from opacus.optimizers import DPOptimizer
from torch import nn

from fl_dp.arrays import upload
from fl_dp.data.dataset import Dataset
from fl_dp.data.encoding.sparse import Features, in_pieces
from fl_dp.engines.copies import Copier
from fl_dp.engines.draws import batch_of, noise_of
from fl_dp.engines.lane import (
    ADAM_BETAS,
    ADAM_FLOOR,
    ADAM_FLOOR_OF_NOISE,
    AUTOMATIC_FLOOR,
    CANARY_GRADIENT,
    NORM_FLOOR,
    Lane,
    Trained,
    blanks_of,
    cells_of,
    reported_norms,
    stand_ins_of,
    swapped_labels_of,
)
from fl_dp.engines.precision import full_precision
from fl_dp.engines.running_parts import RunningParts
from fl_dp.models.adapters import RowLoss
from fl_dp.models.custom import Wrapped, seeded, tensor_scores, trainable
from fl_dp.models.interface import Architecture
from fl_dp.models.losses import CROSS_ENTROPY, HINGE, HINGE_WIDTH
from fl_dp.streams import Streams

# PyTorch says this of Opacus's hooks on the first layer, whose input needs no gradient.
warnings.filterwarnings("ignore", "Full backward hook is firing")

_ROWS_AT_A_TIME = 128


def _norms(by_row: list[torch.Tensor]) -> torch.Tensor:
    """Return the norm of each row's gradient, given (rows, ...) for each parameter."""
    flat = [samples.detach().reshape(len(samples), -1) for samples in by_row]
    return torch.cat(flat, dim=1).square().sum(dim=1).sqrt()


def _overflow_marks(scores: torch.Tensor) -> torch.Tensor:
    """Return (rows, 1) factors: NaN for a row whose scores overflow, and 1 for any other."""
    return torch.where(scores.square().sum(dim=1, keepdim=True).isfinite(), 1.0, torch.nan)


def _nan_on_overflow(loss: RowLoss, scores: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    """Return one row's loss, whose gradient is NaN if the row's scores overflow."""
    return loss(scores * _overflow_marks(scores), target)


def _clipped_sum(
    clipper: DPOptimizer,
    by_row: list[torch.Tensor],
    counted: torch.Tensor,
    weight: float,
    lane: Lane,
    parts: RunningParts,
) -> torch.Tensor:
    """Have Opacus clip and add up the gradients of the rows that are `counted` and finite.

    The rows have one weight. Only a weight above 1 applies before clipping.
    """
    norms = _norms(by_row)
    scale = torch.full_like(norms, max(weight, 1.0))
    if lane.step.automatic_clipping:
        scale = lane.schedule.clip_norm / (norms + AUTOMATIC_FLOOR)
    if lane.parts.clipping:
        scale *= parts.row_scales(norms[None], counted[None], slice(None))[0]
        scale = scale.minimum(lane.schedule.clip_norm / (norms + NORM_FLOOR))  # which is finite
    left_out = ~(counted & norms.isfinite())
    for parameter, samples in zip(clipper.params, by_row, strict=True):
        scaled = torch.einsum("i,i...->i...", scale, samples)
        scaled[left_out] = 0
        vars(parameter)["grad_sample"] = scaled
    clipper.clip_and_accumulate()
    sums = [parameter.summed_grad.flatten() for parameter in clipper.params]
    return min(weight, 1.0) * torch.cat(sums)


class _Optimiser:
    """One lane's momentum or Adam, which turns each step's gradient into its direction."""

    def __init__(self, lane: Lane) -> None:
        self._step, self._count = lane.step, 0
        self._first, self._second = torch.zeros_like(lane.start), torch.zeros_like(lane.start)
        self._variance = (lane.noise_std / lane.schedule.batch_size) ** 2

    def __call__(self, gradient: torch.Tensor) -> torch.Tensor:
        if not self._step.adam:
            self._first = self._step.momentum * self._first + gradient
            return self._first
        beta1, beta2 = ADAM_BETAS
        self._count += 1
        self._first = beta1 * self._first + (1 - beta1) * gradient
        self._second = beta2 * self._second + (1 - beta2) * gradient**2
        signal = self._second / (1 - beta2**self._count) - self._variance
        floor = max(ADAM_FLOOR_OF_NOISE * self._variance, ADAM_FLOOR)
        return self._first / (1 - beta1**self._count) / signal.clamp(min=floor).sqrt()


class OpacusEngine:
    """The `opacus` engine, for any model on any device. It implements `Engine`."""

    def __init__(self, data: Dataset, architecture: Architecture, device: str = "cpu") -> None:
        self._data, self._architecture, self._device = data, architecture, device
        order = architecture.order()
        self._to_module, self._from_module = self.put(order), self.put(np.argsort(order))
        self._labels = self.put(data.train.labels)
        self._swapped_labels = self.put(swapped_labels_of(data.train))
        self._cells, self._stand_ins = cells_of(data.train), stand_ins_of(data.train)

    def on(self, data: Dataset, architecture: Architecture) -> "OpacusEngine":
        """Return the same kind of engine on the same device, for other rows."""
        return OpacusEngine(data, architecture, self._device)

    def put(self, array: np.ndarray) -> torch.Tensor:
        """Return the array on the engine's device."""
        return upload(array, self._device)

    def _shaped(self, features: Features) -> torch.Tensor:
        return self.put(np.asarray(features)).reshape(-1, *self._architecture.shape)

    def _inputs(self, rows: np.ndarray) -> torch.Tensor:
        """Return what the module is shown of these training rows."""
        return self._shaped(self._data.train.features[self._stand_ins[rows]])

    def _copies(self, rows: np.ndarray, copier: Copier | None) -> torch.Tensor:
        """Return what a step shows the module of these rows, with each row's copies in turn."""
        inputs = self._inputs(rows)
        if not copier:
            return inputs
        return copier(inputs.flatten(1)[None], self.put(rows)[None]).reshape(-1, *inputs.shape[1:])

    def _module(self, weights: torch.Tensor) -> nn.Module:
        module = self._architecture.module().to(self._device)
        nn.utils.vector_to_parameters(weights[self._to_module], trainable(module))
        return module

    def train(self, lanes: Sequence[Lane]) -> torch.Tensor:
        """Take each lane's steps, and return the weights as (lanes, weights)."""
        return self.train_with_memory(lanes).models

    def train_with_memory(self, lanes: Sequence[Lane]) -> Trained:
        """Take each lane's steps, with any parts that it has."""
        trained = torch.empty(len(lanes), len(self._to_module), device=self._device)
        memories = []
        for index, lane in enumerate(lanes):
            parts = RunningParts([lane])
            with seeded(lane.streams, "dropout", self._device), full_precision():
                trained[index] = self._train_lane(lane, parts)[self._from_module]
            memories += parts.memories
        return Trained(trained, memories)

    def _train_lane(self, lane: Lane, parts: RunningParts) -> torch.Tensor:
        schedule, module = lane.schedule, self._module(lane.start)
        parameters = trainable(module)
        clipper = None
        if schedule.clip_norm < np.inf:
            module = self._hooked(module)
            clipper = DPOptimizer(
                torch.optim.SGD(parameters, lr=lane.step.lr),
                noise_multiplier=schedule.noise_multiplier,
                max_grad_norm=schedule.clip_norm,
                expected_batch_size=None,
                loss_reduction="sum",
            )
        weights = start = lane.start[self._to_module]
        optimiser = _Optimiser(lane)
        for step in range(schedule.steps):
            parts.begin(step, 1)
            copier = Copier.of([lane], step, self._data)
            total = self._batch_sum(module, clipper, batch_of(lane, step), lane, parts, copier)
            total = total[None, self._from_module]  # as the parts see it
            if schedule.noise_multiplier:
                noise = parts.noise(self.put(noise_of(lane, step, len(start))[None]))
                total += lane.noise_std * noise
            gradient = parts.direction(total / schedule.batch_size)[0, self._to_module]
            gradient += lane.step.l2 * weights
            gradient += lane.step.proximal * (weights - start)
            if lane.drift is not None:
                gradient += lane.drift[self._to_module]
            weights = weights - lane.step.lr * optimiser(gradient)
            nn.utils.vector_to_parameters(weights, parameters)
        return weights

    def _row_weights(self, lane: Lane, batch: np.ndarray) -> np.ndarray:
        train = self._data.train
        by_class = lane.step.weight_by_class(len(self._data.classes))
        by_cell = lane.step.weight_by_cell(len(self._data.groups))
        class_weights = np.where(batch < train.first_canary, by_class[train.labels[batch]], 1.0)
        return class_weights * by_cell[self._cells[batch]]

    def _batch_sum(
        self,
        module: nn.Module,
        clipper: DPOptimizer | None,
        batch: np.ndarray,
        lane: Lane,
        parts: RunningParts,
        copier: Copier | None,
    ) -> torch.Tensor:
        """Return the sum of a batch's gradients, which takes one pass for each weight of a row."""
        row_weights = self._row_weights(lane, batch)
        counts = row_weights != 0
        row_weights[~counts] = 1  # so that blank rows need no pass of their own
        total, copies = torch.zeros_like(lane.start), copier.copies if copier else 1
        for weight in np.unique(row_weights).tolist():
            alike = row_weights == weight
            inputs, counted = self._copies(batch[alike], copier), self.put(counts[alike])
            rows = batch[alike].repeat(copies)
            labels = self._swapped_labels[rows] if weight < 0 else self._labels[rows]
            if clipper is None:
                counted = counted.repeat_interleave(copies)
                total += (
                    abs(weight) / copies * self._plain_sum(module, inputs, rows, labels, counted)
                )
            else:
                clipper.zero_grad(set_to_none=True)
                by_copy = self._gradients_by_row(module, inputs, rows, labels)
                self._plant_canaries(by_copy, rows)
                by_row = [samples.unflatten(0, (-1, copies)).mean(1) for samples in by_copy]
                total += _clipped_sum(clipper, by_row, counted, abs(weight), lane, parts)
        return total

    def _plain_sum(
        self,
        module: nn.Module,
        inputs: torch.Tensor,
        rows: np.ndarray,
        labels: torch.Tensor,
        counted: torch.Tensor,
    ) -> torch.Tensor:
        """Return the sum of the gradients of the rows that are `counted`, without clipping."""
        inputs[~counted] = inputs[counted.int().argmax()].clone()  # which adds no NaN of its own
        scores = module(inputs).reshape(len(rows), -1)
        loss = self._loss(torch.where(counted[:, None], scores, scores.detach()), labels, rows)
        parts = torch.autograd.grad(loss, trainable(module), materialize_grads=True)
        total = torch.cat([part.detach().flatten() for part in parts])
        return torch.where(counted.any(), total, 0.0)

    def _plant_canaries(self, by_row: list[torch.Tensor], rows: np.ndarray) -> None:
        """Replace the gradients of the canaries among these rows by those that they stand for."""
        numbers = rows - self._data.train.first_canary
        if (is_canary := numbers >= 0).any():
            canaries = self.put(np.flatnonzero(is_canary))
            units = self.put(numbers[is_canary] % by_row[0].shape[1])
            for samples in by_row:
                samples[canaries] = 0
            by_row[0][canaries, units] = CANARY_GRADIENT * self._inputs(rows[is_canary])

    def _gradients_by_row(
        self, module: nn.Module, inputs: torch.Tensor, rows: np.ndarray, labels: torch.Tensor
    ) -> list[torch.Tensor]:
        """Return each parameter's per-example gradients, which are NaN where scores overflow.

        A built-in model must have Opacus's hooks, and no gradients yet.
        """
        model = self._architecture
        if isinstance(model, Wrapped):
            targets = labels
            if model.loss != CROSS_ENTROPY:
                targets = self.put(self._data.train[rows].targets(model.outputs))
            loss = partial(_nan_on_overflow, model.rows_apart.loss)
            return list(replace(model.rows_apart, loss=loss).gradients(module, inputs, targets))
        scores = module(inputs)
        self._loss(scores * _overflow_marks(scores), labels, rows).backward()
        return [vars(parameter)["grad_sample"] for parameter in trainable(module)]

    def _hooked(self, module: nn.Module) -> nn.Module:
        """Add Opacus's hooks for per-example gradients, unless the module is a user's."""
        if isinstance(self._architecture, Wrapped):
            return module
        return GradSampleModule(module, loss_reduction="sum")

    def gradient_norms(self, weights: torch.Tensor, rows: np.ndarray) -> torch.Tensor:
        """Return the norm of each of these training rows' gradients, as `Engine` describes."""
        norms = []
        with seeded(Streams(0), "dropout", self._device), full_precision():
            for piece in np.array_split(rows, len(rows) // _ROWS_AT_A_TIME + 1):
                module = self._hooked(self._module(weights))
                inputs, labels = self._inputs(piece), self._labels[piece]
                norms.append(_norms(self._gradients_by_row(module, inputs, piece, labels)))
        return reported_norms(torch.cat(norms), self.put(blanks_of(self._data.train)[rows]))

    def _loss(self, scores: torch.Tensor, labels: torch.Tensor, rows: np.ndarray) -> torch.Tensor:
        """Return the sum of these rows' losses, for autograd to differentiate."""
        if isinstance(self._architecture, Wrapped) and (row_loss := self._architecture.row_loss):
            pairs = zip(scores, labels, strict=True)
            by_row = (row_loss(row_scores[None], label[None]) for row_scores, label in pairs)
            return sum(by_row, 0 * scores.sum())  # which has a gradient even if the loss has none
        if (loss := self._architecture.loss) == CROSS_ENTROPY:
            return nn.functional.cross_entropy(scores, labels, reduction="sum")
        if loss != HINGE:  # by autograd, so that its `slope` is not trusted
            targets = self.put(self._data.train[rows].targets(scores.shape[1]))
            return loss.value(scores, targets).sum()
        margins = scores * (2 * nn.functional.one_hot(labels, scores.shape[1]) - 1)
        gaps = (1 + HINGE_WIDTH - margins).relu()
        return nn.functional.smooth_l1_loss(
            gaps, torch.zeros_like(gaps), reduction="sum", beta=2 * HINGE_WIDTH
        )

    def scores(self, models: torch.Tensor, *, held_out: bool) -> torch.Tensor:
        """Score `data.test`, or else the training rows, as (models, rows, outputs)."""
        features = (self._data.test if held_out else self._data.train).features
        score: Callable[[nn.Module, torch.Tensor], torch.Tensor] = tensor_scores
        if isinstance(self._architecture, Wrapped) and not held_out:  # a query counts these rows
            score = self._architecture.rows_apart.scores
        with full_precision():
            by_piece = [
                torch.stack([score(self._module(model), self._shaped(piece)) for model in models])
                for piece in in_pieces(features)
            ]
        return torch.cat(by_piece, dim=1)
