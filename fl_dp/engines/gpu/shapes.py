"""What the fused kernel is compiled for: the network, the options in use, and the tiles' sizes."""

import math
from dataclasses import dataclass
from typing import Any

import triton

from fl_dp.engines.cpu.draws import noise_blocks
from fl_dp.engines.lane import FUSED_LOSSES
from fl_dp.models.dense import Network


def _constant(value: Any) -> Any:
    """Wrap a compile-time value for Triton's compiler, or leave it bare for its interpreter."""
    return value if triton.knobs.runtime.interpret else triton.language.constexpr(value)


class _Constants:
    def __post_init__(self) -> None:
        vars(self).update({name: _constant(value) for name, value in vars(self).items()})


@dataclass(frozen=True)
class Layer(_Constants):
    """Where a dense layer lies in the flat weights. Its bias is the input after the last."""

    inputs: int
    units: int
    padded: int  # units in a tile
    offset: int
    input_stride: int
    unit_stride: int


@dataclass(frozen=True)
class KernelSpec(_Constants):
    """The constants of one compiled kernel. Each distinct spec is compiled once."""

    layers: tuple[Layer, ...]
    depth: int
    size: int  # weights in all
    loss: int  # its place in `FUSED_LOSSES`
    tanh: bool
    row_stride: int  # between the rows of the table of inputs
    tile_rows: int
    tile_columns: int
    noise_blocks: int  # how many of the generator's blocks make a step's noise
    threads: int
    secret: bool  # whether it trains the secret lanes, or else the seeded ones
    classes: int = 2  # the columns of the `StepTable`'s class weights
    cells: int = 6  # the columns of its cell weights
    target_columns: int = 0  # how many targets a row has, unless its target is a class
    drifts: bool = False  # whether some lane has a drift
    moments: bool = False  # whether some lane has momentum or Adam


def _padded(size: float) -> int:
    """Round a size up to one that Triton's products take: a power of two, from 16 up."""
    return max(16, 2 ** math.ceil(math.log2(max(size, 1))))


def kernel_options(
    network: Network, row_stride: int, batch_size: float, secret: bool = False, **in_use: Any
) -> dict[str, Any]:
    """Return the compile-time arguments of `run_round`. `in_use` sets the spec's last fields."""
    layers, offset = list[Layer](), 0
    for inputs, units in zip(network.sizes, network.sizes[1:], strict=False):
        is_head = len(layers) == len(network.blocks) - 1
        strides = (1, inputs + 1) if is_head else (units, 1)
        layers.append(Layer(inputs, units, _padded(units), offset, *strides))
        offset += (inputs + 1) * units
    width = sum(map(_padded, network.sizes[1:]))
    most_rows = 64 if width == 16 else 32
    if len(layers) > 1 and width > 64:
        most_rows = 16  # with more, the layers' outputs spill from the registers
    rows = min(_padded(batch_size + 2 * math.sqrt(batch_size)), most_rows)
    warps = 8 if rows * width > 1024 else 4
    spec = KernelSpec(
        tuple(map(_constant, layers)),
        depth=len(layers),
        size=network.size,
        loss=FUSED_LOSSES.index(network.loss),
        tanh=network.tanh,
        row_stride=row_stride,
        tile_rows=rows,
        tile_columns=min(_padded(network.sizes[0] + 1), 64 if width == 16 else 32),
        noise_blocks=noise_blocks(network.size, secret),
        threads=32 * warps,
        secret=secret,
        **in_use,
    )
    # With one stage, no load is moved above a barrier.
    return {"SPEC": spec, "num_warps": warps, "num_stages": 1, "enable_fp_fusion": True}
