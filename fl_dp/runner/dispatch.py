"""Where packs run: on this machine's cores and GPUs, on Dask, or under another launcher."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from typing import Any, Protocol

import cloudpickle
import joblib

from fl_dp.engines.select import device_of, gpu_count
from fl_dp.errors import FlDpError, require
from fl_dp.federated.job import Job
from fl_dp.runner.packing import length, make_packs
from fl_dp.runner.task import Outcome, Pack, Task
from fl_dp.runner.worker import run_pack
from fl_dp.tracking.store import cause


class Dispatcher(Protocol):
    @property
    def local(self) -> bool:
        """Whether the jobs run on this machine, so that its devices can be checked."""

    def warming_up(self, jobs: int) -> AbstractContextManager:
        """Get workers ready while the sweep is being prepared."""
        return nullcontext()

    def group(self, tasks: Sequence[Task]) -> list[tuple[Task, ...]]: ...

    def run(self, packs: Sequence[Pack]) -> list[list[Outcome]]: ...


@dataclass(frozen=True)
class Cores(Dispatcher):
    n_jobs: int = -1

    @property
    def local(self) -> bool:
        return True

    def __post_init__(self) -> None:
        valid = isinstance(self.n_jobs, int) and self.n_jobs != 0
        require(valid, "hydra.launcher.n_jobs", self.n_jobs, "give a count, or -1 for every core.")

    @contextmanager
    def warming_up(self, jobs: int) -> Iterator[None]:
        with ThreadPoolExecutor(1) as background:
            if (workers := min(jobs, joblib.effective_n_jobs(self.n_jobs))) > 1:
                background.submit(self._map, _import_libraries, range(workers), [""])
            yield

    def _map(self, function: Callable, items: Sequence, code: list[str]) -> list:
        """joblib keeps its workers between calls, unless the user's `code` has changed."""
        setup = {"initializer": _start_worker, "initargs": (os.getpid(), code)}
        workers = min(len(items), joblib.effective_n_jobs(self.n_jobs))
        with joblib.parallel_config("loky", inner_max_num_threads=1, **setup):
            return joblib.Parallel(workers, batch_size=1)(map(joblib.delayed(function), items))

    def group(self, tasks: Sequence[Task]) -> list[tuple[Task, ...]]:
        cores = joblib.effective_n_jobs(self.n_jobs)
        return make_packs(tasks, lambda job: device_of(job) == "cuda", cores, gpu_count())

    def run(self, packs: Sequence[Pack]) -> list[list[Outcome]]:
        code = sorted({task.tags.get("job.code", "") for pack in packs for task in pack.tasks})
        done = self._map(_run_queue, self.queues(packs), code)
        by_place = {place: outcomes for queue in done for place, outcomes in queue.items()}
        return [by_place[place] for place in range(len(packs))]

    @staticmethod
    def queues(packs: Sequence[Pack]) -> list[dict[int, Pack]]:
        """Packs by their place: one queue for each GPU, and one for each pack that needs none."""
        gpus: list[dict[int, Pack]] = [{} for _ in range(gpu_count())]
        loads, singles = [0] * len(gpus), []
        for place, pack in enumerate(packs):
            if device_of(pack.tasks[0].job) == "cpu":
                singles.append({place: replace(pack, device="cpu")})
            else:
                gpu = loads.index(min(loads))
                gpus[gpu][place] = replace(pack, device=f"cuda:{gpu}")
                loads[gpu] += length(pack.tasks)
        return [queue for queue in gpus if queue] + singles


def _import_libraries(_: int) -> None:
    for name in ("mlflow.store.tracking.sqlalchemy_store", "fl_dp.extend"):
        import_module(name)


def _run_queue(queue: dict[int, Pack]) -> dict[int, list[Outcome]]:
    return {place: run_pack(pack) for place, pack in queue.items()}


def _start_worker(parent: int, code: list[str]) -> None:
    """Leave Ctrl-C to the parent, and do not outlive it."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()


def _asks_for_gpu(job: Job) -> bool:
    return job.device == "cuda"


@dataclass(frozen=True)
class Dask(Dispatcher):
    scheduler: str

    @property
    def local(self) -> bool:
        return False

    def group(self, tasks: Sequence[Task]) -> list[tuple[Task, ...]]:
        with self._connect() as client:
            workers = sum(client.nthreads().values())
        return make_packs(tasks, _asks_for_gpu, workers, workers)

    def run(self, packs: Sequence[Pack]) -> list[list[Outcome]]:
        # The data travels inside each pack: if it were scattered, it would be lost with a worker.
        with self._connect(), joblib.parallel_config("dask"):
            parallel = joblib.Parallel(-1, batch_size=1)
            return parallel(joblib.delayed(run_pack)(pack) for pack in packs)

    def _connect(self) -> Any:
        try:
            from distributed import Client

            return Client(self.scheduler, timeout=10)
        except ImportError as error:
            raise FlDpError(
                'Dask is not installed; install fl_dp with its "dask" extra.'
            ) from error
        except OSError as error:
            raise FlDpError(f"hydra.launcher.scheduler={self.scheduler}: {cause(error)}") from error


@dataclass(frozen=True)
class OtherLauncher(Dispatcher):
    """Any other Hydra launcher. Each of its jobs runs one pack, which it reads from a file."""

    launcher: Any
    overrides: tuple[str, ...]

    @property
    def local(self) -> bool:
        return self._basic or type(self.launcher).__name__ in ("LocalLauncher", "JoblibLauncher")

    @property
    def _basic(self) -> bool:
        return type(self.launcher).__name__ == "BasicLauncher"

    def group(self, tasks: Sequence[Task]) -> list[tuple[Task, ...]]:
        if self._basic:  # what it is for: one job at a time, in this process
            return [(task,) for task in tasks]
        return make_packs(tasks, _asks_for_gpu, 1, 1)

    def run(self, packs: Sequence[Pack]) -> list[list[Outcome]]:
        folder, jobs = packs[0].progress.parent, []
        for place, pack in enumerate(packs):
            data = folder / f"{pack.tasks[0].data_key}.data"
            if not data.exists():
                joblib.dump(pack.data, data)
            file = folder / f"{place}.pack"
            file.write_bytes(cloudpickle.dumps((pack.tasks, data, pack.progress)))
            jobs.append([*self.overrides, f"++pack={str(file).encode().hex()!r}"])
        return [job.return_value for job in self.launcher.launch(jobs, initial_job_idx=0)]


def run_pack_file(hexed_path: str) -> list[Outcome]:
    """The path is in hex, since Hydra's grammar would read some of its characters."""
    tasks, data, progress = cloudpickle.loads(Path(bytes.fromhex(hexed_path).decode()).read_bytes())
    return run_pack(Pack(tasks, joblib.load(data, mmap_mode="r"), progress))
