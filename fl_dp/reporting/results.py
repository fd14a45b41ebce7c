"""Stored runs as tidy DataFrames."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import pandas as pd

from fl_dp.config.params import read
from fl_dp.config.python import Settings, store_from
from fl_dp.runner.recorder import FAILURE_TAG
from fl_dp.tracking.keys import GROUP_TAG, metric_name
from fl_dp.tracking.store import JOB_TAG, Store, check_format

if TYPE_CHECKING:
    from mlflow.entities import Run

_NOT_SHOWN = ("mlflow.", GROUP_TAG, FAILURE_TAG, "job.attempt")


def load_results(*settings: Settings, by_round: bool = False, **more: Any) -> pd.DataFrame:
    """An experiment's runs: a row for each, with its settings, tags and final metrics.

    The first argument may be the experiment's name. With `by_round`, a row for each round of each.
    """
    named = settings and isinstance(settings[0], str) and not settings[0].startswith(_SETTINGS)
    store = store_from(settings[bool(named) :], more, str(settings[0]) if named else None).open()
    with store.reachable():
        runs = own_runs(store)
        results = table_of(runs)
        if by_round and runs:
            rounds = history(store, runs)
            final = results.drop(columns=rounds.columns.drop("run_id"), errors="ignore")
            results = final.merge(rounds, on="run_id")
    results.attrs["tracking.uri"] = store.uri
    return results


_SETTINGS = ("tracking.", "experiment=")


def own_runs(store: Store) -> list["Run"]:
    """fl_dp's runs in the experiment, oldest first."""
    return [run for run in reversed(store.runs()) if JOB_TAG in run.data.tags]


def _value(stored: float) -> float:
    """MLflow stores infinity as the largest float."""
    return math.copysign(math.inf, stored) if abs(stored) > 1e308 else stored


def table_of(runs: Sequence["Run"]) -> pd.DataFrame:
    rows = []
    for run in runs:
        info, tags = run.info, run.data.tags
        check_format(tags["format"], f"The run {info.run_id}")
        row = {"run_id": info.run_id, "name": info.run_name, "status": info.status}
        row |= {"failure": tags.get(FAILURE_TAG)}
        row |= {key: text for key, text in sorted(tags.items()) if not key.startswith(_NOT_SHOWN)}
        # For `device` and `engine`, the tag says what was used where the param may say "auto".
        row |= {key: read(text) for key, text in sorted(run.data.params.items()) if key not in row}
        row |= {metric_name(key, tags): _value(v) for key, v in sorted(run.data.metrics.items())}
        rows.append(row)
    return pd.DataFrame(rows)


def history(store: Store, runs: Sequence["Run"], keys: Sequence[str] | None = None) -> pd.DataFrame:
    """A row for each round of each run, with the metrics `keys`, or else all of them."""
    rows: dict[tuple[str, int], dict[str, Any]] = {}
    for run in runs:
        run_id = run.info.run_id
        for key in keys or sorted(run.data.metrics):
            name = metric_name(key, run.data.tags)
            for point in store.client.get_metric_history(run_id, key):
                row = rows.setdefault((run_id, point.step), {"run_id": run_id, "round": point.step})
                row[name] = _value(point.value)
    table = pd.DataFrame([rows[place] for place in sorted(rows)])
    return table if rows else pd.DataFrame(columns=["run_id", "round"])
