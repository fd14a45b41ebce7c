"""Compile the Triton kernels without a GPU, and report what they need of one.

python -m benchmarks.kernels [80|90] [a part of the shapes' names]
"""

import re
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptxas
from triton.compiler import ASTSource

from fl_dp.engines.gpu.draws import fill_draws
from fl_dp.engines.gpu.shapes import kernel_options
from fl_dp.engines.gpu.steps import run_round
from fl_dp.engines.gpu.table import DrawTable
from fl_dp.engines.lane import StepTable
from fl_dp.models.dense import Network
from fl_dp.models.losses import HAZARD, HINGE, SQUARED_ERROR

SHARED_LIMITS = {80: 163 * 1024, 90: 227 * 1024}  # bytes for one program

_TARGETS = {80: "sm_80", 90: "sm_90a"}
_DRAWS = DrawTable("*i32", "*i64", "*i32", "*i32", "*fp64", *["*i32"] * 4)  # type: ignore[arg-type]


class Needs(NamedTuple):
    """What one program of a compiled kernel uses of a GPU."""

    shared: int  # bytes
    registers: int
    spilled: int  # bytes stored
    tensor_cores: bool


def needs(kernel: Any, types: list[Any], options: dict[str, Any], capability: int) -> Needs:
    """Compile a kernel for arguments of these types, and read the assembler's report."""
    constants = {name: value for name, value in options.items() if name.isupper()}
    signature = dict(zip(kernel.arg_names, types + ["constexpr"] * len(constants), strict=True))
    pointers: list[tuple[int, ...]] = []
    for i, kind in enumerate(types):
        if isinstance(kind, tuple):
            pointers += [(i, j) for j in range(len(kind))]
        elif kind.startswith("*"):
            pointers.append((i,))
    aligned = {place: [["tt.divisibility", 16]] for place in pointers}
    compiled = triton.compile(
        ASTSource(kernel, signature, constants, aligned),
        GPUTarget("cuda", capability, 32),
        {name: value for name, value in options.items() if name.islower()},
    )
    ptx = compiled.asm["ptx"]
    with TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(ptx)
        command = [get_ptxas(capability).path, "-v", f"-arch={_TARGETS[capability]}", "kernel.ptx"]
        report = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)
    registers, spilled = (
        int(re.findall(pattern, report.stderr)[0])
        for pattern in (r"Used (\d+) registers", r"(\d+) bytes spill stores")
    )
    return Needs(compiled.metadata.shared, registers, spilled, "mma." in ptx)


def round_needs(network: Network, batch_size: int, capability: int, **in_use: Any) -> Needs:
    """Compile the fused kernel for a network, and return what it uses."""
    table = StepTable(*["*fp32"] * len(StepTable._fields))
    types = [*["*fp32"] * 7, *["*i64"] * 3, "i32", _DRAWS, table]
    stride = -(-(network.sizes[0] + 1) // 16) * 16
    options = kernel_options(network, stride, batch_size, **in_use)
    return needs(run_round, types, options, capability)


_CENSUS = partial(round_needs, Network((74, 64, 32, 2)), 256)
_TANH = Network((74, 64, 32, 2), tanh=True)
_EVERY_OPTION = partial(round_needs, _TANH, 256, drifts=True, moments=True)
_REGRESSION = partial(round_needs, Network((76, 1), SQUARED_ERROR), target_columns=1)
_REGRESSION_MLP = partial(round_needs, Network((76, 64, 32, 1), SQUARED_ERROR), target_columns=1)
_SURVIVAL = partial(round_needs, Network((76, 6), HAZARD), target_columns=2)
_SURVIVAL_MLP = partial(round_needs, Network((76, 64, 32, 6), HAZARD), target_columns=2)
SHAPES: dict[str, Callable[[int], Needs]] = {
    "Census MLP, batch 256": _CENSUS,
    "Census MLP, drift": partial(_CENSUS, drifts=True),
    "Census MLP, momentum or Adam": partial(_CENSUS, moments=True),
    "Census MLP, every option, tanh": _EVERY_OPTION,
    "Census MLP, secret": partial(_CENSUS, secret=True),
    "Census MLP, secret, every option": partial(_EVERY_OPTION, secret=True),
    "Logistic 166×6, batch 20": partial(round_needs, Network((166, 6)), 20),
    "Logistic 166×6, secret": partial(round_needs, Network((166, 6)), 20, secret=True),
    "SVM 166×6, batch 1": partial(round_needs, Network((166, 6), HINGE), 1),
    "Logistic 600×100, batch 20": partial(round_needs, Network((600, 100)), 20),
    "Logistic 600×100, batch 1": partial(round_needs, Network((600, 100)), 1),
    "The widest MLP, batch 256": partial(round_needs, Network((600, 64, 64, 64)), 256),
    "Regression, 76 inputs, batch 20": partial(_REGRESSION, 20),
    "Regression MLP, batch 256": partial(_REGRESSION_MLP, 256),
    "Survival 76×6, batch 20": partial(_SURVIVAL, 20),
    "Survival MLP, every option": partial(_SURVIVAL_MLP, 256, drifts=True, moments=True),
    "The tensor engine's draws": partial(
        needs,
        fill_draws,
        [_DRAWS, "*i64", "*fp32", "i32", "i32"],
        {"SIZE": 6946, "BLOCKS": 1744, "SECRET_BLOCKS": 448, "enable_fp_fusion": True},
    ),
}


def main() -> None:
    """Print each shape's needs, and stop at one that outgrows the shared memory."""
    print(f"{'':38} shared KB  registers  spilled bytes  tensor cores")
    for capability in map(int, sys.argv[1:2] or SHARED_LIMITS):
        for name in (name for name in SHAPES if "".join(sys.argv[2:]) in name):
            shared, registers, spilled, cores = SHAPES[name](capability)
            figures = f"{shared / 1024:9.0f} {registers:10} {spilled:14}"
            print(f"sm_{capability} {name:32} {figures} {'yes' if cores else 'no':>13}", flush=True)
            if shared > SHARED_LIMITS[capability]:
                raise SystemExit(f"{name} is beyond sm_{capability}'s shared memory.")


if __name__ == "__main__":
    main()
