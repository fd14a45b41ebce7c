"""The work of the Hydra sweeper and launcher in hydra_plugins/.

The runner is imported only when there is something to run, so that a dry run is quick.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from fl_dp.config.composing.command import completed, search_path_overrides, typed_axes
from fl_dp.config.composing.composer import Composer
from fl_dp.config.composing.hydra_section import adopt, pack_overrides, shown_settings, sweep_folder
from fl_dp.config.jobs.names import planned_name, varied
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
    """Run a sweep for our Hydra sweeper. All its jobs are checked before any is launched."""
    adopt(config)
    design = Design.of(typed_axes(config, arguments))
    composer = Composer(loader, search_path_overrides(config))
    _run(design, plan_sweep(composer, design), launcher, config)


def launch(
    loader: Any, config: Any, launcher: Any, jobs: Sequence[Sequence[str]], first: int
) -> list[Any]:
    """Run the jobs that another sweeper has expanded, and return a result for each to Hydra.

    Each job is a list of overrides, and `first` is the first one's number. For a sweeper that
    optimises, a result holds the objective's value.
    """
    adopt(config)
    composer = Composer(loader, search_path_overrides(config))
    direction = direction_of(config)
    if direction is None:
        designs = [Design.of(parse(job)) for job in jobs]
        setups = [setup for design in designs for setup in plan_sweep(composer, design)]
        _run(designs[0], setups, launcher, config, first)
        return completed(jobs, [None] * len(jobs))
    from fl_dp.runner.optimising import objective_values

    with_objectives = [with_objective(parse(job), direction) for job in jobs]
    planned = [plan_sweep(composer, axes) for axes, _ in with_objectives]
    advice = "a sweeper that optimises needs results."
    require(not planned[0][0].basics.dry_run, "dry_run", "true", advice)
    _, objective = with_objectives[0]
    with sweep_folder(config, [setups[0] for setups in planned], first):
        values = objective_values(planned, objective, direction, _dispatcher(launcher, config))
    return completed(jobs, values)


def _run(design: Design, setups: list[Setup], launcher: Any, config: Any, first: int = 0) -> None:
    """Run the jobs and write any report, or only list them. Exit if the status is not zero."""
    reports.check(design, setups)
    if setups[0].basics.dry_run == "settings":
        say(shown_settings(config, setups))
        return
    if setups[0].basics.dry_run:
        _list_jobs(setups)
        return
    from fl_dp.runner.execute import execute

    with sweep_folder(config, setups, first) as folder:
        executed, status = execute(setups, _dispatcher(launcher, config), folder)
        if not executed.stopped:
            reports.after_sweep(design, (spec.store for spec in executed.specs))
    if status:
        raise SystemExit(status)


def _dispatcher(launcher: Any, config: Any) -> "Dispatcher":
    """Choose what runs the packs: this machine's cores, Dask, or another Hydra launcher."""
    from fl_dp.runner.clusters import Dask, OtherLauncher
    from fl_dp.runner.dispatch import Cores

    if getattr(launcher, "takes_packs", False):
        return Dask(launcher.scheduler) if launcher.scheduler else Cores(launcher.n_jobs)
    return OtherLauncher(launcher, pack_overrides(config))


def _list_jobs(setups: Sequence[Setup]) -> None:
    """Print each job's name, for a dry run."""
    keys = varied(setups)
    for setup in setups:
        say(planned_name(setup, keys))
    trials = len({trial for search in searches(setups).values() for _, trial in search.trials})
    after = f", after {trials:,} trials" if trials else ""
    noun = "jobs" if len(setups) > 1 else "job"
    say(f"{len(setups):,} {noun}{after}; nothing was run.")
