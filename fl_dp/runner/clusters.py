"""Packs on other machines: through Dask, or through another Hydra launcher."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import joblib

from fl_dp.errors import FlDpError
from fl_dp.runner.dispatch import Dispatcher
from fl_dp.runner.pack_files import write_pack
from fl_dp.runner.packing import make_packs
from fl_dp.runner.spec import JobSpec, Outcome, Pack
from fl_dp.runner.worker import run_pack
from fl_dp.tracking.store import cause


def _asks_for_gpu(spec: JobSpec) -> bool:
    return spec.job.device == "cuda"


@dataclass(frozen=True)
class Dask(Dispatcher):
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

    def group(self, specs: Sequence[JobSpec]) -> list[tuple[JobSpec, ...]]:
        if self._basic:  # what it is for: one job at a time, in this process
            return [(spec,) for spec in specs]
        return make_packs(specs, _asks_for_gpu, 1, 1)

    def run(self, packs: Sequence[Pack]) -> list[list[Outcome]]:
        # The path is in hex, since Hydra's grammar would read some of its characters.
        paths = (str(write_pack(pack, place)).encode().hex() for place, pack in enumerate(packs))
        jobs = [[*self.overrides, f"++pack={path!r}"] for path in paths]
        return [job.return_value for job in self.launcher.launch(jobs, initial_job_idx=0)]
