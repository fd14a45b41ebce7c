"""What each client of a stored run held, and how well the run's model serves it."""

import json
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fl_dp.errors import FlDpError
from fl_dp.tracking.runs import StoredRun
from fl_dp.tracking.store import Store


class Holdings(NamedTuple):
    clients: pd.DataFrame  # by number: `name`, `rows` and `accuracy`, which may be NaN
    counts: pd.DataFrame | None  # by client, label and group, if the run logged them


def _artifact(store: Store, run: StoredRun, name: str) -> Any:
    try:
        with store.artifact(run.id, name) as file:
            return json.loads(file.read_bytes()) if name.endswith("json") else pd.read_parquet(file)
    except FlDpError:
        return None


def read_holdings(store: Store, run: StoredRun) -> Holdings | None:
    """None if the run's artifacts are gone."""
    if not (privacy := _artifact(store, run, "privacy.json")):
        return None
    clients = pd.DataFrame({"rows": [client["rows"] for client in privacy["clients"]]})
    logged = run.params.get("dataset.log_counts") == "true"
    counts = _artifact(store, run, "clients.parquet") if logged else None
    clients["name"] = [each.get("name", str(n)) for n, each in enumerate(privacy["clients"])]
    accuracies = _accuracies(store, run, counts)
    own_rows = accuracies.index.dtype.kind not in "iu"
    clients["accuracy"] = clients["name"].map(accuracies) if own_rows else accuracies
    if counts is not None and "name" in counts:
        clients.update(counts.groupby("client")["name"].first())
    return Holdings(clients, counts)


def _accuracies(store: Store, run: StoredRun, counts: pd.DataFrame | None) -> pd.Series:
    """On a client's own held-out rows. Where rows were dealt at random, it has none, and all of
    them are weighted to its mix of classes and groups."""
    unknown = pd.Series(dtype=float)
    rows = _artifact(store, run, "predictions.parquet")
    if rows is None or run.params["algorithm"] == "local":  # whose predictions are one client's
        return unknown
    right = rows["label"] == rows["prediction"]
    if "client" in rows:
        return right.groupby(rows["client"]).mean()
    if counts is None or run.params["partition"] == "column":
        return unknown
    if not (model := _artifact(store, run, "model/model.json")):
        return unknown
    labels = np.array(model["classes"], object)[rows["label"]]
    by_cell = right.groupby([labels, rows["group"].fillna("all")]).mean()
    known = counts.assign(right=by_cell.reindex(counts.set_index(["label", "group"]).index).array)
    known = known.dropna(subset="right")
    sums = (
        known.assign(right=known["right"] * known["rows"])
        .groupby("client")[["right", "rows"]]
        .sum()
    )
    return sums["right"] / sums["rows"]
