"""Runs packs on other machines, through Dask or through another Hydra launcher."""

import socket
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import joblib
from filelock import FileLock, Timeout

from fl_dp.cache import cache_folder
from fl_dp.engines.select import placements
from fl_dp.errors import FlDpError, StoppedError
from fl_dp.runner.dispatch import Dispatcher
from fl_dp.runner.pack_files import write_pack
from fl_dp.runner.packing import make_packs
from fl_dp.runner.spec import JobSpec, Outcome, Pack
from fl_dp.runner.worker import run_pack
from fl_dp.tracking.store import cause

_POLL_SECONDS = 0.2


def run_on_a_free_gpu(pack: Pack) -> list[Outcome]:
    """Run a pack on a GPU that no other pack of this host holds, and wait if there is none.

    A file lock holds the GPU, so the system frees it if the worker dies. CPU packs never wait.
    """
    choices = placements(pack.specs[0].request)
    if choices[0].device == "cpu":
        return run_pack(pack)
    folder = cache_folder() / "gpus"
    while True:
        for placement in choices:
            lock = FileLock(folder / f"{_gpu_id(placement.device)}.lock")
            try:
                held = lock.acquire(blocking=False)
            except Timeout:
                continue
            except OSError as error:
                advice = "set FL_DP_CACHE on the workers to a folder that they can write to"
                raise FlDpError(f"A GPU cannot be reserved: {cause(error)}; {advice}.") from error
            with held:
                return run_pack(replace(pack, placement=placement))
        time.sleep(_POLL_SECONDS)


def _gpu_id(device: str) -> str:
    """Name a GPU alike for all workers, however CUDA_VISIBLE_DEVICES numbers it for each."""
    import torch

    with suppress(AssertionError, RuntimeError, ValueError):  # no CUDA device: it has no UUID
        return str(torch.cuda.get_device_properties(device).uuid)
    return f"{socket.gethostname()}-{device}".replace(":", "-")


def _asks_for_gpu(spec: JobSpec) -> bool:
    return spec.job.device == "cuda"


@dataclass(frozen=True)
class Dask(Dispatcher):
    """The dispatcher for the workers of the Dask scheduler at this address."""

    scheduler: str

    @property
    def local(self) -> bool:
        return False

    def group(self, specs: Sequence[JobSpec]) -> list[tuple[JobSpec, ...]]:
        with self._connect() as client:
            workers = sum(client.nthreads().values())
        return make_packs(specs, _asks_for_gpu, workers, workers)

    def run(self, packs: Sequence[Pack]) -> list[list[Outcome]]:
        # The data travels inside each pack: if it were scattered, it would be lost with a worker.
        with self._connect(), joblib.parallel_config("dask"):
            parallel = joblib.Parallel(-1, batch_size=1)
            return parallel(joblib.delayed(run_on_a_free_gpu)(pack) for pack in packs)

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
    """The dispatcher for any other Hydra launcher. Each of its jobs runs one pack, from a file."""

    launcher: Any
    overrides: tuple[str, ...]

    @property
    def local(self) -> bool:
        return self._basic or type(self.launcher).__name__ in ("LocalLauncher", "JoblibLauncher")

    @property
    def _basic(self) -> bool:
        return type(self.launcher).__name__ == "BasicLauncher"

    def group(self, specs: Sequence[JobSpec]) -> list[tuple[JobSpec, ...]]:
        if self._basic:  # what it is for: one job at a time, in this process
            return [(spec,) for spec in specs]
        return make_packs(specs, _asks_for_gpu, 1, 1)

    def run(self, packs: Sequence[Pack]) -> list[list[Outcome]]:
        # The path is in hex, since Hydra's grammar would read some of its characters.
        paths = (str(write_pack(pack, place)).encode().hex() for place, pack in enumerate(packs))
        jobs = [[*self.overrides, f"++pack={path!r}"] for path in paths]
        try:
            results = self.launcher.launch(jobs, initial_job_idx=0)
        except RuntimeError as error:  # as submitit raises for a task that is refused or cancelled
            raise StoppedError(
                f"The launcher stopped: {cause(error).rstrip('.:')}. Its logs are in the sweep's "
                "folder. Run the same command to go on."
            ) from error
        return [job.return_value for job in results]
