"""Momentum and Adam, for one vector of a lane's weights at a time."""

import numpy as np

from fl_dp.engines.cpu.simd import Pointer, Vector, fma, inlined, load, maximum, root, splat, store
from fl_dp.engines.lane import ADAM_BETAS, ADAM_FLOOR, ADAM_FLOOR_OF_NOISE

f32 = np.float32
_BETA1, _BETA2 = ADAM_BETAS


@inlined
def momentum_direction(gradient: Vector, velocity: Pointer, momentum: np.float32) -> Vector:
    """Add the gradient to the decayed velocity, and return the new velocity."""
    direction = fma(splat(momentum), load(velocity, 0), gradient)
    store(velocity, 0, direction)
    return direction


@inlined
def adam_shares(step: int) -> tuple:
    """Return the share that this step's gradient has in each of Adam's bias-corrected moments."""
    in_mean = (1 - _BETA1) / (1 - _BETA1 ** (step + 1))
    in_square = (1 - _BETA2) / (1 - _BETA2 ** (step + 1))
    return f32(in_mean), f32(in_square)


@inlined
def adam_direction(
    gradient: Vector, means: Pointer, squares: Pointer, shares: tuple, noise_variance: np.float32
) -> Vector:
    """Update Adam's moments, which are stored with their bias corrected, and return its step."""
    mean = fma(splat(shares[0]), gradient - load(means, 0), load(means, 0))
    square = fma(splat(shares[1]), gradient * gradient - load(squares, 0), load(squares, 0))
    store(means, 0, mean)
    store(squares, 0, square)
    floor = max(f32(ADAM_FLOOR_OF_NOISE) * noise_variance, f32(ADAM_FLOOR))
    return mean / root(maximum(square - splat(noise_variance), splat(floor)))
