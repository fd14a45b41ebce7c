"""The CPU engine's batches and noise, computed on the device for many steps and streams at once.

`keys` is (streams, 4) and `steps` is (steps,), both int64. Results are (steps, streams, ...).
"""

import math

import torch
from fl_dp.engines.cpu.draws import KEY_STEPS, MULTIPLIERS, noise_blocks
from torch import Tensor

_LOW = 0xFFFFFFFF


def philox(blocks: int, steps: Tensor, keys: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    a, b = torch.arange(blocks, device=keys.device), steps[:, None, None]
    first, second, c, d = keys.T[:, :, None]
    for _ in range(10):
        p, q = a * MULTIPLIERS[0], c * MULTIPLIERS[1]  # these may wrap, which keeps all 64 bits
        a, b, c, d = ((q >> 32) ^ b ^ first) & _LOW, q, ((p >> 32) ^ d ^ second) & _LOW, p
        first, second = first + KEY_STEPS[0], second + KEY_STEPS[1]
    return a, b & _LOW, c, d & _LOW


def poisson_positions(count: int, rates: Tensor, steps: Tensor, keys: Tensor) -> Tensor:
    """The first `count` (an even number) rows taken from an endless client, in rising order."""
    a, b, c, d = philox(count // 2, steps, keys)
    high, low = torch.stack([a, c], -1).flatten(-2), torch.stack([b, d], -1).flatten(-2)
    uniform = ((high << 20 | low >> 12).double() + 0.5) * 2.0**-52
    gaps = (uniform.log() * (1 / torch.log1p(-rates))[:, None]).long()
    return (gaps + 1).cumsum(-1) - 1


def unit_noise(size: int, steps: Tensor, keys: Tensor) -> Tensor:
    a, b, c, d = philox(noise_blocks(size), steps, keys)
    radius = (-2 * ((torch.cat([a, b], -1).float() + 0.5) * 2.0**-32).log()).sqrt()
    words = torch.cat([c, d], -1)
    angle = (words - (words >> 31 << 32)).float() * (math.pi * 2.0**-31)
    return torch.cat([radius * angle.cos(), radius * angle.sin()], -1)[..., :size]
