"""Lets Hydra find fl_dp's sweeper and launcher. Every Hydra program imports this: keep it light."""

from importlib import import_module
from typing import Any

from hydra.core.plugins import Plugins
from hydra.plugins.launcher import Launcher
from hydra.plugins.sweeper import Sweeper


def _launch_module() -> Any:
    return import_module("fl_dp.launch")


class GridSweeper(Sweeper):
    """The sweeper that checks a whole sweep before any of its jobs runs."""

    def __init__(self, **grid: Any) -> None:
        """Ignore Hydra's arguments. The grid is read from each preset that the sweep names."""

    def setup(self, *, hydra_context: Any, task_function: Any, config: Any) -> None:
        """Keep Hydra's loader and config, and make the launcher that the config names."""
        self._loader, self._config = hydra_context.config_loader, config
        self._launcher = Plugins.instance().instantiate_launcher(
            hydra_context=hydra_context, task_function=task_function, config=config
        )

    def sweep(self, arguments: list[str]) -> None:
        """Plan and run the sweep that the command line's overrides describe."""
        _launch_module().sweep(self._loader, self._config, self._launcher, arguments)


class PackLauncher(Launcher):
    """The launcher that trains jobs in packs, on this machine or on a Dask `scheduler`."""

    takes_packs = True

    def __init__(self, n_jobs: int = -1, scheduler: str | None = None) -> None:
        self.n_jobs, self.scheduler = n_jobs, scheduler

    def setup(self, *, hydra_context: Any, task_function: Any, config: Any) -> None:
        """Keep Hydra's loader and config."""
        self._loader, self._config = hydra_context.config_loader, config

    def launch(self, job_overrides: Any, initial_job_idx: int) -> Any:
        """Run the jobs that another sweeper, such as Optuna's, has expanded."""
        return _launch_module().launch(
            self._loader, self._config, self, job_overrides, initial_job_idx
        )
