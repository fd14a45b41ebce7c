"""Run a sweep from its checked jobs to its summary."""

import errno
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from tempfile import mkdtemp

from filelock import FileLock, Timeout

from fl_dp.config.setup import Setup
from fl_dp.engines.select import placements
from fl_dp.errors import FlDpError, StoppedError
from fl_dp.runner import display
from fl_dp.runner.dispatch import Dispatcher
from fl_dp.runner.loading import Loaded, Loader
from fl_dp.runner.packing import length
from fl_dp.runner.prepare import Sweep, prepare, register
from fl_dp.runner.summary import summarise
from fl_dp.runner.task import Pack, Task
from fl_dp.runner.tuning import tune
from fl_dp.runner.worker import lock_of
from fl_dp.terminal import warnings_given
from fl_dp.tracking.experiment import keep_warnings
from fl_dp.tracking.runs import JOB_TAG


def execute(
    setups: Sequence[Setup],
    dispatcher: Dispatcher,
    folder: Path | None = None,
    loader: Loader | None = None,
) -> tuple[Sweep, int]:
    """The sweep and its exit status. Its list of jobs is kept in `folder`."""
    with warnings_given() as given:
        sweep = _tune_and_run(setups, dispatcher, loader or Loader())
        status = summarise(sweep, folder)
    for task, tags in sweep.renamed.items():
        with task.store.reachable():
            task.store.set_tags(sweep.outcomes[task].run_id, tags)
    ran = (task for task in sweep.tasks if sweep.outcomes[task].status in ("finished", "failed"))
    for store in {task.store for task in ran if given}:
        with suppress(FlDpError), store.reachable():  # the runs matter more, and are stored
            keep_warnings(store, given)
    return sweep, status


def _tune_and_run(setups: Sequence[Setup], dispatcher: Dispatcher, loader: Loader) -> Sweep:
    jobs = loader.load(setups)
    tuned = tune(jobs, loader, partial(_run, dispatcher=dispatcher))
    sweep = _run(jobs | tuned.winners, dispatcher)
    for setup, trials in tuned.trial_runs.items():
        task = sweep.task_of[setup]
        if (outcome := sweep.outcomes[task]).status == "finished":
            with task.store.reachable():
                task.store.nest(trials, outcome.run_id)
    return sweep


def _run(jobs: dict[Setup, Loaded], dispatcher: Dispatcher) -> Sweep:
    sweep = prepare(jobs)
    if waiting := [task for task in sweep.tasks if task not in sweep.outcomes]:
        if dispatcher.local:
            for task in waiting:
                placements(task.request)  # refuses a device that cannot be had
        groups = dispatcher.group(waiting)
        with dispatcher.warming_up(groups):
            register(sweep)
        with _scratch(waiting[0].store.state.parent) as folder:
            packs = [
                Pack(tasks, sweep.data[tasks[0].data_key], folder / "progress") for tasks in groups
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
            sweep.outcomes |= dict(zip(pack.tasks, outcomes, strict=True))
        _mark_interrupted([task for task in waiting if sweep.outcomes[task].status == "killed"])
    return sweep


@contextmanager
def _scratch(parent: Path) -> Iterator[Path]:
    """A folder that every worker can reach. Those that killed sweeps left are removed."""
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


def _mark_interrupted(tasks: Sequence[Task]) -> None:
    """End the runs that no process is working on any more. The same command takes them up again."""
    by_id = {(task.store, task.id): task for task in tasks}
    for store in {task.store for task in tasks}:
        with suppress(FlDpError), store.reachable():
            for run in store.runs("attributes.status = 'RUNNING'"):
                if task := by_id.get((store, run.tags.get(JOB_TAG, ""))):
                    with suppress(Timeout), lock_of(task).acquire(timeout=0.2):
                        store.mark_killed(run.id)
