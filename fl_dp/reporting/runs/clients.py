"""What each client of a cell held, and how well it is served on its own held-out rows."""

from typing import NamedTuple

import pandas as pd

from fl_dp.reporting.runs.cell import Cell
from fl_dp.reporting.runs.predictions import read_artifact
from fl_dp.reporting.runs.sites import comparable_runs, read_sites


class ClientData(NamedTuple):
    """What is known of one cell's clients."""

    clients: pd.DataFrame  # each client's `name` and training `rows`, indexed by its number
    counts: pd.DataFrame | None  # the rows by client, label and group, if the run logged them
    scores: pd.DataFrame | None  # the metrics as `by_site` gives them, indexed by the name


def training_sizes(cell: Cell) -> dict[str, int]:
    """Read each client's number of training rows, by its name. It is empty if the file is gone."""
    (runs,) = comparable_runs(cell)
    privacy = read_artifact(cell.store, runs[0], "privacy.json")
    clients = enumerate(privacy["clients"] if privacy else ())
    return {client.get("name", str(number)): client["rows"] for number, client in clients}


def read_clients(cell: Cell) -> ClientData | None:
    """Read a cell's clients from its artifacts, or return None if those are gone."""
    if not (sizes := training_sizes(cell)):
        return None
    (runs,) = comparable_runs(cell)
    clients = pd.DataFrame({"name": sizes.keys(), "rows": sizes.values()})
    counts = None
    if cell["dataset.log_counts"]:
        counts = read_artifact(cell.store, runs[0], "clients.parquet")
    sites = read_sites(cell, runs, "client", only=())
    return ClientData(clients, counts, sites.table if sites else None)
