"""Which jobs share an engine call. Packing changes only the speed, never a result."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence

from fl_dp.engines.select import engine_of
from fl_dp.federated.job import Job
from fl_dp.runner.task import Task

_MOST_ON_CPU = 8  # beyond this, the lanes that share a draw outgrow the cache
_MOST_ON_GPU = 256  # each job holds a lock, and so an open file


def round_cost(job: Job, rows: int, width: int) -> float:
    """A rough guess at a round's work, to order the packs and to weigh their progress."""
    per_row = width * (1 if job.model.linear else 10) * (15 if engine_of(job) == "opacus" else 1)
    return rows * per_row * (30 if job.mechanism.solves else job.training.local_epochs)


def _kind(task: Task, on_gpu: bool) -> Hashable:
    job = task.job
    if job.changes_rows or engine_of(job) == "opacus":
        return task
    engine = on_gpu, task.data_key, repr(job.model), job.device, job.training.batch_size
    # A CPU gains only from lanes that share their draws; a GPU gains from any.
    return engine if on_gpu else (engine, job.seed, repr(job.partition), job.nodes)


def make_packs(
    tasks: Sequence[Task], on_gpu: Callable[[Job], bool], cores: int, gpus: int
) -> list[tuple[Task, ...]]:
    """Packs, the longest first, and if possible no fewer than there are workers."""
    packs = []
    for gpu, most, workers in ((False, _MOST_ON_CPU, cores), (True, _MOST_ON_GPU, gpus)):
        kinds = defaultdict(list)
        for task in tasks:
            if on_gpu(task.job) == gpu:
                kinds[_kind(task, gpu)].append(task)
        parts = {kind: -(-len(alike) // most) for kind, alike in kinds.items()}
        while parts and sum(parts.values()) < min(workers, sum(map(len, kinds.values()))):
            parts[max(parts, key=lambda kind: len(kinds[kind]) / parts[kind])] += 1
        for kind, count in parts.items():
            packs += [tuple(kinds[kind][first::count]) for first in range(count)]
    return sorted(packs, key=length, reverse=True)


def length(tasks: Sequence[Task]) -> int:
    return sum(task.ticks * task.job.rounds for task in tasks)
