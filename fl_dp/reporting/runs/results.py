"""Stored runs as tidy DataFrames."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from fl_dp.config.parsing.python import Settings, tracking_from
from fl_dp.errors import FlDpError
from fl_dp.tracking.formats import upgraded_run, with_uncut_params
from fl_dp.tracking.keys import GROUP_TAG, metric_name
from fl_dp.tracking.params import read
from fl_dp.tracking.runs import ATTEMPT_TAG, FAILURE_TAG, JOB_TAG, METRICS_TAG, StoredRun
from fl_dp.tracking.store import Store

_NOT_SHOWN = ("mlflow.", GROUP_TAG, FAILURE_TAG, ATTEMPT_TAG, METRICS_TAG)


def load_results(
    *settings: Settings, by_round: bool = False, trials: bool = False, **more: Any
) -> pd.DataFrame:
    """An experiment's runs: a row for each, with its settings, tags and final metrics.

    The first argument may be the experiment's name. With `by_round`, a row for each round of each.
    With `trials`, the tuning trials in place of the runs.
    """
    named = settings and isinstance(settings[0], str) and not settings[0].startswith(_SETTINGS)
    name = str(settings[0]) if named else None
    store = Store.at(*tracking_from(settings[bool(named) :], more, name)).open()
    with store.reachable():
        runs = own_runs(store, trials)
        results = table_of(runs)
        if by_round and runs:
            rounds = history(store, runs)
            final = results.drop(columns=rounds.columns.drop("run_id"), errors="ignore")
            results = final.merge(rounds, on="run_id")
    results.attrs |= {"tracking.uri": store.uri, "tracking.experiment": store.experiment}
    return results


_SETTINGS = ("tracking.", "experiment=")


def id_of(run: str | pd.Series | pd.DataFrame) -> tuple[str, dict[str, str]]:
    """A run's id, given that or its row of results, and the setting for any store that the row
    names."""
    if isinstance(run, str):
        return run, {}
    if len(ids := np.atleast_1d(run["run_id"])) != 1:
        raise FlDpError(f"Give one row of results, not {len(ids)}.")
    return str(ids[0]), {key: uri for key, uri in run.attrs.items() if key == "tracking.uri"}


def own_runs(store: Store, trials: bool = False) -> list[StoredRun]:
    """fl_dp's runs in the experiment, or else its tuning trials, oldest first."""
    ours = (run for run in reversed(store.runs()) if JOB_TAG in run.tags)
    return [with_uncut_params(store, upgraded_run(run)) for run in ours if run.is_trial == trials]


def table_of(runs: Sequence[StoredRun]) -> pd.DataFrame:
    rows = []
    for run in map(upgraded_run, runs):
        tags = run.tags
        row: dict[str, object] = {"run_id": run.id, "name": run.name, "status": run.status}
        row |= {"failure": tags.get(FAILURE_TAG)}
        row |= {key: text for key, text in sorted(tags.items()) if not key.startswith(_NOT_SHOWN)}
        # For `device` and `engine`, the tag says what was used where the param may say "auto".
        row |= {key: read(text) for key, text in sorted(run.params.items()) if key not in row}
        row |= {metric_name(key, tags): v for key, v in sorted(run.metrics.items())}
        rows.append(row)
    return pd.DataFrame(rows)


def history(
    store: Store, runs: Sequence[StoredRun], keys: Sequence[str] | None = None
) -> pd.DataFrame:
    """A row for each round of each run, with the metrics `keys`, or else all of them."""
    rows: dict[tuple[str, int], dict[str, Any]] = {}
    for run in runs:
        for key in keys or sorted(run.metrics):
            name = metric_name(key, run.tags)
            for step, value in store.curve(run.id, key).items():
                rows.setdefault((run.id, step), {"run_id": run.id, "round": step})[name] = value
    table = pd.DataFrame([rows[place] for place in sorted(rows)])
    return table if rows else pd.DataFrame(columns=["run_id", "round"])
