"""Runs packs on this machine's cores and GPUs."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from typing import Protocol

import joblib

from fl_dp.engines.select import Placement, gpus, placements
from fl_dp.errors import require
from fl_dp.forks import can_fork, in_forks
from fl_dp.runner.pack_files import read_pack, write_pack
from fl_dp.runner.packing import length, make_packs
from fl_dp.runner.spec import JobSpec, Outcome, Pack
from fl_dp.runner.worker import run_pack, run_packs
from fl_dp.runner.workers import WORKERS
from fl_dp.tracking.clerk import has_clerk, import_client
from fl_dp.tracking.runs import CODE_TAG

_LIGHT_SECONDS = 15.0  # a worker takes a third of this to start
_TINY_SECONDS = 0.5  # a round of such a job takes hardly longer than starting a thread
_MOST_JOBS_FOR_CLERK = 100  # with more, workers that each call MLflow make up for their start


class Dispatcher(Protocol):
    """Whatever gets a sweep's jobs to workers, here or on other machines."""

    @property
    def local(self) -> bool:
        """Whether the jobs run on this machine, so that its devices can be checked."""

    def warming_up(self, groups: Sequence[Sequence[JobSpec]]) -> AbstractContextManager:
        """Get workers ready while the store is being opened."""
        return nullcontext()

    def group(self, specs: Sequence[JobSpec]) -> list[tuple[JobSpec, ...]]:
        """Divide jobs into the groups that are each trained as one pack."""

    def run(self, packs: Sequence[Pack]) -> list[list[Outcome]]:
        """Run the packs, and return the outcomes of each pack's jobs, in order."""


@dataclass(frozen=True)
class Cores(Dispatcher):
    """The dispatcher for this machine, on `n_jobs` of its cores. -1 stands for all of them."""

    n_jobs: int = -1

    @property
    def local(self) -> bool:
        return True

    def __post_init__(self) -> None:
        valid = isinstance(self.n_jobs, int) and self.n_jobs != 0
        require(valid, "hydra.launcher.n_jobs", self.n_jobs, "give a count, or -1 for every core.")

    @property
    def _cores(self) -> int:
        return joblib.effective_n_jobs(self.n_jobs)

    @contextmanager
    def warming_up(self, groups: Sequence[Sequence[JobSpec]]) -> Iterator[None]:
        specs = [spec for group in groups for spec in group]
        with ThreadPoolExecutor(1) as background:
            if _light(specs) or _suit_forks(specs):
                background.submit(_import_kernels)
            elif (workers := min(len(queues(groups)), self._cores)) > 1:
                background.submit(
                    WORKERS.map, _import_libraries, range(workers), workers, _code(specs)
                )
            yield

    def group(self, specs: Sequence[JobSpec]) -> list[tuple[JobSpec, ...]]:
        gpu_count = len(gpus()) if any(map(_on_gpu, specs)) else 0
        return make_packs(specs, _on_gpu, 1 if _light(specs) else self._cores, gpu_count)

    def run(self, packs: Sequence[Pack]) -> list[list[Outcome]]:
        specs = [spec for pack in packs for spec in pack.specs]
        if _light(specs) and max(spec.seconds for spec in specs) >= _TINY_SECONDS:
            return run_packs([replace(pack, threads=self._cores) for pack in packs])
        if _suit_forks(specs) and min(len(packs), self._cores) > 1:
            answers = zip(packs, in_forks(run_pack, packs, self._cores), strict=True)
            return [outcomes or _killed(pack) for pack, outcomes in answers]
        return run_packs(packs) if _light(specs) else self._run_on_workers(packs)

    def _run_on_workers(self, packs: Sequence[Pack]) -> list[list[Outcome]]:
        """Run packs in processes that are started anew, as a GPU and PyTorch's threads need."""
        specs = [spec for pack in packs for spec in pack.specs]
        placed = [
            {place: replace(packs[place], placement=where) for place, where in queue.items()}
            for queue in queues([pack.specs for pack in packs])
        ]
        if min(len(placed), self._cores) == 1:  # this process is the one worker
            done = [list(map(run_pack, queue.values())) for queue in placed]
        else:
            files = [[write_pack(pack, place) for place, pack in queue.items()] for queue in placed]
            done = WORKERS.map(_run_queue, files, self._cores, _code(specs))
        by_place: dict[int, list[Outcome]] = {}
        for queue, outcomes in zip(placed, done, strict=True):
            by_place |= dict(zip(queue, outcomes or map(_killed, queue.values()), strict=True))
        return [by_place[place] for place in range(len(packs))]


def _killed(pack: Pack) -> list[Outcome]:
    return [Outcome("killed")] * len(pack.specs)


def _on_gpu(spec: JobSpec) -> bool:
    return placements(spec.request)[0].device != "cpu"


def _code(specs: Sequence[JobSpec]) -> list[str]:
    """Return the digests of the jobs' code, by which workers with outdated imports are noticed."""
    return sorted({spec.tags.get(CODE_TAG, "") for spec in specs})


def _light(specs: Sequence[JobSpec]) -> bool:
    """Say whether threads in this process would finish sooner than workers, which must start.

    Only the CPU's kernels can use threads.
    """
    in_kernels = all(
        placements(spec.request)[0] == ("lanes", "cpu") and not spec.job.assembly.parts.solver
        for spec in specs
    )
    return in_kernels and sum(spec.seconds for spec in specs) < _LIGHT_SECONDS


def _suit_forks(specs: Sequence[JobSpec]) -> bool:
    """Say whether forks of this process can be the workers, which saves seconds of imports in each.

    They need the clerk for MLflow. Neither PyTorch nor a user's code is known to survive a fork.
    """
    if not (can_fork() and has_clerk() and len(specs) <= _MOST_JOBS_FOR_CLERK):
        return False
    return all(
        placements(spec.request)[0] in (("lanes", "cpu"), ("trees", "cpu"))
        and spec.store.file
        and not spec.own_code
        for spec in specs
    )


def queues(groups: Sequence[Sequence[JobSpec]]) -> list[dict[int, Placement]]:
    """Deal packs into queues, one for each GPU and one for each pack that needs none.

    A queue maps a pack's index in `groups` to where it runs. A pack goes to the least loaded GPU.
    """
    on_gpus: dict[str, dict[int, Placement]] = defaultdict(dict)
    loads: Counter[str] = Counter()
    singles = []
    for place, specs in enumerate(groups):
        where = min(placements(specs[0].request), key=lambda choice: loads[choice.device])
        if where.device == "cpu":
            singles.append({place: where})
        else:
            on_gpus[where.device][place] = where
            loads[where.device] += length(specs)
    return [*on_gpus.values(), *singles]


def _import_kernels() -> None:
    """Import the kernels and call a small one, since Numba sets itself up on its first call."""
    import_module("fl_dp.engines.cpu.engine")
    import_module("fl_dp.accounting.rdp").epsilon(sigma=1.0, rate=1.0, steps=1, delta=1e-5)


def _import_libraries(_: int) -> None:
    _import_kernels()
    import_client()


def _run_queue(files: list[Path]) -> list[list[Outcome]]:
    return [run_pack(read_pack(file)) for file in files]
