"""A finished run's stored model."""

import json
from typing import Any

import numpy as np

from fl_dp.errors import FlDpError
from fl_dp.tracking.store import MODEL_FORMAT, Store, check_format


def read_model(store: Store, run: str) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Its description, and its weights by name."""
    store.require_file()
    if (status := store.run(run).status) != "FINISHED":
        raise FlDpError(f"The run {run} has no model; its status is {status}.")
    with store.artifact(run, "model") as folder, np.load(folder / "weights.npz") as arrays:
        stored, state = json.loads((folder / "model.json").read_bytes()), dict(arrays)
    check_format(stored["format"], f"The model of run {run}", MODEL_FORMAT)
    return stored, state
