"""Makes the augmented copies of a batch's rows, for the tensor engine and the reference alike.

The user's function runs under `vmap`, so it is shown one row, and cannot reach another. Its random
numbers follow from the lane's streams, the step, the row's index and the copy's number. So a row's
copies do not depend on which other rows were sampled, nor on how an engine splits the batch. No ε
rests on those numbers, so they need no cryptographic generator.
"""

import math
import random
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.func import vmap

from fl_dp.arrays import beside
from fl_dp.data.dataset import Dataset
from fl_dp.engines.augmentation import Augment, Augmentation
from fl_dp.engines.lane import Lane
from fl_dp.errors import FallbackWarning, FlDpError, first_line
from fl_dp.models.interface import shape_of
from fl_dp.models.rows_apart import restoring_rng, why_vmap_failed

# SplitMix64's constants (Steele, Lea and Flood 2014), as the signed integers that PyTorch has.
_INCREMENT = 0x9E3779B97F4A7C15 - 2**64
_MULTIPLIERS = 0xBF58476D1CE4E5B9 - 2**64, 0x94D049BB133111EB - 2**64
_FLOAT_BITS = 24


def _shifted(words: Tensor, bits: int) -> Tensor:
    """Shift 64-bit words to the right as if they had no sign."""
    return (words >> bits) & (2 ** (64 - bits) - 1)


def _split_mix(seeds: Tensor, positions: Tensor) -> Tensor:
    """Return the words at these positions in the sequences that SplitMix64 makes of the seeds."""
    words = seeds + (positions + 1) * _INCREMENT
    words = (words ^ _shifted(words, 30)) * _MULTIPLIERS[0]
    words = (words ^ _shifted(words, 27)) * _MULTIPLIERS[1]
    return words ^ _shifted(words, 31)


def _augmented(augment: Augment, rows: Tensor, seeds: Tensor) -> Tensor:
    """Return one copy of each of (rows, *shape), given a seed for each. It may change the rows."""

    def of_row(row: Tensor, seed: Tensor) -> Tensor:
        drawn = 0

        def uniform(*sizes: int | Sequence[int]) -> Tensor:
            nonlocal drawn
            shape = np.ravel(sizes).tolist()
            positions = drawn + torch.arange(math.prod(shape), device=rows.device)
            drawn += len(positions)
            words = _split_mix(seed, positions.reshape(shape))
            return _shifted(words, 64 - _FLOAT_BITS).float() / 2**_FLOAT_BITS

        return augment(row, uniform)

    return vmap(of_row)(rows, seeds).detach().float()


def _augmented_or_plain(augment: Augment, rows: Tensor, seeds: Tensor) -> Tensor:
    """Return one copy of each row, which is the row itself where the function raises an error."""
    try:
        return _augmented(augment, rows.clone(), seeds)
    except torch.OutOfMemoryError:  # which the engine answers with fewer lanes
        raise
    except Exception as error:  # to stop here would tell that there is such a row
        message = (
            f"training.augment={augment.name} fails for some rows ({type(error).__name__}), "
            "which stay as they are."
        )
        warnings.warn(message, FallbackWarning, stacklevel=1)
    copies = rows.clone()
    for place in range(len(rows)):
        alone = slice(place, place + 1)
        with suppress(Exception):
            copies[alone] = _augmented(augment, rows[alone].clone(), seeds[alone])
    return copies


def row_shape(data: Dataset) -> tuple[int, ...]:
    """Return the shape in which a row is augmented. It leaves out the inputs of canaries."""
    if data.train.canaries and data.encoding.inputs:
        return shape_of(data.encoding.inputs)
    return shape_of(data.inputs)


@dataclass(frozen=True)
class Copier:
    """Makes the copies of one step, in lanes that have the same augmentation."""

    augmentation: Augmentation
    seeds: Tensor  # (lanes,)
    shape: tuple[int, ...]
    first_canary: int

    @classmethod
    def of(cls, lanes: Sequence[Lane], step: int, data: Dataset) -> "Copier | None":
        """Return the copier for a step of these lanes, or None if they are not augmented."""
        if not (augmentation := lanes[0].step.augmentation):
            return None
        keys = [lane.streams.key(f"copies {step}").view(np.int64)[0] for lane in lanes]
        seeds = beside(lanes[0].start, np.array(keys))
        return cls(augmentation, seeds, row_shape(data), data.train.first_canary)

    @property
    def copies(self) -> int:
        """The number of copies of each row."""
        return self.augmentation.copies

    def __call__(self, features: Tensor, rows: Tensor, lanes: slice = slice(None)) -> Tensor:
        """Turn (lanes, batch, inputs) into (lanes, batch · copies, inputs), each row's in turn.

        `rows` has their indices. Inputs beyond the row's shape, such as a bias's, stay as they are.
        So does a canary, which stands for a gradient, and not for a row.
        """
        numbers = torch.arange(self.copies, device=rows.device)
        seeds = _split_mix(self.seeds[lanes, None, None], rows[..., None] * self.copies + numbers)
        repeated, width = features.repeat_interleave(self.copies, 1), math.prod(self.shape)
        plain = repeated[..., :width]
        augment, shaped = self.augmentation.augment, plain.reshape(-1, *self.shape)
        copies = _augmented_or_plain(augment, shaped, seeds.flatten()).reshape(plain.shape)
        is_real = (rows < self.first_canary).repeat_interleave(self.copies, 1)
        plain.copy_(torch.where(is_real[..., None], copies, plain))
        return repeated


def require_usable(augment: Augment, shape: tuple[int, ...]) -> None:
    """Try the function on made-up rows of this shape, and refuse it unless it can be trained with.

    A copy must have its row's shape, and follow from that row and from `uniform` alone.
    """
    subject = f"training.augment={augment.name}"
    rows, others = torch.rand(2, 4, *shape, generator=torch.Generator().manual_seed(0))

    def copies_after(earlier_rows: Tensor) -> Tensor:
        _augmented(augment, earlier_rows.clone(), torch.arange(len(rows)))
        return _augmented(augment, rows.clone(), torch.arange(len(rows)))

    with restoring_rng():
        next_draws = random.random(), np.random.random()
    try:
        with restoring_rng():
            first, second = copies_after(rows), copies_after(others)
            draws_elsewhere = (random.random(), np.random.random()) != next_draws
    except RuntimeError as error:
        if "random" not in str(error):
            raise FlDpError(f"{subject}: {why_vmap_failed(error)}.") from error
        draws_elsewhere = True
    except Exception as error:  # the function may raise anything
        size = " × ".join(map(str, shape))
        raise FlDpError(f"{subject} cannot copy a row of {size}: {first_line(error)}.") from error
    if draws_elsewhere:
        raise FlDpError(f"{subject}: take its random numbers from its second argument alone.")
    if first.shape != rows.shape:
        raise FlDpError(
            f"{subject}: it must keep the shape {shape}, and gave {(*first.shape[1:],)}."
        )
    if not first.isfinite().all():
        raise FlDpError(f"{subject}: it gives NaN or infinity for random rows.")
    if not torch.equal(first, second):
        raise FlDpError(f"{subject}: a copy must not depend on the rows or calls that came before.")
