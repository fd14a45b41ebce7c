"""Which jobs share an engine call. Packing changes only the speed, never a result."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence

from fl_dp.engines.select import Request
from fl_dp.federated.assembly import assemble
from fl_dp.federated.audit import Audit
from fl_dp.federated.job import Job
from fl_dp.identity import value_key
from fl_dp.runner.spec import JobSpec

_MOST_ON_CPU = 8  # beyond this, the lanes that share a draw outgrow the cache
_MOST_ON_GPU = 256  # each job holds a lock, and so an open file


def guess_seconds(job: Job, request: Request, rows: int, width: int, folds: int = 0) -> float:
    """For one core, roughly. It orders the packs, weighs their progress and spares small sweeps
    the start of workers."""
    per_row = width * (1 if job.model.linear else 10) * (1 if request.cpu_engine == "lanes" else 15)
    passes = 30 if assemble(job).parts.solver else job.training.local_epochs
    passes *= folds + 1
    return 0.2 + job.rounds * (0.003 + 5e-10 * rows * per_row * passes)


def _kind(spec: JobSpec, on_gpu: bool) -> Hashable:
    job = spec.job
    changes_rows = type(job.audit).plant is not Audit.plant or assemble(job).parts.row_release
    if changes_rows or spec.request.cpu_engine in ("opacus", "trees"):
        return spec
    engine = on_gpu, spec.data_key, value_key(job.model), spec.request, job.training.batch_size
    # The CPU's kernels gain only from lanes that share their draws; a GPU or a module, from any.
    if on_gpu or spec.request.cpu_engine == "modules":
        return engine
    clients = "together" if assemble(job).steps_together else (value_key(job.partition), job.nodes)
    return engine, job.seed, clients


def make_packs(
    specs: Sequence[JobSpec], on_gpu: Callable[[JobSpec], bool], cores: int, gpus: int
) -> list[tuple[JobSpec, ...]]:
    """Packs, the longest first, and if possible no fewer than there are workers."""
    packs = []
    for gpu, most, workers in ((False, _MOST_ON_CPU, cores), (True, _MOST_ON_GPU, gpus)):
        kinds = defaultdict(list)
        for spec in specs:
            if on_gpu(spec) == gpu:
                kinds[_kind(spec, gpu)].append(spec)
        parts = {kind: -(-len(alike) // most) for kind, alike in kinds.items()}
        while parts and sum(parts.values()) < min(workers, sum(map(len, kinds.values()))):
            parts[max(parts, key=lambda kind: len(kinds[kind]) / parts[kind])] += 1
        for kind, count in parts.items():
            packs += [tuple(kinds[kind][first::count]) for first in range(count)]
    return sorted(packs, key=length, reverse=True)


def length(specs: Sequence[JobSpec]) -> int:
    return sum(spec.ticks * spec.job.rounds for spec in specs)
