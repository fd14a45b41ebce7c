"""The end of a step in the fused kernel: from a batch's clipped sum to the new weights."""

# mypy: ignore-errors

import triton
import triton.language as tl

from fl_dp.engines import lane as contract
from fl_dp.engines.gpu.draws import normals

_FLOOR = tl.constexpr(contract.ADAM_FLOOR)
_FLOOR_OF_NOISE = tl.constexpr(contract.ADAM_FLOOR_OF_NOISE)


@triton.jit
def _direction(gradient, moments, within, table, lane, beta_sums, SIZE: tl.constexpr):
    """Return momentum's or Adam's direction. Adam's moments are stored with bias corrected."""
    adam, momentum = tl.load(table.adam + lane) > 0, tl.load(table.momentum + lane)
    first, second = tl.load(moments, within, 0.0), tl.load(moments + SIZE, within, 0.0)
    first = tl.where(adam, first + (gradient - first) / beta_sums[0], momentum * first + gradient)
    second += (gradient * gradient - second) / beta_sums[1]
    tl.store(moments, first, within)
    tl.store(moments + SIZE, second, within)
    noise_std = tl.load(table.noise_std + lane) / tl.load(table.batch_size + lane)
    variance = noise_std * noise_std
    floor = tl.maximum(_FLOOR_OF_NOISE * variance, _FLOOR)
    return tl.where(adam, first / tl.sqrt_rn(tl.maximum(second - variance, floor)), first)


@triton.jit
def update_weights(arrays, draws, table, lane, step, beta_sums, SPEC: tl.constexpr):
    """Noise the clipped sum, step the weights, and clear the sum for the next batch."""
    weights, start, sums, drift, moments = arrays
    noise_std, batch_size = tl.load(table.noise_std + lane), tl.load(table.batch_size + lane)
    lr, l2 = tl.load(table.lr + lane), tl.load(table.l2 + lane)
    proximal = tl.load(table.proximal + lane)
    for first in range(0, SPEC.noise_blocks, SPEC.threads):
        blocks = first + tl.arange(0, SPEC.threads)
        noise, new = normals(draws, lane, step, blocks, SPEC.secret), ()
        for part in tl.static_range(len(noise)):  # all the loads first, so that they wait together
            places = part * SPEC.noise_blocks + blocks
            within = (blocks < SPEC.noise_blocks) & (places < SPEC.size)
            old = tl.load(weights + places, within, 0.0)
            pulled = within & (proximal + tl.zeros_like(old) != 0)
            from_start = old - tl.load(start + places, pulled, 0.0)
            gradient = (tl.load(sums + places, within, 0.0) + noise_std * noise[part]) / batch_size
            gradient = gradient + l2 * old + proximal * from_start
            if SPEC.drifts:
                gradient += tl.load(drift + places, within, 0.0)
            if SPEC.moments:
                gradient = _direction(
                    gradient, moments + places, within, table, lane, beta_sums, SPEC.size
                )
            new += (old - lr * gradient,)
        for part in tl.static_range(len(noise)):
            places = part * SPEC.noise_blocks + blocks
            within = (blocks < SPEC.noise_blocks) & (places < SPEC.size)
            tl.store(weights + places, new[part], within)
            tl.store(sums + places, 0.0, within)
