"""Runs the `StepParts` of lanes that step together, and holds their memory meanwhile.

A user's part is written for one row or one client, and is called under `vmap`. So it cannot reach
another row, and its memory can change only in the calls that are given noisy values.
"""

import math
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.func import vmap

from fl_dp.arrays import beside
from fl_dp.engines.lane import Lane
from fl_dp.engines.step_parts import (
    CLIENT_OPTIMIZER,
    CLIP_RULE,
    STEP_NOISE,
    Memories,
    Memory,
    Step,
    require_like,
)
from fl_dp.errors import FallbackWarning, FlDpError, first_line

COUNTS_STREAM = "engines/counts of a clip rule"  # which must not be the stream of any query


class RunningParts:
    """The parts of lanes that have equal ones. The lanes come longest first.

    Each step is a call of `begin`, of `row_scales` for all the batch's rows, of `noise`, and of
    `direction`.
    """

    def __init__(self, lanes: Sequence[Lane]) -> None:
        self._lanes, self.parts, self._like = lanes, lanes[0].parts, lanes[0].start
        self._memory = {
            part: {name: torch.stack([lane.memory[part][name] for lane in lanes]) for name in names}
            for part, names in lanes[0].memory.items()
        }
        steps_before = np.array([lane.steps_before for lane in lanes])
        settings = [
            (
                lane.step.lr,
                lane.schedule.clip_norm,
                lane.schedule.batch_size,
                lane.noise_std / (lane.schedule.batch_size or 1),
            )
            for lane in lanes
        ]
        columns = beside(self._like, np.array(settings, np.float32)).T
        self._first_step = Step(beside(self._like, steps_before), *columns)
        self._counts_shape = self._try_rule() if self.parts.clipping else ()
        self._count_noise = self._draw_count_noise() if self.parts.has_counts else None

    def _try_rule(self) -> tuple[int, ...]:
        """Return the shape of the counts for a norm of 0. Only here can the rule stop the run."""
        self._step = self._first_step
        no_norms = self._like.new_zeros(len(self._lanes), 1)
        return tuple(self._by_row(no_norms, slice(None))[1].shape[2:])

    def _draw_count_noise(self) -> Tensor:
        """Draw the noise of all the round's counts, as (lanes, steps, *the counts' shape)."""
        shape = self._counts_shape
        noise = np.zeros((len(self._lanes), self._lanes[0].schedule.steps, *shape), np.float32)
        for of_lane, lane in zip(noise, self._lanes, strict=True):
            std, steps = lane.schedule.noise_multiplier, lane.schedule.steps
            normals = lane.streams.generator(COUNTS_STREAM).standard_normal((*shape, steps))
            of_lane[:steps] = np.moveaxis(normals, -1, 0) * std / math.sqrt(self.parts.count_share)
        return beside(self._like, noise)

    def begin(self, number: int, width: int) -> None:
        """Start the round's step of this number, in the first `width` lanes."""
        self._number, self._width = number, width
        step = Step(*(column[:width] for column in self._first_step))
        self._step = step._replace(number=step.number + number)
        if self._count_noise is not None:
            self._noise_of_counts = self._count_noise[:width, number]
            self._counts = torch.zeros_like(self._noise_of_counts)

    def row_scales(self, norms: Tensor, counted: Tensor, lanes: slice) -> Tensor:
        """Return the rule's weights for (lanes, rows) norms, and add those rows to the counts.

        The rule is not shown the norm of a row that is not `counted`, or of one that is not finite.
        A weight that is negative or NaN becomes 0, as does a count that is not finite.
        """
        counted = counted & norms.isfinite()
        weights, counts = self._by_row_or_zero(torch.where(counted, norms, 0.0), lanes)
        if self._count_noise is not None:
            flat = counts.reshape(*norms.shape, -1)
            lengths = flat.square().sum(-1, keepdim=True).sqrt()
            adds = counted[..., None] & lengths.isfinite()
            clipped = torch.where(adds, flat / lengths.clamp(min=1), 0.0)
            self._counts[lanes] += clipped.sum(1).reshape(self._counts[lanes].shape)
        return torch.where(weights > 0, weights, 0.0)

    def _by_row_or_zero(self, norms: Tensor, lanes: slice) -> tuple[Tensor, Tensor]:
        """Do as `_by_row`, but give zeros to each row for which the rule raises an error."""
        try:
            return self._by_row(norms, lanes)
        except Exception as error:  # to stop here would tell that there is such a row
            name, kind = type(self.parts.clipping).__name__, type(error).__name__
            message = f"{name} fails for some rows ({kind}), which add 0."
            warnings.warn(message, FallbackWarning, stacklevel=1)
        weights = torch.zeros_like(norms)
        counts = norms.new_zeros(*norms.shape, *self._counts_shape)
        first_lane = lanes.start or 0
        for lane, row in np.ndindex(*norms.shape):
            alone = slice(first_lane + lane, first_lane + lane + 1)
            with suppress(Exception):
                weight, count = self._by_row(norms[lane, row].reshape(1, 1), alone)
                weights[lane, row], counts[lane, row] = weight[0, 0], count[0, 0]
        return weights, counts

    def _by_row(self, norms: Tensor, lanes: slice) -> tuple[Tensor, Tensor]:
        """Return each row's weight and its part of the counts, as the rule gives them."""
        rule = self.parts.clipping
        assert rule

        def of_row(norm: Tensor, step: Step, memory: Memory) -> tuple[Tensor, Tensor]:
            weight = self._floats(rule.weight(norm, step, dict(memory)))
            if weight.shape != ():
                shape = tuple(weight.shape)
                raise FlDpError(f"{rule.weight.__qualname__} returned {shape}, and not one number")
            if not self.parts.has_counts:
                return weight, weight
            return weight, self._floats(rule.count(norm, step, dict(memory)))

        # These are copies, so that nothing that is written to them outlasts the call.
        step = Step(*(column[lanes].clone() for column in self._step))
        memory = self._memory[CLIP_RULE].items()
        of_lanes = {name: array[: len(self._step.lr)][lanes].clone() for name, array in memory}
        return _mapped(rule, vmap(of_row, (0, None, None)), norms.clone(), step, of_lanes)

    def noise(self, fresh: Tensor) -> Tensor:
        """Return the step's unit noise, given independent standard normals of (lanes, weights)."""
        if not self.parts.noise:
            return fresh
        before = self._recall(STEP_NOISE)
        lanes = self._lanes[: self._width]
        noise, memory = self.parts.noise.apply(fresh, lanes, self._number, dict(before))
        self._keep(STEP_NOISE, {k: array for k, array in memory.items() if array is not before[k]})
        return noise

    def direction(self, gradient: Tensor) -> Tensor:
        """End the step, and return the optimiser's direction for the noisy gradients."""
        rule, optimizer = self.parts.clipping, self.parts.optimizer
        if rule and self._count_noise is not None:

            def updated(counts: Tensor, step: Step, memory: Memory) -> tuple[Tensor, Memory]:
                after = rule.update(counts, step, dict(memory))
                return counts, self._checked(after, memory, rule.update)

            counts = self._counts + self._noise_of_counts
            _, memory = _mapped(rule, updated, counts, self._step, self._recall(CLIP_RULE))
            self._keep(CLIP_RULE, memory)
        if not optimizer:
            return gradient

        def applied(gradient: Tensor, step: Step, memory: Memory) -> tuple[Tensor, Memory]:
            result = optimizer.apply(gradient, step, dict(memory))
            if not isinstance(result, tuple) or np.shape(result[0]) != gradient.shape:
                name = optimizer.apply.__qualname__
                raise FlDpError(f"{name} must return a direction of (weights,), and the memory")
            return self._floats(result[0]), self._checked(result[1], memory, optimizer.apply)

        before = self._recall(CLIENT_OPTIMIZER)
        direction, memory = _mapped(optimizer, applied, gradient, self._step, before)
        direction = direction.clone()  # it may be an array of the memory, as it was before
        self._keep(CLIENT_OPTIMIZER, memory)
        return direction

    @property
    def memories(self) -> list[Memories]:
        """Each lane's memory after the steps that have been taken."""
        return [
            {
                part: {name: array[index] for name, array in arrays.items()}
                for part, arrays in self._memory.items()
            }
            for index in range(len(self._lanes))
        ]

    def _tensor(self, value: Any) -> Tensor:
        return value if isinstance(value, Tensor) else beside(self._like, np.asarray(value))

    def _floats(self, value: Any) -> Tensor:
        return self._tensor(value).float()

    def _checked(self, memory: Memory, before: Memory, method: object) -> Memory:
        require_like(memory, before, method)
        # Copies, since one of them may be another of the arrays that they are about to replace.
        return {name: self._tensor(value).clone() for name, value in memory.items()}

    def _recall(self, part: str) -> Memory:
        return {name: array[: self._width] for name, array in self._memory[part].items()}

    def _keep(self, part: str, memory: Memory) -> None:
        for name, array in memory.items():
            self._memory[part][name][: self._width] = array


def _mapped(part: object, function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a function of one lane for all the lanes, and explain what `vmap` cannot follow."""
    try:
        return vmap(function)(*arguments)
    except RuntimeError as error:
        if "vmap" not in str(error) and "data pointer" not in str(error):
            raise
        raise FlDpError(
            f"{type(part).__name__} runs under vmap, so it cannot branch on a tensor, make a float "
            "or a NumPy array of one, write to its arguments or draw random numbers. Use "
            f"PyTorch's operations, such as torch.where. ({first_line(error)})"
        ) from error
