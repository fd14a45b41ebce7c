"""Steps a second of the lanes and of Opacus at its best, on one core or one GPU.

    python -m benchmarks.engine [cpu|cuda]

Both sides draw their batches and noise inside the timing. They take turns, and each keeps its best.
"""

import os
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context

import numpy as np
from fl_dp.engines.select import gpu_count, make_engine
from threadpoolctl import threadpool_limits

from benchmarks.workloads import WORKLOADS, Workload
from fl_dp.federated.run import Federation

_TURNS = 3


def matrix_rate(device: str) -> float:
    """The best rate, in FLOP/s, of a large float32 product in PyTorch or in NumPy."""
    import torch

    size = 8192 if device == "cuda" else 1024
    tensor = torch.randn(size, size, device=device)
    best = np.inf
    for matrix in [tensor] * 5 + [tensor.numpy()] * 5 if device == "cpu" else [tensor] * 5:
        start = time.perf_counter()
        float((matrix @ matrix)[0, 0])
        best = min(best, time.perf_counter() - start)
    return 2 * size**3 / best


def measure(workload: Workload, device: str) -> str:
    """Run in a process of its own, so that the peak memory is this workload's."""
    data = workload.data()
    pack = [Federation(job, data) for job in workload.jobs(device)]
    engine = make_engine(pack[0], device)

    def our_rate() -> float:
        start = time.perf_counter()
        lanes = [lane for federation in pack for lane in federation.lanes()]
        engine.train(lanes)
        return sum(lane.schedule.steps for lane in lanes) / (time.perf_counter() - start)

    our_rate()  # compiles the kernels, or captures the graphs
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10  # before Opacus is loaded

    import torch

    from benchmarks.baseline import MODES, Trainer

    if device == "cuda":
        memory = torch.cuda.max_memory_allocated() / 2**20
    torch.set_num_threads(1)
    lane = pack[-1].lanes()[0] if workload.seeds == 1 else pack[0].lanes()[0]
    trainers = {mode: Trainer(pack[0], lane, mode, device) for mode in MODES}
    trials = {mode: max(trainer.rate(5), trainer.rate(60)) for mode, trainer in trainers.items()}
    mode = max(trials, key=trials.__getitem__)
    turns = [(our_rate(), trainers[mode].rate(int(trials[mode]))) for _ in range(_TURNS)]
    ours, theirs = np.max([*turns, (0, trials[mode])], axis=0)

    # Forward and weight gradients for every layer, and input gradients for all but the first.
    blocks = [rows * columns for rows, columns in pack[0].architecture.blocks]  # type: ignore[attr-defined]
    work = 2 * lane.schedule.batch_size * (2 * sum(blocks) + sum(blocks[1:]))
    with threadpool_limits(1):
        share = ours * work / matrix_rate(device)
    target = workload.targets.get(device, "-")
    return (
        f"{workload.name:36} {ours:>9,.0f} {theirs:>7,.0f} {' '.join(mode):15} "
        f"{ours / theirs:>6.1f} {target:>6} {memory:>7,.0f} {share:>7.0%}"
    )


def same_loss(device: str) -> str:
    """One short job on each side. Their draws differ, so the losses agree only closely."""
    from benchmarks.baseline import Trainer

    data = WORKLOADS[0].data()
    federation = Federation(replace(WORKLOADS[0].jobs(device)[1], nodes=1), data)
    engine, lane = make_engine(federation, device), federation.lanes()[0]
    lane = replace(lane, lr=0.1)
    trainer = Trainer(federation, lane, ("ghost", "indexed"), device)
    trainer.rate(lane.schedule.steps)
    models = np.stack([lane.start, engine.train([lane])[0], trainer.weights()])
    start, ours, theirs = (counts.loss / len(data.test) for counts in engine.evaluate(models))
    report = (
        f"Held-out loss after one epoch, from {start:.4f}: lanes {ours:.4f}, Opacus {theirs:.4f}"
    )
    if abs(ours - theirs) > 0.03 * theirs:
        raise SystemExit(f"{report}. They differ by over 3%.")
    return report


def main() -> None:
    # Opacus allocates megabytes in every step. Spare it the page faults of returning them.
    os.environ["MALLOC_MMAP_THRESHOLD_"], os.environ["MALLOC_TRIM_THRESHOLD_"] = (
        "33554432",
        "1073741824",
    )
    device = sys.argv[1] if sys.argv[1:] else "cuda" if gpu_count() else "cpu"
    print(f"DP-SGD steps a second on {device}. The logistic rows use synthetic inputs.")
    print(f"{'':36} {'lanes':>9} {'Opacus':>7} {'its best mode':15}  ratio target peak MB  matmul")
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for workload in WORKLOADS:
            print(pool.submit(measure, workload, device).result(), flush=True)
        print(pool.submit(same_loss, device).result())


if __name__ == "__main__":
    main()
