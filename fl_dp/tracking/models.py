"""Reading a finished run's stored model and its privacy report."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np

from fl_dp.data.reading import cells
from fl_dp.errors import FlDpError, require
from fl_dp.tracking.formats import (
    PRIVACY_REVISION,
    upgraded_model,
    upgraded_privacy,
    upgraded_weights,
)
from fl_dp.tracking.runs import StoredRun
from fl_dp.tracking.store import Store

Stored = tuple[dict[str, Any], dict[str, np.ndarray]]  # its description, and its weights by name
EFFECTS = "effects.csv"  # the artifact of a run that estimated effects
WITHOUT_DP = {"epsilon": None, "delta": 0.0, "guarantee": "none"}


def brief_privacy(report: dict[str, Any]) -> dict[str, Any]:
    """Return what a new model.json keeps of its run's privacy.json."""
    return _headline(report) | {"revision": PRIVACY_REVISION}


def _headline(report: dict[str, Any]) -> dict[str, Any]:
    return {key: report[key] for key in ("epsilon", "delta", "unit", "trust", "guarantee", "noise")}


def read_privacy(store: Store, run_id: str) -> dict[str, Any]:
    """Read a finished run's privacy.json."""
    with store.artifact(run_id, "privacy.json") as file:
        return upgraded_privacy(json.loads(file.read_bytes()), store.run(run_id))


def read_effects(store: Store, run: StoredRun) -> bytes | None:
    """Read a finished run's effects.csv, or return None if it stored none."""
    if not store.has_artifact(run.id, EFFECTS):
        return None
    with store.artifact(run.id, EFFECTS) as file:
        return file.read_bytes()


def read_model(store: Store, run_id: str, client: object = None) -> Stored:
    """Read a finished run's shared model, or the own model of the client that `client` names."""
    store.require_file()
    run = store.run(run_id)
    if "describe" in run.params:
        raise FlDpError(f"The run {run_id} describes a cohort, and has no model.")
    if not run.finished:
        raise FlDpError(f"The run {run_id} has no model; its status is {run.status}.")
    with store.artifact(run_id, "model") as folder:
        stored, state = read_folder(folder, client, run)
    if "privacy" not in stored:
        with suppress(FlDpError):
            stored["privacy"] = _headline(read_privacy(store, run_id))
    return stored, state


def read_folder(folder: Path, client: object = None, run: StoredRun | None = None) -> Stored:
    """Read a model from a run's `model` folder, or from the folder of all its artifacts.

    `client` picks that client's own model. `run` is the model's run, where its store is at hand.
    """
    if (folder / "model").is_dir():
        folder = folder / "model"
    try:
        with np.load(folder / "weights.npz") as arrays:
            state = upgraded_weights(arrays)
        stored = json.loads((folder / "model.json").read_bytes())
    except (OSError, ValueError, BadZipFile, EOFError) as error:
        raise FlDpError(
            f"{folder} holds no model, which is a run's model.json and weights.npz: {error}"
        ) from error
    stored = upgraded_model(stored, folder, run)
    if reference := stored["model"].get("reference"):
        raise FlDpError(f"That run's {reference} are only a reference, and it keeps no model.")
    if (folder / "module.pkl").exists():
        stored["model"]["pickled"] = (folder / "module.pkl").read_bytes()
    if "privacy" not in stored and (report := folder.parent / "privacy.json").exists():
        stored["privacy"] = _headline(upgraded_privacy(json.loads(report.read_bytes())))
    return (stored, state) if client is None else _model_of_client(folder, stored, client)


def _model_of_client(folder: Path, stored: dict[str, Any], client: object) -> Stored:
    advice = "this run stored no model for each client. algorithm=local, mr_mtl and finetune do."
    require("clients" in stored, "client", client, advice)
    clients = stored["clients"]
    index = clients["names"].index(cells.find(client, clients["names"], "client", "client"))
    with np.load(folder / "clients.npz") as arrays:
        state = {name: array[index] for name, array in arrays.items()}
    stored = {key: value for key, value in stored.items() if key != "head"}
    if "card" in stored:  # whose scores are those of the shared model
        stored["card"] = {key: value for key, value in stored["card"].items() if key != "scores"}
    if clients["head"]:
        stored["head"] = clients["head"]
    if not clients["private"]:
        stored["privacy"] |= WITHOUT_DP
    return stored, state
