"""A finished run's stored model."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np

from fl_dp.data.reading import cells
from fl_dp.errors import FlDpError, require
from fl_dp.tracking.formats import upgraded_model, upgraded_privacy
from fl_dp.tracking.store import Store

Stored = tuple[dict[str, Any], dict[str, np.ndarray]]  # its description, and its weights by name
WITHOUT_DP = {"epsilon": None, "delta": 0.0, "guarantee": "none"}


def brief_privacy(report: dict[str, Any]) -> dict[str, Any]:
    """What a model keeps of privacy.json."""
    return {key: report[key] for key in ("epsilon", "delta", "unit", "trust", "guarantee", "noise")}


def read_privacy(store: Store, run: str) -> dict[str, Any]:
    with store.artifact(run, "privacy.json") as file:
        return upgraded_privacy(json.loads(file.read_bytes()))


def read_model(store: Store, run: str, client: object = None) -> Stored:
    store.require_file()
    if (status := store.run(run).status) != "FINISHED":
        raise FlDpError(f"The run {run} has no model; its status is {status}.")
    with store.artifact(run, "model") as folder:
        stored, state = read_folder(folder, client)
    if "privacy" not in stored:
        with suppress(FlDpError):
            stored["privacy"] = brief_privacy(read_privacy(store, run))
    return stored, state


def read_folder(folder: Path, client: object = None) -> Stored:
    """A run's `model` folder, or the folder of its artifacts. `client` picks that one's own."""
    folder = folder / "model" if (folder / "model").is_dir() else folder
    try:
        with np.load(folder / "weights.npz") as arrays:
            stored, state = json.loads((folder / "model.json").read_bytes()), dict(arrays)
    except (OSError, ValueError, BadZipFile, EOFError) as error:
        raise FlDpError(
            f"{folder} holds no model, which is a run's model.json and weights.npz: {error}"
        ) from error
    state.pop("allow_pickle", None)  # NumPy 2.0 and 2.1 stored that argument as an array
    stored = upgraded_model(stored, f"The model in {folder}")
    if reference := stored["model"].get("reference"):
        raise FlDpError(f"That run's {reference} are only a reference, and it keeps no model.")
    if (folder / "module.pkl").exists():
        stored["model"]["pickled"] = (folder / "module.pkl").read_bytes()
    if "privacy" not in stored and (report := folder.parent / "privacy.json").exists():
        stored["privacy"] = brief_privacy(upgraded_privacy(json.loads(report.read_bytes())))
    return (stored, state) if client is None else _of_client(folder, stored, client)


def _of_client(folder: Path, stored: dict[str, Any], client: object) -> Stored:
    advice = "this run stored no model for each client. algorithm=local, mr_mtl and finetune do."
    require("clients" in stored, "client", client, advice)
    own = stored["clients"]
    place = own["names"].index(cells.find(client, own["names"], "client", "client"))
    with np.load(folder / "clients.npz") as arrays:
        state = {name: array[place] for name, array in arrays.items()}
    stored = {key: value for key, value in stored.items() if key != "head"}
    if not own["private"]:
        stored["privacy"] |= WITHOUT_DP
    return stored | ({"head": own["head"]} if own["head"] else {}), state
