"""Compile the Triton kernels without a GPU, and report what they need of one.

python -m benchmarks.kernels [80] [90]
"""

import re
import subprocess
import sys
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
from fl_dp.models.losses import HINGE

SHAPES = {
    "Census MLP, batch 256": (Network((74, 64, 32, 2)), 256),
    "Logistic 166×6, batch 20": (Network((166, 6)), 20),
    "SVM 166×6, batch 1": (Network((166, 6), HINGE), 1),
    "Logistic 600×100, batch 20": (Network((600, 100)), 20),
    "Logistic 600×100, batch 1": (Network((600, 100)), 1),
    "The widest MLP, batch 256": (Network((600, 64, 64, 64)), 256),
}
SHARED_LIMITS = {80: 163 * 1024, 90: 227 * 1024}  # bytes for one program

_DRAWS = DrawTable("*i32", "*i64", "*i32", "*i32", "*fp64", "*i32", "*i32", "*i32")  # type: ignore[arg-type]


class Needs(NamedTuple):
    shared: int  # bytes
    registers: int
    spilled: int  # bytes stored
    tensor_cores: bool


def needs(kernel: Any, types: list[Any], options: dict[str, Any], capability: int) -> Needs:
    constants = {name: value for name, value in options.items() if name.isupper()}
    signature = dict(zip(kernel.arg_names, types + ["constexpr"] * len(constants), strict=True))
    aligned = {(i,): [["tt.divisibility", 16]] for i, kind in enumerate(types) if kind[0] == "*"}
    compiled = triton.compile(
        ASTSource(kernel, signature, constants, aligned),
        GPUTarget("cuda", capability, 32),
        {name: value for name, value in options.items() if name.islower()},
    )
    ptx = compiled.asm["ptx"]
    with TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(ptx)
        target = f"--gpu-name=sm_{capability}{'a' * (capability == 90)}"
        command = [get_ptxas(capability).path, "-v", target, "kernel.ptx"]
        report = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)
    registers, spilled = (
        int(re.findall(pattern, report.stderr)[0])
        for pattern in (r"Used (\d+) registers", r"(\d+) bytes spill stores")
    )
    return Needs(compiled.metadata.shared, registers, spilled, "mma." in ptx)


def round_needs(network: Network, batch_size: int, capability: int, *extras: Any) -> Needs:
    table = StepTable(*["*fp32"] * len(StepTable._fields))
    types = [*["*fp32"] * 6, "*i64", "*i64", _DRAWS, table]
    stride = -(-(network.sizes[0] + 1) // 16) * 16
    return needs(run_round, types, kernel_options(network, stride, batch_size, *extras), capability)


def main() -> None:
    print(f"{'':35} shared KB  registers  spilled bytes  tensor cores")
    for capability in map(int, sys.argv[1:] or SHARED_LIMITS):
        found = {name: round_needs(*shape, capability) for name, shape in SHAPES.items()}
        fullest = Network((74, 64, 32, 2), tanh=True)
        found["Census MLP, every option"] = round_needs(fullest, 256, capability, 10, True, True)
        found["The tensor engine's draws"] = needs(
            fill_draws,
            [_DRAWS, "*i64", "*fp32", "i32", "i32"],
            {"SIZE": 6946, "BLOCKS": 1744, "BLOCK": 256, "enable_fp_fusion": True},
            capability,
        )
        for name, (shared, registers, spilled, cores) in found.items():
            print(
                f"sm_{capability} {name:29} {shared / 1024:9.0f} {registers:10} {spilled:14} "
                f"{'yes' if cores else 'no':>13}"
            )
        if too_large := [n for n, each in found.items() if each.shared > SHARED_LIMITS[capability]]:
            raise SystemExit(f"Beyond sm_{capability}'s shared memory: {', '.join(too_large)}.")


if __name__ == "__main__":
    main()
