"""The sizes of the fused kernel's tiles."""

import math
from typing import Any

from fl_dp.engines.cpu.draws import noise_blocks
from fl_dp.engines.lane import FUSED_LOSSES
from fl_dp.models.dense import Network


def _padded(size: float) -> int:
    """Triton's products take powers of two, from 16 up."""
    return max(16, 2 ** math.ceil(math.log2(max(size, 1))))


def kernel_options(
    network: Network,
    stride: int,
    batch_size: float,
    cells: int = 0,
    drifts: bool = False,
    remembers: bool = False,
) -> dict[str, Any]:
    """The compile-time arguments of `run_round`. The last three compile in what some lane needs:
    so many weights by group, a drift, and momentum or Adam."""
    features, *hidden, classes = network.sizes
    first, second = (*hidden, 0, 0)[:2]
    widths = sum(map(_padded, network.sizes[1:]))
    rows = min(_padded(batch_size + 2 * math.sqrt(batch_size)), 64 if widths <= 112 else 32)
    warps = 8 if rows * widths > 2048 else 4
    return {
        "FEATURES": features,
        "FIRST": first,
        "SECOND": second,
        "CLASSES": classes,
        "FIRST_PADDED": _padded(first),
        "SECOND_PADDED": _padded(second),
        "CLASSES_PADDED": _padded(classes),
        "LOSS": FUSED_LOSSES.index(network.loss),
        "TANH": network.tanh,
        "CELLS": cells,
        "DRIFTS": drifts,
        "REMEMBERS": remembers,
        "STRIDE": stride,
        "SIZE": network.size,
        "BLOCKS": noise_blocks(network.size),
        "ROWS": rows,
        "TILE": min(_padded(features + 1), 64 if widths == 16 else 32),
        "BLOCK": 32 * warps,
        "PRECISION": "ieee",
        "num_warps": warps,
        "enable_fp_fusion": True,
        "num_stages": 1,  # a load must not be moved above a barrier
    }
