"""Momentum and Adam, for one lane. `change` is what plain SGD would add to its weights."""

import numpy as np

from fl_dp.engines.cpu.simd import (
    WIDTH,
    Pointer,
    at,
    fma,
    inlined,
    load,
    maximum,
    root,
    splat,
    store,
)
from fl_dp.engines.lane import ADAM_BETAS, ADAM_FLOOR, ADAM_FLOOR_OF_NOISE

f32 = np.float32
_BETA1, _BETA2 = ADAM_BETAS


@inlined
def momentum_step(
    weights: Pointer, change: Pointer, velocity: Pointer, size: int, momentum: np.float32
) -> None:
    for j in range(0, size, WIDTH):
        moving = fma(splat(momentum), load(velocity, j), load(change, j))
        store(velocity, j, moving)
        store(weights, j, load(weights, j) + moving)


@inlined
def adam_step(
    weights: Pointer,
    change: Pointer,
    moments: Pointer,
    size: int,
    step: int,
    lr: np.float32,
    noise_std: np.float32,
) -> None:
    """Take Adam's step. `moments` holds both moments, with their bias corrected."""
    of_first = splat(f32((1 - _BETA1) / (1 - _BETA1 ** (step + 1))))
    of_second = splat(f32((1 - _BETA2) / (1 - _BETA2 ** (step + 1))))
    variance, squares = noise_std * noise_std, at(moments, size)
    floor = splat(max(f32(ADAM_FLOOR_OF_NOISE) * variance, f32(ADAM_FLOOR)))
    for j in range(0, size, WIDTH):
        gradient = load(change, j) * splat(f32(-1) / lr)
        first = fma(of_first, gradient - load(moments, j), load(moments, j))
        second = fma(of_second, gradient * gradient - load(squares, j), load(squares, j))
        store(moments, j, first)
        store(squares, j, second)
        direction = first / root(maximum(second - splat(variance), floor))
        store(weights, j, fma(splat(-lr), direction, load(weights, j)))
