"""Decides which jobs share an engine call. Packing changes only the speed, never a result."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence

from fl_dp.engines.select import Request
from fl_dp.federated.audit import Audit
from fl_dp.federated.job import Job
from fl_dp.identity import value_key
from fl_dp.runner.spec import JobSpec

_MOST_ON_CPU = 8  # beyond this, the lanes that share a draw outgrow the cache
_MOST_ON_GPU = 256  # each job holds a lock, and so an open file


def guess_seconds(job: Job, request: Request, rows: int, width: int, folds: int = 0) -> float:
    """Guess roughly how long a job takes on one core.

    The guess orders the packs, weighs their progress, and spares small sweeps the start of workers.
    """
    if request.cpu_engine == "trees":
        return 0.2 + 3e-7 * rows * width * (folds + 1)
    per_row = width * (1 if job.model.linear else 10) * (1 if request.cpu_engine == "lanes" else 15)
    passes = 30 if job.assembly.parts.solver else job.training.local_epochs
    passes *= folds + 1
    return 0.2 + job.rounds * (0.003 + 5e-10 * rows * per_row * passes)


def _pack_key(spec: JobSpec, on_gpu: bool) -> Hashable:
    """Return a key that is equal for jobs that can share a pack, and that gain from it."""
    job = spec.job
    changes_rows = type(job.audit).plant is not Audit.plant or job.assembly.parts.row_release
    if changes_rows or spec.request.cpu_engine in ("opacus", "trees"):
        return spec
    engine = on_gpu, spec.data_key, value_key(job.model), spec.request, job.training.batch_size
    # The CPU's kernels gain only from lanes that share their draws; a GPU or a module, from any.
    if on_gpu or spec.request.cpu_engine == "modules":
        return engine
    clients = "together" if job.assembly.steps_together else (value_key(job.partition), job.nodes)
    return engine, job.seed, clients


def make_packs(
    specs: Sequence[JobSpec], on_gpu: Callable[[JobSpec], bool], cores: int, gpus: int
) -> list[tuple[JobSpec, ...]]:
    """Divide jobs into packs, the longest first, and if possible into one for each worker."""
    packs = []
    for gpu, most, workers in ((False, _MOST_ON_CPU, cores), (True, _MOST_ON_GPU, gpus)):
        alike = defaultdict(list)
        for spec in specs:
            if on_gpu(spec) == gpu:
                alike[_pack_key(spec, gpu)].append(spec)
        pack_counts = {key: math.ceil(len(jobs) / most) for key, jobs in alike.items()}
        wanted = min(workers, sum(map(len, alike.values())))
        while sum(pack_counts.values()) < wanted:
            fullest = max(pack_counts, key=lambda key: len(alike[key]) / pack_counts[key])
            pack_counts[fullest] += 1
        for key, count in pack_counts.items():
            packs += [tuple(alike[key][first::count]) for first in range(count)]
    return sorted(packs, key=length, reverse=True)


def length(specs: Sequence[JobSpec]) -> int:
    """Return the work of these jobs, in ticks of the progress bar."""
    return sum(spec.ticks * spec.job.rounds for spec in specs)
