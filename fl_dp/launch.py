"""The work of the Hydra sweeper and launcher in hydra_plugins/.

The runner is imported only when there is something to run, so that a dry run is quick.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

from fl_dp.config.composing.command import completed, typed_axes
from fl_dp.config.composing.composer import Composer
from fl_dp.config.jobs.names import run_name, varied
from fl_dp.config.jobs.setup import Setup
from fl_dp.config.parsing.overrides import parse
from fl_dp.config.sweeps.design import Design
from fl_dp.config.sweeps.objective import direction_of, with_objective
from fl_dp.config.sweeps.sweep import plan_sweep
from fl_dp.config.sweeps.trials import searches
from fl_dp.errors import require
from fl_dp.papers import reports
from fl_dp.terminal import say

if TYPE_CHECKING:
    from fl_dp.runner.dispatch import Dispatcher


def sweep(loader: Any, config: Any, launcher: Any, arguments: list[str]) -> None:
    """Check the whole sweep, and only then hand any of it to the launcher."""
    design = Design.of(typed_axes(config, arguments))
    _run(design, plan_sweep(Composer(loader), design), launcher, config)


def launch(loader: Any, config: Any, launcher: Any, jobs: Sequence[Sequence[str]]) -> list[Any]:
    """For jobs that another sweeper has expanded."""
    composer, direction = Composer(loader), direction_of(config)
    if direction is None:
        designs = [Design.of(parse(job)) for job in jobs]
        setups = [setup for design in designs for setup in plan_sweep(composer, design)]
        _run(designs[0], setups, launcher, config)
        return completed(jobs, [None] * len(jobs))
    from fl_dp.runner.optimising import objective_values

    asked = [with_objective(parse(job), direction) for job in jobs]
    planned = [plan_sweep(composer, axes) for axes, _ in asked]
    advice = "a sweeper that optimises needs results."
    require(not planned[0][0].basics.dry_run, "dry_run", "true", advice)
    values = objective_values(planned, asked[0][1], direction, _dispatcher(launcher, config))
    Path(config.hydra.sweep.dir).mkdir(parents=True, exist_ok=True)  # for the sweeper's results
    return completed(jobs, values)


def _run(design: Design, setups: list[Setup], launcher: Any, config: Any) -> None:
    reports.check(design, setups)
    if setups[0].basics.dry_run:
        _list_jobs(setups)
        return
    from fl_dp.runner.execute import execute

    done, status = execute(setups, _dispatcher(launcher, config), Path(config.hydra.sweep.dir))
    if not done.stopped:
        reports.after_sweep(design, (each.store for each in done.specs))
    if status:
        raise SystemExit(status)


def _dispatcher(launcher: Any, config: Any) -> "Dispatcher":
    from fl_dp.runner.clusters import Dask, OtherLauncher
    from fl_dp.runner.dispatch import Cores

    if getattr(launcher, "takes_packs", False):
        return Dask(launcher.scheduler) if launcher.scheduler else Cores(launcher.n_jobs)
    preset = config.hydra.runtime.choices.experiment  # it may be what chose the launcher
    return OtherLauncher(launcher, (f"experiment={preset}",) if preset else ())


def _list_jobs(setups: Sequence[Setup]) -> None:
    if setups[0].basics.dry_run == "settings":
        say(yaml.safe_dump_all([s.settings for s in setups], sort_keys=False, allow_unicode=True))
        return
    keys = varied(setups)
    for setup in setups:
        say(run_name(setup, keys))
    trials = len({trial for search in searches(setups).values() for _, trial in search.trials})
    after = f", after {trials:,} trials" * bool(trials)
    say(f"{len(setups):,} job{'s' * (len(setups) > 1)}{after}; nothing was run.")
