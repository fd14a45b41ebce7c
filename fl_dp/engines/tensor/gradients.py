"""The forms in which one parameter's per-example gradients are kept until they are clipped.

Axes are (lanes, batch, places, units), where a layer is applied at several places of a row.
"""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm

from fl_dp.engines.lane import SQUARE_FLOOR


def _made_finite(values: Tensor) -> Tensor:
    """Replace NaN and infinity by finite numbers, in place unless `values` is a strided view."""
    return values.contiguous().nan_to_num_()


class Materialised(NamedTuple):
    """One parameter's per-example gradients, written out in full."""

    by_row: Tensor  # (lanes, batch, numbers)

    def squared_norms(self) -> Tensor:
        """Return the squared norm of each row's gradient, as (lanes, batch)."""
        return vector_norm(self.by_row, dim=-1).square()

    def sum(self, factors: Tensor) -> Tensor:
        """Add up the rows' gradients, each times its factor. A factor of zero cancels even NaN.

        This overwrites what is not finite, so take the norms first.
        """
        return factors[:, None] @ _made_finite(self.by_row)


class Ghost(NamedTuple):
    """A linear layer's per-example gradients, kept as the factors of Σ delta ⊗ input.

    The sum is over a row's places. This is ghost clipping (Li et al. 2022).
    """

    inputs: Tensor
    deltas: Tensor

    def squared_norms(self) -> Tensor:
        """Return the squared norm of each row's gradient, as (lanes, batch)."""
        if self.inputs.shape[2] == 1:
            of_inputs = vector_norm(self.inputs[:, :, 0], dim=-1).square()
            of_deltas = vector_norm(self.deltas[:, :, 0], dim=-1).square()
            # Without a bias among the inputs, their square may be the one that underflows.
            return (of_inputs + SQUARE_FLOOR) * (of_deltas + SQUARE_FLOOR)
        # The places' terms may nearly cancel, and a norm that came out too small would not clip.
        inputs, deltas = self.inputs.double(), self.deltas.double()
        return ((inputs @ inputs.mT) * (deltas @ deltas.mT)).sum((2, 3)).clamp(min=0).float()

    def sum(self, factors: Tensor) -> Tensor:
        """Add up the rows' gradients, each times its factor. A factor of zero cancels even NaN.

        This overwrites what is not finite, so take the norms first.
        """
        deltas = _made_finite(self.deltas) * factors[..., None, None]
        return deltas.flatten(1, 2).mT @ _made_finite(self.inputs).flatten(1, 2)


class Kernels(NamedTuple):
    """A convolution's per-example gradients as a CPU's kernel leaves them, with their norms."""

    by_row: Tensor  # (lanes, batch, patch · padded units), with zeros where a norm is not finite
    squares: Tensor  # (lanes, batch)
    patch: int
    units: int

    def squared_norms(self) -> Tensor:
        """Return the squared norm of each row's gradient, as (lanes, batch)."""
        return self.squares

    def sum(self, factors: Tensor) -> Tensor:
        """Add up the rows' gradients, each times its factor, as (lanes, units, patch)."""
        sums = (factors[:, None] @ self.by_row).view(len(factors), self.patch, -1)
        return sums[..., : self.units].mT


Gradients = Materialised | Ghost | Kernels


def suits_ghost(places: int, width: int, units: int) -> bool:
    """Whether a layer's per-example gradients take less work as a `Ghost` than written out."""
    return places == 1 or 2 * places * (width + units) < width * units


def of_layer(inputs: Tensor, deltas: Tensor) -> Gradients:
    """Return a linear layer's per-example gradients, in the form that takes less work."""
    places, width = inputs.shape[2:]
    if suits_ghost(places, width, deltas.shape[-1]):
        return Ghost(inputs, deltas)
    return Materialised((deltas.mT @ inputs).flatten(2))


def norms_of(gradients: Iterable[Gradients]) -> Tensor:
    """Return the norm of each row's gradient in all these parameters, as (lanes, batch)."""
    return torch.stack([part.squared_norms() for part in gradients]).sum(0).sqrt()


def joined_copies(values: Tensor, copies: int) -> Tensor:
    """Turn (lanes, batch · copies, ..., units) into (lanes, batch, places, units)."""
    return values.reshape(len(values), values.shape[1] // copies, -1, values.shape[-1])
