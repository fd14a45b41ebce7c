"""Run jobs from Python, with the command line's settings."""

from pathlib import Path
from typing import Any

import pandas as pd

from fl_dp.config.compose import Composer
from fl_dp.config.params import read
from fl_dp.config.python import Settings, axes_from
from fl_dp.config.setup import Setup
from fl_dp.config.sweep import plan_sweep
from fl_dp.errors import FlDpError
from fl_dp.reporting.results import table_of
from fl_dp.runner.dispatch import Cores
from fl_dp.runner.execute import execute
from fl_dp.runner.summary import summarise


def run(*settings: Settings, config_dir: str | Path | None = None, **more: Any) -> pd.DataFrame:
    """Run one job, and return its results as one row. A job that fails raises `FlDpError`.

    Settings are "key=value" strings, dicts or keywords. `data` may be a DataFrame, and `model` a
    PyTorch module's class.
    """
    setups = plan_sweep(Composer.standalone(config_dir), axes_from(settings, more, sweeps=False))
    if len(setups) > 1:
        raise FlDpError(f"These settings make {len(setups):,} jobs; use fl_dp.sweep.")
    results = _run(setups, 1)
    if "status" in results and results["status"].item() == "FAILED":
        raise FlDpError(f"The job failed: {results['failure'].item()}")
    return results


def sweep(
    *settings: Settings, config_dir: str | Path | None = None, n_jobs: int = -1, **more: Any
) -> pd.DataFrame:
    """Run every combination of the settings, and return a row for each job, failed ones too.

    Settings are as in `run`; a list or a range of values is an axis.
    """
    axes = axes_from(settings, more, sweeps=True)
    return _run(plan_sweep(Composer.standalone(config_dir), axes), n_jobs)


def _run(setups: list[Setup], n_jobs: int) -> pd.DataFrame:
    if setups[0].basics.dry_run:
        return pd.DataFrame([{key: read(text) for key, text in s.params.items()} for s in setups])
    done = execute(setups, Cores(n_jobs))
    summarise(done)
    outcomes = [(task.store, done.outcomes[task]) for task in done.tasks]
    if unlogged := [outcome.reason for _, outcome in outcomes if outcome.status == "unlogged"]:
        raise FlDpError(f"Results could not be stored ({unlogged[0]}). Call again to go on.")
    results = table_of([store.run(outcome.run_id) for store, outcome in outcomes])
    results.attrs["tracking.uri"] = done.tasks[0].store.uri
    return results
