"""What each client of a cell held, and how well it is served on its own held-out rows."""

from typing import NamedTuple

import pandas as pd

from fl_dp.reporting.runs.cell import Cell
from fl_dp.reporting.runs.predictions import read_artifact
from fl_dp.reporting.runs.sites import comparable_runs, read_sites


class ClientData(NamedTuple):
    clients: pd.DataFrame  # by number: `name` and training `rows`
    counts: pd.DataFrame | None  # by client, label and group, if the run logged them
    scores: pd.DataFrame | None  # by name, as `by_site` gives them


def training_sizes(cell: Cell) -> dict[str, int]:
    """By the clients' names; empty if the artifacts are gone."""
    privacy = read_artifact(cell.store, comparable_runs(cell)[0][0], "privacy.json")
    clients = enumerate(privacy["clients"] if privacy else ())
    return {client.get("name", str(number)): client["rows"] for number, client in clients}


def read_clients(cell: Cell) -> ClientData | None:
    if not (sizes := training_sizes(cell)):
        return None
    (runs,), clients = (
        comparable_runs(cell),
        pd.DataFrame({"name": sizes.keys(), "rows": sizes.values()}),
    )
    logged = cell["dataset.log_counts"]
    counts = read_artifact(cell.store, runs[0], "clients.parquet") if logged else None
    sites = read_sites(cell, runs, "client", with_intervals=False)
    return ClientData(clients, counts, sites and sites.table)
