"""What each option of a local step adds to the time of the CPU's fused kernel, on Census.

python -m benchmarks.options
"""

import time
from dataclasses import replace
from typing import Any

import numpy as np

from benchmarks.workloads import WORKLOADS
from fl_dp.engines.cpu.engine import CpuLanes
from fl_dp.engines.lane import Lane
from fl_dp.engines.tensor.engine import TensorEngine
from fl_dp.federated.run import Run

_TURNS = 15


def main() -> None:
    data = WORKLOADS[0].data()
    run = Run(WORKLOADS[0].jobs("cpu")[0], data)
    network: Any = run.architecture
    plain, fused = run.clients.lanes(run.broadcast()), CpuLanes(data, network)

    def stepping(**changes: Any) -> list[Lane]:
        return [replace(lane, step=replace(lane.step, **changes)) for lane in plain]

    cases = {
        "plain": (fused, plain),
        "momentum": (fused, stepping(momentum=0.9, lr=0.05)),
        "Adam": (fused, stepping(adam=True, lr=0.005)),
        "tanh": (CpuLanes(data, replace(network, tanh=True)), plain),
        "automatic clipping": (fused, stepping(automatic_clipping=True)),
        "weights by group": (fused, stepping(group_weights=((0.5, 1.5),) * len(data.groups))),
        "a drift": (fused, [replace(lane, drift=0 * lane.start) for lane in plain]),
    }
    tensor = TensorEngine(data, network)
    moved = [replace(lane, start=tensor.put(lane.start)) for lane in plain]
    turns = [[_seconds(*case) for case in cases.values()] for _ in range(_TURNS)]
    best = np.min(turns, axis=0)
    for name, seconds in zip(cases, best, strict=True):
        print(f"{name:20} {seconds / best[0] - 1:+.0%}")
    slower = min(_seconds(tensor, moved) for _ in range(3)) / best[0]
    print(f"The tensor engine takes {slower:.1f} times as long.")


def _seconds(engine: Any, lanes: list[Lane]) -> float:
    start = time.process_time()
    engine.train(lanes)
    return time.process_time() - start


if __name__ == "__main__":
    main()
