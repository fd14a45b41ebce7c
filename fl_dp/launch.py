"""The work of the Hydra sweeper and launcher in hydra_plugins/."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra.core.config_loader import ConfigLoader
from hydra.core.utils import JobReturn, JobStatus
from omegaconf import DictConfig, OmegaConf

from fl_dp.config.build import Setup
from fl_dp.config.compose import Composer
from fl_dp.config.overrides import parse
from fl_dp.config.sweep import plan_sweep
from fl_dp.runner.dispatch import Cores, Dask, Dispatcher, OtherLauncher
from fl_dp.runner.execute import execute
from fl_dp.runner.summary import list_jobs, summarise


def dispatcher_for(n_jobs: int, scheduler: str | None) -> Dispatcher:
    return Dask(scheduler) if scheduler else Cores(n_jobs)


def sweep(loader: ConfigLoader, config: DictConfig, launcher: Any, arguments: list[str]) -> None:
    """Check the whole sweep, and only then hand any of it to the launcher."""
    params: Any = OmegaConf.to_container(config.hydra.sweeper.params)
    typed = [line for line in config.hydra.overrides.hydra if "hydra.sweeper.params." in line]
    axes = [line.partition("hydra.sweeper.params.")[2].partition("=")[0] for line in typed]
    given = parse([*(f"{key}={params[key]}" for key in axes if key in params), *arguments])
    if hasattr(launcher, "dispatcher"):
        dispatcher = launcher.dispatcher()
    else:
        preset = config.hydra.runtime.choices.experiment  # it may be what chose the launcher
        dispatcher = OtherLauncher(launcher, (f"experiment={preset}",) if preset else ())
    _run(plan_sweep(Composer(loader), given), dispatcher, config)


def launch(
    loader: ConfigLoader, config: DictConfig, dispatcher: Dispatcher, jobs: Sequence[Sequence[str]]
) -> list[JobReturn]:
    """For jobs that another sweeper has expanded."""
    composer = Composer(loader)
    _run([setup for job in jobs for setup in plan_sweep(composer, parse(job))], dispatcher, config)
    return [JobReturn(overrides=job, status=JobStatus.COMPLETED) for job in jobs]


def _run(setups: list[Setup], dispatcher: Dispatcher, config: DictConfig) -> None:
    if setups[0].basics.dry_run:
        list_jobs(setups)
    elif not summarise(execute(setups, dispatcher), Path(config.hydra.sweep.dir)):
        raise SystemExit(1)
