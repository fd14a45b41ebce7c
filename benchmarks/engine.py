"""Steps a second of the lanes, on one core or one GPU, and of Opacus at its best on one core.

    python -m benchmarks.engine [cpu|cuda] [lanes|tensor] [parts of the workloads' names]

Where JAX Privacy is installed, it competes with Opacus for each linear model and MLP of classes,
and the ratio is against the faster of the two. Both sides draw their batches and noise inside the
timing. They take turns, and each keeps its best.
The last rows have a method of examples/plugins/ on our side, and plain DP-SGD on that of Opacus.
"""

import os
import resource
import runpy
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec
from multiprocessing import get_context
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from benchmarks.peers.jax_steps import JaxTrainer
from benchmarks.workloads import WORKLOADS, Workload
from fl_dp.arrays import fetch
from fl_dp.engines.lane import train_with_memory
from fl_dp.engines.select import Placement, gpus, make_engine, network_of
from fl_dp.federated.job import Job
from fl_dp.federated.run import Run
from fl_dp.models.losses import CrossEntropy

if TYPE_CHECKING:
    from benchmarks.baseline import Trainer

_TURNS = 3
_DRAWS = 5
_FEW_STEPS = 5
_PAPER_GRID = max(WORKLOADS, key=lambda workload: workload.seeds)
_PLUGINS = Path(__file__).parents[1] / "examples" / "plugins"
# By file: the setting that a method takes the place of, its class, and that class's arguments.
_METHODS = {
    "global_adapt": ("mechanism", "GlobalAdapt", (50.0, 1.0, 0.1, 0.05)),
    "dp_ftrl": ("mechanism", "DpFtrl", ()),
    "low_pass": ("algorithm", "LowPass", ("size", 0.82)),
    "top_k": ("algorithm", "TopK", ("size", 0.05)),
}
_WITH_METHODS = {
    method: replace(WORKLOADS[0], name=f"Census MLP, plug-in {method}", targets={"cpu": 3})
    for method in _METHODS
}


def _with_method(jobs: list[Job], method: str) -> list[Job]:
    group, name, arguments = _METHODS[method]
    part = runpy.run_path(str(_PLUGINS / f"{method}.py"))[name](*arguments)
    return [replace(job, **{group: part}) for job in jobs]


def _trial_rate(trainer: "Trainer | JaxTrainer") -> float:
    """Time a few steps of a peer, and then up to 60 more, as about three seconds allow."""
    trainer.rate(1)  # which may compile
    first = trainer.rate(_FEW_STEPS)
    return max(first, trainer.rate(min(max(int(3 * first), _FEW_STEPS), 60)))


def measure(workload: Workload, where: Placement, method: str = "") -> tuple[str, float]:
    """Time a workload on both sides, and return its row of the table and the ratio of speeds.

    The row shows the process's peak memory, so call this in a new process.
    """
    data, device = workload.data(), where.device
    jobs = _with_method(workload.jobs(device), method) if method else workload.jobs(device)
    pack = [Run(job, data) for job in jobs]
    if pack[0].parts.of_a_step.are_set:
        where = where._replace(engine="tensor")
    if not network_of(pack[0].architecture):
        where = where._replace(engine="modules")
    engine = make_engine(where, data, pack[0].architecture)
    for run in pack:
        run.move_to(engine)
    broadcasts = {run: run.broadcast() for run in pack}
    lanes_by_run = [run.clients.lanes(broadcasts[run]) for run in pack]  # a gate gives them once
    lanes = [lane for of_run in lanes_by_run for lane in of_run]

    def our_rate() -> float:
        start = time.perf_counter()
        models = train_with_memory(engine, lanes).models
        if pack[0].parts.postprocessors:
            for run, trained in zip(
                pack, models.reshape(len(pack), -1, models.shape[1]), strict=True
            ):
                run.clients.send(broadcasts[run], trained)
        fetch(models[0])  # waits for the device
        return sum(lane.schedule.steps for lane in lanes) / (time.perf_counter() - start)

    if workload.module or method:
        import_module("torch").set_num_threads(1)
    our_rate()  # compiles the kernels, or captures the graphs
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10  # before Opacus is loaded

    import torch

    from benchmarks.baseline import MODES, Trainer

    if device == "cuda":
        memory = torch.cuda.max_memory_allocated() / 2**20
    torch.set_num_threads(1)
    lane = lanes_by_run[-1 if workload.seeds == 1 else 0][0]
    trainers: dict[tuple[str, str], Trainer | JaxTrainer] = {
        mode: Trainer(pack[0], lane, mode, "cpu") for mode in MODES
    }
    network = network_of(pack[0].architecture)
    if network and data.train.values is None and find_spec("jax_privacy"):
        trainers["JAX", "Privacy"] = JaxTrainer(pack[0], lane, network)
    trials = {mode: _trial_rate(trainer) for mode, trainer in trainers.items()}
    mode = max(trials, key=trials.__getitem__)
    steps = max(int(trials[mode]), _FEW_STEPS)
    turns = [(our_rate(), trainers[mode].rate(steps)) for _ in range(_TURNS)]
    ours, theirs = np.max([*turns, (0, trials[mode])], axis=0)

    target = workload.targets.get(device, "-") if mode in MODES else "-"  # set against Opacus
    decimals = 1 if theirs < 100 else 0
    row = (
        f"{workload.name:36} {ours:>10,.{decimals}f} {theirs:>7,.{decimals}f} "
        f"{' '.join(mode):15} {ours / theirs:>7.1f} {target:>6} {memory:>7,.0f}"
    )
    return row, ours / theirs


def same_loss(where: Placement) -> str:
    """Train one short job on each side, and stop unless their held-out losses agree.

    A draw moves the loss by about 2%, so the means of several draws are compared.
    """
    import torch

    from benchmarks.baseline import Trainer

    torch.set_num_threads(1)  # several threads can take minutes on busy cores
    data, device = WORKLOADS[0].data(), where.device
    run = Run(replace(WORKLOADS[0].jobs(device)[1], nodes=1), data)
    engine = make_engine(where, data, run.architecture)
    run.move_to(engine)
    (lane,) = run.clients.lanes(run.broadcast())
    lane = replace(lane, step=replace(lane.step, lr=0.1))
    targets = data.test.labels[:, None] == np.arange(2)

    def loss(weights: np.ndarray) -> float:
        scores = run.architecture.scores(weights, data.test.features)
        return float(CrossEntropy().value(scores, targets).mean())

    def both(seed: int) -> tuple[float, float]:
        torch.manual_seed(seed)
        trainer = Trainer(run, lane, ("ghost", "indexed"), device)
        trainer.rate(lane.schedule.steps)
        trained = engine.train([replace(lane, streams=replace(lane.streams, seed=seed))])[0]
        return loss(fetch(trained)), loss(trainer.weights())

    ours, theirs = np.mean([both(seed) for seed in range(_DRAWS)], axis=0)
    report = (
        f"Held-out loss after one epoch, from {loss(fetch(lane.start)):.4f}, over {_DRAWS} draws: "
        f"lanes {ours:.4f}, Opacus {theirs:.4f}"
    )
    if abs(ours - theirs) > 0.03 * theirs:
        raise SystemExit(f"{report}. They differ by over 3%.")
    return report


def main() -> None:
    """Print the table for the device, engine and workloads that the arguments name."""
    # Opacus allocates megabytes in every step. Spare it the page faults of returning them.
    os.environ["MALLOC_MMAP_THRESHOLD_"], os.environ["MALLOC_TRIM_THRESHOLD_"] = (
        "33554432",
        "1073741824",
    )
    device = sys.argv[1] if sys.argv[1:] else "cuda" if gpus() else "cpu"
    where = Placement(sys.argv[2] if sys.argv[2:] else "lanes", device)
    print(f"DP-SGD steps a second on {device}, and those of the fastest peer on one core.")
    print("The rows that do not name Census use synthetic inputs.")
    print(f"{'':36} {where.engine:>10} {'peer':>7} {'Opacus, or JAX':15}   ratio target peak MB")
    ratios = {}
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for method, workload in [*(("", work) for work in WORKLOADS), *_WITH_METHODS.items()]:
            if any(part in workload.name for part in sys.argv[3:] or [""]):
                row, ratios[workload.name] = pool.submit(measure, workload, where, method).result()
                print(row, flush=True)
        if ratio := ratios.get(_PAPER_GRID.name):
            verdict = "met" if ratio >= (target := _PAPER_GRID.targets[device]) else "MISSED"
            print(f"On a paper's grid: {ratio:,.0f} times one core of Opacus.", end=" ")
            print(f"The target of {target:,.0f} is {verdict}.", flush=True)
        print(pool.submit(same_loss, where).result())


if __name__ == "__main__":
    main()
