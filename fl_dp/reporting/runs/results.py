"""Stored runs as tidy DataFrames."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from fl_dp.config.parsing.python import Settings, tracking_from
from fl_dp.errors import FlDpError
from fl_dp.tracking.forecasts import forecasts_in, with_forecasts
from fl_dp.tracking.formats import upgraded_run, with_uncut_params
from fl_dp.tracking.keys import GROUP_TAG, metric_name
from fl_dp.tracking.params import read
from fl_dp.tracking.runs import ATTEMPT_TAG, FAILURE_TAG, JOB_TAG, METRICS_TAG, StoredRun
from fl_dp.tracking.store import Store

_HIDDEN_TAGS = ("mlflow.", GROUP_TAG, FAILURE_TAG, ATTEMPT_TAG, METRICS_TAG)
_SETTING_PREFIXES = ("tracking.", "experiment=")  # an argument with one is no experiment's name


def load_results(
    *settings: Settings, by_round: bool = False, trials: bool = False, **more: Any
) -> pd.DataFrame:
    """Load an experiment's runs as a table, with each run's settings, tags and final metrics.

    The first argument may be the experiment's name. The others are settings that say where the runs
    are stored, such as "tracking.uri=...". With `by_round`, the table has a row for each round of
    each run. With `trials`, it has the tuning trials in place of the runs.

        results = fl_dp.load_results("fl_dp")
        results.groupby("epsilon")["accuracy"].mean()
    """
    name = None
    if settings and isinstance(settings[0], str) and not settings[0].startswith(_SETTING_PREFIXES):
        name = str(settings[0])
        settings = settings[1:]
    store = Store.at(*tracking_from(settings, more, name)).open()
    with store.reachable():
        runs = with_forecasts(*own_runs(store, trials))
        results = table_of(runs)
        if by_round and runs:
            rounds = history(store, runs)
            final = results.drop(columns=rounds.columns.drop("run_id"), errors="ignore")
            results = final.merge(rounds, on="run_id")
    results.attrs |= {"tracking.uri": store.uri, "tracking.experiment": store.experiment}
    return results


def id_of(run: str | pd.Series | pd.DataFrame) -> tuple[str, dict[str, str]]:
    """Find a run's id, given the id itself or the run's row of results.

    It also returns the setting `tracking.uri`, if the row remembers the store that it came from.
    """
    if isinstance(run, str):
        return run, {}
    if len(ids := np.atleast_1d(run["run_id"])) != 1:
        raise FlDpError(f"Give one row of results, not {len(ids)}.")
    return str(ids[0]), {key: uri for key, uri in run.attrs.items() if key == "tracking.uri"}


def own_runs(store: Store, trials: bool = False) -> tuple[list[StoredRun], dict[str, StoredRun]]:
    """List the experiment's runs that fl_dp made, oldest first, or else its tuning trials.

    It also returns the forecasts of their releases, by the ids of the runs.
    """
    stored = store.runs_so_far() if store.file else store.runs()  # a file needs no MLflow
    of_jobs = [upgraded_run(run) for run in stored if JOB_TAG in run.tags]
    wanted = (run for run in reversed(of_jobs) if run.is_trial == trials and not run.is_forecast)
    return [with_uncut_params(store, run) for run in wanted], forecasts_in(of_jobs)


def table_of(runs: Sequence[StoredRun]) -> pd.DataFrame:
    """Make a table with a row for each run: its id, status, tags, settings and final metrics."""
    rows = []
    for run in map(upgraded_run, runs):
        tags = run.tags
        row: dict[str, object] = {"run_id": run.id, "name": run.name, "status": run.status}
        row |= {"failure": tags.get(FAILURE_TAG)}
        row |= {key: text for key, text in sorted(tags.items()) if not key.startswith(_HIDDEN_TAGS)}
        # For `device` and `engine`, the tag says what was used where the param may say "auto".
        row |= {key: read(text) for key, text in sorted(run.params.items()) if key not in row}
        row |= {metric_name(key, tags): value for key, value in sorted(run.metrics.items())}
        rows.append(row)
    return pd.DataFrame(rows)


def history(
    store: Store, runs: Sequence[StoredRun], keys: Sequence[str] | None = None
) -> pd.DataFrame:
    """Make a table with a row for each round of each run, and the metrics `keys` or else all."""
    rows: dict[tuple[str, int], dict[str, Any]] = {}
    for run in runs:
        for key in keys or sorted(run.metrics):
            name = metric_name(key, run.tags)
            for step, value in store.curve(run.id, key).items():
                rows.setdefault((run.id, step), {"run_id": run.id, "round": step})[name] = value
    table = pd.DataFrame([rows[run_and_round] for run_and_round in sorted(rows)])
    return table if rows else pd.DataFrame(columns=["run_id", "round"])
