"""The end of a step in the fused kernel: from a batch's clipped sum to the new weights."""

import triton
import triton.language as tl

from fl_dp.engines import lane as contract
from fl_dp.engines.gpu.draws import normals

_FLOOR = tl.constexpr(contract.ADAM_FLOOR)
_FLOOR_OF_NOISE = tl.constexpr(contract.ADAM_FLOOR_OF_NOISE)


@triton.jit
def _optimised(gradient, moments, places, within, numbers, masses, SIZE: tl.constexpr):
    """Adam's moments are kept as they are after the correction for their start at zero."""
    noise_std, batch_size, _, _, _, momentum, adam = numbers
    first = tl.load(moments + places, within, 0.0)
    second = tl.load(moments + SIZE + places, within, 0.0)
    first = tl.where(adam > 0, first + (gradient - first) / masses[0], momentum * first + gradient)
    second += (gradient * gradient - second) / masses[1]
    tl.store(moments + places, first, within)
    tl.store(moments + SIZE + places, second, within)
    variance = (noise_std / batch_size) * (noise_std / batch_size)
    floor = tl.maximum(_FLOOR_OF_NOISE * variance, _FLOOR)
    return tl.where(adam > 0, first / tl.sqrt_rn(tl.maximum(second - variance, floor)), first)


@triton.jit
def _stepped(
    arrays,
    places,
    within,
    noise,
    numbers,
    masses,
    SIZE: tl.constexpr,
    DRIFTS: tl.constexpr,
    REMEMBERS: tl.constexpr,
):
    weights, start, clipped_sums, drift, moments = arrays
    noise_std, batch_size, lr, l2, proximal, _, _ = numbers
    old = tl.load(weights + places, within, 0.0)
    pulled = within & (proximal + tl.zeros_like(noise) != 0)
    from_start = old - tl.load(start + places, pulled, 0.0)
    gradient = (tl.load(clipped_sums + places, within, 0.0) + noise_std * noise) / batch_size
    gradient = gradient + l2 * old + proximal * from_start
    if DRIFTS:
        gradient += tl.load(drift + places, within, 0.0)
    if REMEMBERS:
        gradient = _optimised(gradient, moments, places, within, numbers, masses, SIZE)
    return old - lr * gradient


@triton.jit
def descend(
    arrays,
    numbers,
    masses,
    step,
    key,
    SIZE: tl.constexpr,
    BLOCKS: tl.constexpr,
    BLOCK: tl.constexpr,
    DRIFTS: tl.constexpr,
    REMEMBERS: tl.constexpr,
):
    """Noise the clipped sum, step the weights, and clear the sum for the next batch."""
    weights, _, clipped_sums, _, _ = arrays
    for first in range(0, BLOCKS, BLOCK):
        blocks = first + tl.arange(0, BLOCK)
        noise = normals(blocks, step, key)
        new = ()
        for quarter in tl.static_range(4):  # all the loads first, so that they wait together
            places = quarter * BLOCKS + blocks
            within = (blocks < BLOCKS) & (places < SIZE)
            new += (
                _stepped(
                    arrays, places, within, noise[quarter], numbers, masses, SIZE, DRIFTS, REMEMBERS
                ),
            )
        for quarter in tl.static_range(4):
            places = quarter * BLOCKS + blocks
            within = (blocks < BLOCKS) & (places < SIZE)
            tl.store(weights + places, new[quarter], within)
            tl.store(clipped_sums + places, 0.0, within)
