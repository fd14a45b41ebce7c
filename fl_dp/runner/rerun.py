"""`fl-dp rerun`: train stored runs again, from what their store holds."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from fl_dp.config.composing.composer import Composer
from fl_dp.config.jobs.setup import Setup
from fl_dp.config.parsing.overrides import Axes
from fl_dp.config.parsing.study_file import read_study
from fl_dp.config.sweeps.design import merged
from fl_dp.config.sweeps.sweep import plan_sweep
from fl_dp.errors import FlDpError, require
from fl_dp.runner.dispatch import Cores
from fl_dp.runner.execute import execute
from fl_dp.tasks.built_in import built_in_tasks
from fl_dp.terminal import say, warn
from fl_dp.tracking.formats import upgraded_run
from fl_dp.tracking.origin import CODE, CONF, Origin, read_origin, versions, write_files
from fl_dp.tracking.runs import BASELINE_TAG, JOB_TAG, METHOD_TAG, ROLE_TAG, STUDY_TAG, StoredRun
from fl_dp.tracking.store import Store


class _Stored(NamedTuple):
    """A finished run, with all that is needed to train it again."""

    run: StoredRun
    settings: Axes
    origin: Origin
    versions: dict[str, str]


def rerun(name: str, changes: Axes, stored_code: bool) -> int:
    """Train a run or an experiment's runs again with `changes`, and return the exit status.

    Their stored modules are imported only with `stored_code`.
    """
    for key, values in changes.items():
        require(len(values) == 1, key, values, "a rerun takes one value for each setting.")
    store = Store.at(changes.get("tracking.uri", [None])[0], name)
    store, runs = _runs_named(store, name)
    stored = _of_the_latest_code([_read(store, run) for run in runs])
    modules = {place: text for job in stored for place, text in job.origin.modules.items()}
    options = {place: text for job in stored for place, text in job.origin.options.items()}
    if modules and not stored_code:
        holder = next(job.run.id for job in stored if job.origin.modules)
        raise FlDpError(
            f"Training again would run stored code: {', '.join(sorted(modules))}. Read it under "
            f"{CODE}/ in the artifacts of runs such as {holder}, and if you trust it, add "
            "--stored-code."
        )
    _warn_of_differences(stored)

    experiment = f"{store.experiment} rerun"
    where: Axes = {"tracking.uri": [store.uri], "tracking.experiment": [experiment]}
    with _restored(modules, options) as composer:
        setups = [_setup(composer, job, where | changes) for job in stored]
        require(not setups[0].basics.dry_run, "dry_run", "true", "a rerun compares results.")
        sweep, status = execute(setups, Cores())
    _compare(stored, [sweep.outcomes[sweep.spec_of[setup]].metrics for setup in setups])
    return status


def _runs_named(store: Store, name: str) -> tuple[Store, list[StoredRun]]:
    """Return the experiment that `name` or its run belongs to, and the runs, newest first."""
    store.require_file()
    with store.reachable():
        if len(name) == 32 and store.client.get_experiment_by_name(name) is None:
            runs = [store.run(name)]
            experiment = store.client.get_experiment(store.client.get_run(name).info.experiment_id)
            store = replace(store, experiment=experiment.name).open()
        else:
            runs = [run for run in store.open().runs() if ROLE_TAG not in run.tags]
    simulated = (run for run in runs if JOB_TAG in run.tags and STUDY_TAG not in run.tags)
    if not (finished := [upgraded_run(run) for run in simulated if run.finished]):
        raise FlDpError(f"{name} has no finished run of fl_dp, other than on real sites.")
    return store, finished


def _read(store: Store, run: StoredRun) -> _Stored:
    with store.artifact(run.id, "config.yaml") as file:
        settings = read_study(file)
    return _Stored(run, settings, *read_origin(store, run.id))


def _of_the_latest_code(stored: Sequence[_Stored]) -> list[_Stored]:
    """Leave out the runs that hold an earlier version of a file, since a process can import one.

    The runs come newest first, and are returned oldest first.
    """
    files: dict[tuple[str, str], bytes] = {}
    kept, left_out = [], []
    for job in stored:
        held = {(CODE, place): text for place, text in job.origin.modules.items()}
        held |= {(CONF, place): text for place, text in job.origin.options.items()}
        if all(files.get(place, text) == text for place, text in held.items()):
            files |= held
            kept.append(job)
        else:
            left_out.append(job.run.id)
    if left_out:
        warn(
            f"{len(left_out):,} run(s) hold an earlier version of the stored files, and are left "
            f"out. Rerun each by its id, such as {left_out[0]}."
        )
    return kept[::-1]


def _warn_of_differences(stored: Sequence[_Stored]) -> None:
    """Warn of other versions of the libraries, and of secret noise, which cannot be repeated."""
    installed = versions()
    changed = {
        f"{library} {version} (here {installed[library]})"
        for job in stored
        for library, version in job.versions.items()
        if installed.get(library, version) != version
    }
    if changed:
        warn(f"The numbers may differ, since the runs had {', '.join(sorted(changed))}.")
    if secret := sum(job.run.params["seed"] == "null" for job in stored):
        warn(f"{secret:,} run(s) had secret noise. With fresh noise, each spends its budget again.")


@contextmanager
def _restored(modules: Mapping[str, bytes], options: Mapping[str, bytes]) -> Iterator[Composer]:
    """Make the stored files importable for the block, before any others of the same names."""
    with TemporaryDirectory(prefix="fl_dp-rerun-") as name:
        folder = Path(name)
        write_files(folder / CODE, modules)
        write_files(folder / CONF, options)
        sys.path.insert(0, str(folder / CODE))
        try:
            yield Composer.standalone(folder / CONF if options else None)
        finally:
            sys.path.remove(str(folder / CODE))


def _setup(composer: Composer, job: _Stored, changes: Axes) -> Setup:
    """Build a stored run's job, under the names that it had in its study."""
    settings = merged(job.settings, changes)
    if settings["dataset"] in (["table"], ["arrays"]) and settings["dataset.path"] == [None]:
        raise FlDpError(
            f"The run {job.run.id} got its rows from Python. Save them, and give dataset.path."
        )
    setup, *others = plan_sweep(composer, settings)
    if others:
        raise FlDpError(f"These settings make {len(others) + 1:,} jobs of one run.")
    methods, baselines = (job.run.tags.get(tag, "") for tag in (METHOD_TAG, BASELINE_TAG))
    return replace(
        setup, methods=tuple(methods.splitlines()), baselines=tuple(baselines.splitlines())
    )


def _compare(stored: Sequence[_Stored], results: Sequence[Mapping[str, float]]) -> None:
    """Print how far the new runs' scores lie from the stored ones."""
    for name in dict.fromkeys(task.headline for task in built_in_tasks().values()):
        gaps = [
            abs(metrics[name] - job.run.metrics[name])
            for job, metrics in zip(stored, results, strict=True)
            if name in metrics and name in job.run.metrics
        ]
        if gaps:
            say(f"In {len(gaps):,} run(s), {name} is within {max(gaps):.2g} of the stored one.")
