"""Runs a sweep, from its checked jobs to its summary."""

import errno
import shutil
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import mkdtemp

from filelock import FileLock, Timeout

from fl_dp.config.jobs.setup import Setup, parts_named_as_typed
from fl_dp.engines.select import placements
from fl_dp.errors import FlDpError, StoppedError
from fl_dp.runner import display
from fl_dp.runner.checkpoint import remove_checkpoint, seed_files
from fl_dp.runner.dispatch import Dispatcher
from fl_dp.runner.findings import Finding
from fl_dp.runner.forecasts import Forecasts, load_forecasts, warnings_of
from fl_dp.runner.loading import Loaded, Loader
from fl_dp.runner.packing import length
from fl_dp.runner.prepare import Sweep, prepare, register
from fl_dp.runner.spec import JobSpec, Pack
from fl_dp.runner.summary import summarise
from fl_dp.runner.tuning import tune
from fl_dp.runner.worker import lock_of
from fl_dp.terminal import clock, warn, warnings_given
from fl_dp.tracking.experiment import keep_warnings
from fl_dp.tracking.runs import FORECAST_TAG, JOB_TAG
from fl_dp.tracking.store import Store

_EPSILON = "privacy/epsilon"


def execute(
    setups: Sequence[Setup],
    dispatcher: Dispatcher,
    folder: Path | None = None,
    loader: Loader | None = None,
) -> tuple[Sweep, int]:
    """Run the jobs that are not finished, print a summary, and return the sweep and exit status.

    The list of jobs is written to `folder`, if there is one.
    """
    with warnings_given() as warnings:
        sweep = _tune_and_run(setups, dispatcher, loader or Loader())
        status = summarise(sweep, folder)
    for spec, tags in sweep.renamed.items():
        if sweep.outcomes[spec].status in ("finished", "skipped"):
            with spec.store.reachable():
                spec.store.set_tags(sweep.outcomes[spec].run_id, tags)
    ran = (spec for spec in sweep.specs if sweep.outcomes[spec].status in ("finished", "failed"))
    for store in {spec.store for spec in ran if warnings}:
        with suppress(FlDpError), store.reachable():  # the runs matter more, and are stored
            keep_warnings(store, warnings)
    return sweep, status


def _tune_and_run(setups: Sequence[Setup], dispatcher: Dispatcher, loader: Loader) -> Sweep:
    def load(wanted: Sequence[Setup]) -> dict[Setup, Loaded]:
        try:
            with parts_named_as_typed(wanted), clock("Reading the data and preparing the model"):
                return loader.load(wanted)
        finally:  # what was found may explain an error
            display.show(loader.findings())

    def run(jobs: dict[Setup, Loaded]) -> Sweep:
        loader.forget_files()
        return _run(jobs, dispatcher)

    jobs = load(setups)
    tuned = tune(jobs, load, run)
    jobs |= tuned.winners
    with clock("Estimating the columns as a release would"):
        forecasts = load_forecasts(jobs, loader)
    display.show(Finding(text, "private warning") for text in warnings_of(forecasts, jobs))
    sweep = run(jobs | forecasts.jobs)
    _set_apart(sweep, forecasts)
    _nest(sweep, tuned.trial_runs)
    return sweep


def _set_apart(sweep: Sweep, forecasts: Forecasts) -> None:
    """Take the forecasts out of the sweep's own jobs, and tag the jobs that could get none."""
    for asked, forecast in forecasts.loaded.items():
        sweep.forecasts[sweep.spec_of[asked]] = sweep.spec_of.pop(forecast.setup)
    of_forecasts = set(sweep.forecasts.values())
    sweep.specs = [spec for spec in sweep.specs if spec not in of_forecasts]
    for asked in forecasts.refusals:
        sweep.renamed.setdefault(sweep.spec_of[asked], {})[FORECAST_TAG] = "refused"


def _nest(sweep: Sweep, trial_runs: dict[Setup, list[str]]) -> None:
    """Put the runs of each job's trials and of its forecast under the job's own run."""
    children: dict[JobSpec, list[str]] = defaultdict(list)
    for setup, trials in trial_runs.items():
        children[sweep.spec_of[setup]] += trials
    for spec, forecast in sweep.forecasts.items():
        children[spec].append(sweep.outcomes[forecast].run_id)
    parents: dict[Store, dict[str, str]] = defaultdict(dict)
    for spec, runs in children.items():
        outcome = sweep.outcomes[spec]
        if outcome.status in ("finished", "skipped"):  # the sweep that ran it may have been killed
            parents[spec.store] |= dict.fromkeys(runs, outcome.run_id)
    for store, parent_of_child in parents.items():
        with store.reachable():
            store.nest(parent_of_child)


def _run(jobs: dict[Setup, Loaded], dispatcher: Dispatcher) -> Sweep:
    sweep = prepare(jobs)
    for spec in sweep.outcomes:
        if seed_files(spec.store, spec.id):  # its process was killed just as it finished
            with suppress(Timeout), lock_of(spec).acquire(blocking=False):
                remove_checkpoint(spec.store, spec.id)
    if waiting := [spec for spec in sweep.specs if spec not in sweep.outcomes]:
        if dispatcher.local:
            for spec in waiting:
                placements(spec.request)  # refuses a device that cannot be had
        groups = dispatcher.group(waiting)
        with dispatcher.warming_up(groups):
            register(sweep)
        with _scratch(waiting[0].store.state.parent) as folder:
            packs = [
                Pack(specs, sweep.data[specs[0].data_key], folder / "progress") for specs in groups
            ]
            try:
                with display.progress(folder / "progress", length(waiting), len(waiting)):
                    results = dispatcher.run(packs)
            except BaseException as error:
                _mark_interrupted(waiting)
                if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
                    raise StoppedError(f"{error}. Free some space, and run it again.") from error
                raise
        for pack, outcomes in zip(packs, results, strict=True):
            sweep.outcomes |= dict(zip(pack.specs, outcomes, strict=True))
        _mark_interrupted([spec for spec in waiting if sweep.outcomes[spec].status == "killed"])
        _warn_of_lost_runs([spec for spec in waiting if spec.job.seed is None])
    return sweep


def _warn_of_lost_runs(specs: Sequence[JobSpec]) -> None:
    """Warn of what these secret jobs have spent in earlier runs that cannot go on."""
    for store in {spec.store for spec in specs}:
        with suppress(FlDpError), store.reachable():  # the summary tells of a store that is away
            lost = [run for run in store.runs_so_far() if run.lost]
            for spec in (spec for spec in specs if spec.store == store):
                if runs := [run for run in lost if run.tags[JOB_TAG] == spec.id]:
                    rounds = sum(len(store.curve(run.id, _EPSILON)) for run in runs)
                    spent = sum(run.metrics.get(_EPSILON, 0) for run in runs)
                    warn(
                        f"{spec.name}: {len(runs)} other run(s) of this job cannot go on, and stay "
                        f"in the store as KILLED. They had logged {rounds:,} round(s) and spent "
                        f"ε = {spent:.3g} with other secret noise, which add to this run's."
                    )


@contextmanager
def _scratch(parent: Path) -> Iterator[Path]:
    """Yield a folder that every worker can reach, and remove any that killed sweeps left."""
    with FileLock(parent / "creation.lock"):
        for old in parent.glob("sweep-*"):
            with suppress(Timeout, OSError), FileLock(old / "lock", blocking=False):
                shutil.rmtree(old, ignore_errors=True)
        folder = Path(mkdtemp(prefix="sweep-", dir=parent))
        held = FileLock(folder / "lock").acquire()
    try:
        with held:
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _mark_interrupted(specs: Sequence[JobSpec]) -> None:
    """End the runs that no process is working on any more. The same command takes them up again."""
    by_id = {(spec.store, spec.id): spec for spec in specs}
    for store in {spec.store for spec in specs}:
        with suppress(FlDpError), store.reachable():
            for run in store.runs("attributes.status = 'RUNNING'"):
                if spec := by_id.get((store, run.tags.get(JOB_TAG, ""))):
                    with suppress(Timeout), lock_of(spec).acquire(timeout=0.2):
                        store.mark_killed(run.id)
