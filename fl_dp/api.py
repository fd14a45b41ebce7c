"""Run jobs and report on them from Python, with the command line's settings."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from fl_dp.config.composing.composer import Composer
from fl_dp.config.jobs.setup import Setup
from fl_dp.config.parsing.python import Settings, axes_from
from fl_dp.config.sweeps.design import Design
from fl_dp.config.sweeps.sweep import plan_sweep
from fl_dp.errors import FlDpError, StoppedError, require
from fl_dp.papers import reports
from fl_dp.reporting.runs.results import id_of, table_of
from fl_dp.runner.dispatch import Cores
from fl_dp.runner.execute import execute
from fl_dp.tracking.params import read
from fl_dp.tracking.store import Store

if TYPE_CHECKING:
    from fl_dp.reporting.page.write import Report


def run(*settings: Settings, config_dir: str | Path | None = None, **more: Any) -> pd.DataFrame:
    """Run one job, and return its results as one row. A job that fails raises `FlDpError`.

    Settings are "key=value" strings, dicts, keywords or a YAML file. `data` may be a DataFrame, and
    `model` a PyTorch module or its class.
    """
    design, setups = _plan(Design.of(axes_from(settings, more, sweeps=False)), config_dir)
    if len(setups) > 1:
        raise FlDpError(f"These settings make {len(setups):,} jobs; use fl_dp.sweep.")
    results = _run(design, setups, 1)
    if "status" in results and results["status"].item() == "FAILED":
        raise FlDpError(f"The job failed: {results['failure'].item()}")
    return results


def sweep(
    *settings: Settings, config_dir: str | Path | None = None, n_jobs: int = -1, **more: Any
) -> pd.DataFrame:
    """Run every combination of the settings, and return a row for each job, failed ones too.

    Settings are as in `run`; a list or a range of values is an axis. A list of dicts, by itself or
    as `methods` or `baselines`, gives each of those its own settings.
    """
    return _run(*_plan(Design.of(axes_from(settings, more, sweeps=True)), config_dir), n_jobs)


def report(of: str | Path | pd.DataFrame = "fl_dp", *settings: Settings, **more: Any) -> "Report":
    """Write a report, and return its `page`, with its `tables` and `figures` by name.

    `of` is an experiment's name, a study's file, or a sweep's results. Keywords are the report's
    options, or `tracking` settings.
    """
    if isinstance(of, pd.DataFrame):
        if "tracking.experiment" not in of.attrs:
            raise FlDpError("Give the results as fl_dp returned them, or their experiment's name.")
        of, settings = of.attrs["tracking.experiment"], (dict(of.attrs), *settings)
    return reports.report_on(of, settings, more)


def export(
    run: str | pd.Series | pd.DataFrame | None,
    out: str | Path,
    *settings: Settings,
    force: bool = False,
    client: object = None,
    config_dir: str | Path | None = None,
    **more: Any,
) -> Path:
    """Write a model that can be handed over to the new folder `out`, and return that.

    `run` is a run's id or its row of results. A simulation is trained once more with secret noise,
    and with any further settings, such as `data=` for rows that came from Python. With `run=None`,
    the settings are the whole job. `force` writes the run's own model, whatever its guarantee.
    `client` names a client whose own model is written, in place of the shared one.
    """
    from fl_dp.release import Wanted, export_run, export_settings

    run_id, where = (None, {}) if run is None else id_of(run)
    changes = axes_from((where, *settings), more, sweeps=False)
    store, folder = Store.at(changes.pop("tracking.uri", [None])[0]), Path(out).expanduser()
    if run_id is None:
        require(not force, "force", "true", "it needs a run's id.")
        export_settings(store, changes, Wanted(folder, client, config_dir))
    else:
        changes.pop("tracking.experiment", None)
        export_run(store, run_id, changes, Wanted(folder, client, config_dir), force)
    return folder


def _plan(design: Design, config_dir: str | Path | None) -> tuple[Design, list[Setup]]:
    setups = plan_sweep(Composer.standalone(config_dir or design.config_dir), design)
    reports.check(design, setups)
    return design, setups


def _run(design: Design, setups: list[Setup], n_jobs: int) -> pd.DataFrame:
    if setups[0].basics.dry_run:
        named = any(setup.methods for setup in setups)
        planned = (setup.shown if named else setup.params for setup in setups)
        return pd.DataFrame([{key: read(text) for key, text in own.items()} for own in planned])
    done, _ = execute(setups, Cores(n_jobs))
    if reason := done.stopped:
        raise StoppedError(f"A job has no result, since {reason}. Call again to go on.")
    reports.after_sweep(design, (each.store for each in done.specs))
    results = table_of([each.store.run(done.outcomes[each].run_id) for each in done.specs])
    store = done.specs[0].store
    results.attrs |= {"tracking.uri": store.uri, "tracking.experiment": store.experiment}
    return results
