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
from fl_dp.tracking.forecasts import forecasts_in, with_forecasts
from fl_dp.tracking.params import read
from fl_dp.tracking.store import Store

if TYPE_CHECKING:
    from fl_dp.reporting.page.write import Report


def run(*settings: Settings, config_dir: str | Path | None = None, **more: Any) -> pd.DataFrame:
    """Run one job, store it in MLflow, and return its results.

    A job that is already in the store is not trained again.

    Parameters
    ----------
    *settings : str, path or dict
        The command line's settings: strings such as "partition.alpha=0.1", dicts, or a YAML file.
    config_dir : str or path, optional
        A folder of your own YAML files, which adds options to the built-in groups.
    **more
        Settings as keywords. `data` may be a DataFrame or a dict of arrays, and `model` a PyTorch
        module or its class.

    Returns
    -------
    pandas.DataFrame
        One row, with the run's `run_id`, `name` and `status`, and its tags, settings and metrics.
        With `dry_run=True` nothing is trained, and the row has only the settings.

    Raises
    ------
    FlDpError
        If a setting is wrong, if the settings make more than one job, or if the job fails.

    Examples
    --------
    >>> import fl_dp
    >>> results = fl_dp.run(dataset="census", model="logistic", nodes=5, rounds=2, epsilon=1)
    >>> accuracy = results["accuracy"].item()
    """
    design = Design.of(axes_from(settings, more, sweeps=False))
    setups = _plan(design, config_dir)
    if len(setups) > 1:
        raise FlDpError(f"These settings make {len(setups):,} jobs; use fl_dp.sweep.")
    results = _run(design, setups, n_jobs=1)
    if "status" in results and results["status"].item() == "FAILED":
        raise FlDpError(f"The job failed: {results['failure'].item()}")
    return results


def sweep(
    *settings: Settings, config_dir: str | Path | None = None, n_jobs: int = -1, **more: Any
) -> pd.DataFrame:
    """Run every combination of the settings, store each job in MLflow, and return their results.

    Jobs that are already in the store are not trained again, so a second call resumes the first.

    Parameters
    ----------
    *settings : str, path, dict or list of dicts
        Settings as for `run`, or a study's file. A list or a range of values is an axis of the
        sweep. A list of dicts gives the methods to compare, each with its own settings.
    config_dir : str or path, optional
        A folder of your own YAML files, which adds options to the built-in groups.
    n_jobs : int, default -1
        How many cores to use, or -1 for all of them.
    **more
        Settings as keywords, and the keys of a study's file, such as `methods` and `baselines`.

    Returns
    -------
    pandas.DataFrame
        A row for each job, with the columns that `run` gives. A job that fails does not raise:
        its `status` is "FAILED", and `failure` says why.

    Raises
    ------
    FlDpError
        If a setting is wrong, or if the machine stops the work, as a full disk does.

    Examples
    --------
    >>> import fl_dp
    >>> study = {"dataset": "census", "model": "logistic", "nodes": 5, "rounds": 2}
    >>> results = fl_dp.sweep(study, epsilon=[1, 10], seed=range(3))
    >>> accuracy = results.groupby("epsilon")["accuracy"].mean()
    """
    design = Design.of(axes_from(settings, more, sweeps=True))
    return _run(design, _plan(design, config_dir), n_jobs)


def report(of: str | Path | pd.DataFrame = "fl_dp", *settings: Settings, **more: Any) -> "Report":
    """Write the report of an experiment: an HTML page, with a file for each table and figure.

    Parameters
    ----------
    of : str, path or pandas.DataFrame, default "fl_dp"
        An experiment's name, a study's file, or results as `sweep` returned them. Results stand
        for their whole experiment, and not only for their own rows.
    *settings : str or dict
        The `tracking` settings that say where the runs are, such as "tracking.uri=URI".
    **more
        The report's options, such as `best` for the metric that ranks the methods, and `out` for
        the folder. docs/reference/reports.md lists them. `tracking` settings are accepted too.

    Returns
    -------
    Report
        Its `page` is the path of the HTML file. Its `tables` (DataFrames) and `figures`
        (Matplotlib's) are dicts, by the names of their files.

    Examples
    --------
    >>> import fl_dp
    >>> study = {"dataset": "census", "model": "logistic", "nodes": 5, "rounds": 2}
    >>> results = fl_dp.sweep(study, epsilon=[1, 10], seed=range(3))
    >>> page = fl_dp.report(results, best="accuracy").page
    """
    if isinstance(of, pd.DataFrame):
        if "tracking.experiment" not in of.attrs:
            raise FlDpError("Give the results as fl_dp returned them, or their experiment's name.")
        settings = (dict(of.attrs), *settings)
        of = of.attrs["tracking.experiment"]
    return reports.report_on(of, settings, more)


def export(
    run: str | pd.Series | pd.DataFrame | None,
    out: str | Path,
    *settings: Settings,
    force: bool = False,
    accept_losses: bool = False,
    client: object = None,
    config_dir: str | Path | None = None,
    **more: Any,
) -> Path:
    """Write a model that can be handed over, with a statement of its privacy.

    A `proved` run's own model is written. A simulation protects nobody, since its seed gives its
    noise away, so its job is trained once more with secret noise.

    Parameters
    ----------
    run : str, pandas.Series, pandas.DataFrame or None
        A run's id, or its one row of results. With None, the settings are the whole job.
    out : str or path
        A new folder for the model.
    *settings : str, path or dict
        Settings as for `fl_dp.run`, which change the job that is trained once more.
    force : bool, default False
        Write the run's own model, whatever its guarantee. This needs a `run`.
    accept_losses : bool, default False
        Go on even if the noise costs the model a column, or merges values, that a study would have.
    client : str or int, optional
        A client whose own model is written in place of the shared one, if the method gives it one.
    config_dir : str or path, optional
        A folder of your own YAML files, which adds options to the built-in groups.
    **more
        Settings as keywords. Rows that came from Python must be given again, as `data`.

    Returns
    -------
    pathlib.Path
        The folder. Read its `privacy.md` before you hand it over.

    Examples
    --------
    >>> import fl_dp
    >>> results = fl_dp.run(dataset="census", model="logistic", nodes=5, rounds=2, epsilon=1)
    >>> folder = fl_dp.export(results, "model")
    """
    from fl_dp.release import Wanted, export_run, export_settings

    run_id, store_setting = (None, {}) if run is None else id_of(run)
    changes = axes_from((store_setting, *settings), more, sweeps=False)
    store = Store.at(changes.pop("tracking.uri", [None])[0])
    folder = Path(out).expanduser()
    wanted = Wanted(folder, client, config_dir, accept_losses)
    if run_id is None:
        require(not force, "force", "true", "it needs a run's id.")
        export_settings(store, changes, wanted)
    else:
        changes.pop("tracking.experiment", None)
        export_run(store, run_id, changes, wanted, force)
    return folder


def describe(
    out: str | Path,
    *settings: Settings,
    by: str | None = None,
    network: str | Path | None = None,
    config_dir: str | Path | None = None,
    **more: Any,
) -> Path:
    """Write a cohort's table and any survival curves, with a statement of their privacy.

    The noise is secret. The same description of the same table is written again at no further cost.

    Parameters
    ----------
    out : str or path
        A new folder.
    *settings : str, path or dict
        Settings as for `fl_dp.run`. They must state `epsilon`.
    by : {"exposure", "site"}, optional
        What divides the cohort into groups. By default that is `dataset.exposure`, if it is set.
        Simulated sites need `partition=column`, with their names in `dataset.categories`.
    network : str or path, optional
        A coordinator's YAML file, whose real sites are asked in place of simulated clients.
    config_dir : str or path, optional
        A folder of your own YAML files, which adds options to the built-in groups.
    **more
        Settings as keywords. `data` takes a DataFrame.

    Returns
    -------
    pathlib.Path
        The folder, with `table_1.csv`. Read its `privacy.md` before you hand it over.

    Examples
    --------
    >>> import fl_dp
    >>> folder = fl_dp.describe("cohort", dataset="census", nodes=5, epsilon=1)
    """
    from fl_dp.describing import describe_here, stated_settings, write_description
    from fl_dp.exporting.folder import require_free

    axes, groups = stated_settings(axes_from(settings, more, sweeps=False), by)
    folder = Path(out).expanduser()
    require_free(folder)
    if network is None:
        stored = describe_here(axes, groups, config_dir)
    else:
        from fl_dp.network.describer import describe_on_sites

        stored = describe_on_sites(axes, groups, Path(network))
    write_description(*stored, folder)
    return folder


def _plan(design: Design, config_dir: str | Path | None) -> list[Setup]:
    """Expand a design into its jobs, and check the options of any report before training."""
    setups = plan_sweep(Composer.standalone(config_dir or design.config_dir), design)
    reports.check(design, setups)
    return setups


def _run(design: Design, setups: list[Setup], n_jobs: int) -> pd.DataFrame:
    """Run the jobs and write any report, unless it is a dry run. Return a row for each job."""
    if setups[0].basics.dry_run:
        has_methods = any(setup.methods for setup in setups)
        planned = (
            (setup.shown if has_methods else setup.params) | dict.fromkeys(setup.unread, "null")
            for setup in setups
        )
        return pd.DataFrame(
            [{key: read(text) for key, text in params.items()} for params in planned]
        )
    executed, _ = execute(setups, Cores(n_jobs))
    if reason := executed.stopped:
        raise StoppedError(f"A job has no result, since {reason}. Call again to go on.")
    reports.after_sweep(design, (spec.store for spec in executed.specs))
    runs = {spec: spec.store.run(outcome.run_id) for spec, outcome in executed.outcomes.items()}
    forecasts = forecasts_in(runs.values())
    results = table_of(with_forecasts([runs[spec] for spec in executed.specs], forecasts))
    store = executed.specs[0].store
    results.attrs |= {"tracking.uri": store.uri, "tracking.experiment": store.experiment}
    return results
