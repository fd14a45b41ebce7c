"""The same whole study on Census, by fl_dp and by a peer, on one core each.

    pip install '.[peers]'
    python -m benchmarks.peers [flower|pfl_research] [SEEDS]

The time covers dealing the rows, calibrating by RDP, training, and scoring after every round. It
leaves out imports, reading the table and MLflow. The sides take turns, seed by seed.
"""

import os
import sys
import time
from dataclasses import replace
from importlib import import_module

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.peers import ours
from benchmarks.peers.study import Study
from benchmarks.workloads import WORKLOADS

STUDIES = {
    "flower": Study(nodes=15, rounds=20, batch_size=256, lr=0.1, clip_norm=4.0),
    "pfl_research": Study(1000, 50, batch_size=20, lr=0.1, clip_norm=0.5, sample_rate=0.1),
}
_TARGET = 25
# Opacus allocates megabytes in every step. Spare it the page faults of returning them.
_MALLOC = {"MALLOC_MMAP_THRESHOLD_": "33554432", "MALLOC_TRIM_THRESHOLD_": "1073741824"}


def compare(name: str, seeds: int) -> None:
    try:
        peer = import_module(f"benchmarks.peers.{name}")
    except ModuleNotFoundError as error:
        raise SystemExit(f"{error.name} is not installed; pip install '.[peers]'.") from error
    study, data, sides = STUDIES[name], WORKLOADS[0].data(), {"fl_dp": ours, name: peer}
    seconds, found = dict.fromkeys(sides, 0.0), {side: list[list]() for side in sides}
    with threadpool_limits(1):
        for program in sides.values():  # compiles, and imports what is imported late
            program.run(replace(study, rounds=1, budgets=(5,)), data, 0)
        for seed in range(seeds):
            for side, program in sides.items():
                began = time.perf_counter()
                found[side].append(program.run(study, data, seed))
                seconds[side] += time.perf_counter() - began
    print(f"\n{study}, {seeds} seeds. Mean ± the seeds' standard deviation.")
    for side in sides:
        means, spreads = np.mean(found[side], axis=0), np.std(found[side], axis=0, ddof=1)
        print(f"{side}: {seconds[side]:.1f} s")
        for epsilon, mean, spread in zip(study.budgets, means, spreads, strict=True):
            accuracy, auc = (f"{m:.4f} ± {s:.4f}" for m, s in zip(mean, spread, strict=True))
            print(f"  ε = {epsilon:<4g} accuracy {accuracy}  AUC {auc}")
    print(f"Ratio: {seconds[name] / seconds['fl_dp']:.1f}; the target is {_TARGET}.", flush=True)


if __name__ == "__main__":
    if not _MALLOC.items() <= os.environ.items():  # they are read when a process starts
        os.execve(sys.executable, sys.orig_argv, os.environ | _MALLOC)
    for name in sys.argv[1:2] or STUDIES:
        compare(name, int(sys.argv[2]) if sys.argv[2:] else 3)
