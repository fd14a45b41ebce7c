"""What each client of a stored run held, and how well the run's model serves it."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from fl_dp.reporting.runs.predictions import read_artifact
from fl_dp.tracking.runs import StoredRun
from fl_dp.tracking.store import Store


class ClientData(NamedTuple):
    clients: pd.DataFrame  # by number: `name`, `rows` and `accuracy`, which may be NaN
    counts: pd.DataFrame | None  # by client, label and group, if the run logged them

    @property
    def scored(self) -> bool:
        return self.clients["accuracy"].notna().any()


def read_clients(store: Store, run: StoredRun) -> ClientData | None:
    """The clients of a run, or None if its artifacts are gone."""
    if not (privacy := read_artifact(store, run, "privacy.json")):
        return None
    clients = pd.DataFrame({"rows": [client["rows"] for client in privacy["clients"]]})
    logged = run.params.get("dataset.log_counts") == "true"
    counts = read_artifact(store, run, "clients.parquet") if logged else None
    clients["name"] = [each.get("name", str(n)) for n, each in enumerate(privacy["clients"])]
    accuracies = _accuracies(store, run, counts)
    own_rows = accuracies.index.dtype.kind not in "iu"
    clients["accuracy"] = clients["name"].map(accuracies) if own_rows else accuracies
    if counts is not None and "name" in counts:
        clients.update(counts.groupby("client")["name"].first())
    return ClientData(clients, counts)


def _accuracies(store: Store, run: StoredRun, counts: pd.DataFrame | None) -> pd.Series:
    """Each client's accuracy on its own held-out rows.

    A client whose rows were dealt at random has none, so all held-out rows are weighted to its mix
    of classes and groups.
    """
    unknown = pd.Series(dtype=float)
    rows = read_artifact(store, run, "predictions.parquet")
    alone = run.params["algorithm"] == "local"  # whose predictions are one client's
    if rows is None or alone or "accuracy" not in run.metrics:
        return unknown
    right = rows["label"] == rows["prediction"]
    if "client" in rows:
        return right.groupby(rows["client"]).mean()
    if counts is None or run.params["partition"] == "column":
        return unknown
    if not (model := read_artifact(store, run, "model/model.json")):
        return unknown
    labels = np.array(model["classes"], object)[rows["label"]]
    by_cell = right.groupby([labels, rows["group"].fillna("all")]).mean()
    known = counts.join(by_cell.rename("accuracy"), on=["label", "group"]).dropna(subset="accuracy")
    right_rows = (known["accuracy"] * known["rows"]).groupby(known["client"]).sum()
    return right_rows / known.groupby("client")["rows"].sum()
