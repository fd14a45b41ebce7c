"""The formats of what is stored, and the upgrade of older ones. Nothing else knows of those.

Format 1 grew between the commits b20e0ed and 8306eec, only by gaining settings, files and keys.
Each function here gives what today's code would have stored for the same run.
"""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import yaml

from fl_dp.accounting.budget import Privacy
from fl_dp.data.encoding.schema import Schema
from fl_dp.data.splitting.validation import Validation
from fl_dp.errors import FlDpError
from fl_dp.federated.algorithm import Algorithm
from fl_dp.federated.training import Training
from fl_dp.methods.f1_threshold import F1Threshold
from fl_dp.models.dense import Mlp
from fl_dp.tracking.params import LONGEST_PARAM, abridged, flatten, neutral_values, spell
from fl_dp.tracking.runs import StoredRun
from fl_dp.tracking.store import Store

FORMAT = 1  # of runs, artifacts and checkpoints
# A model is marked with the first format that can hold it. 2 has thresholds, tanh and arrays. 3 has
# tasks, bands of groups, and the recalibration of a user's module. 4 has curves and encoders.
MODEL_FORMAT = 4


def _neutral(section: str, *kinds: type) -> dict[str, str]:
    return {f"{section}.{k}": spell(v) for kind in kinds for k, v in neutral_values(kind).items()}


# Settings that some stored runs lack, at the values that those behaved as. At these values they
# are no part of a job's id, so that a new setting does not run finished jobs again.
_NEUTRAL = {"decision": "argmax", "metrics": "standard", "tune": "none", "constraint": "none"}
_NEUTRAL |= _neutral("training", Training) | _neutral("dataset", Validation, Schema)
_NEUTRAL |= _neutral("algorithm", Algorithm) | _neutral("privacy", Privacy)
_NEUTRAL |= {"privacy.budgets": "null", "calibration": "none", "encoder": "auto"}
_NEUTRAL_BY_AUDIT = {"canary": {"audit.bound": "generic"}, "membership": {"audit.shadows": "0"}}


def check_format(version: object, what: str, newest: int = FORMAT) -> None:
    if int(str(version)) > newest:
        raise FlDpError(
            f"{what} has format {version}, from a later fl_dp. Upgrade fl_dp to open it."
        )


def neutral_params(params: dict[str, str], unit: str = "record") -> dict[str, str]:
    """The later settings that a job with these params has, at their neutral values. Up to 8306eec,
    the server was trusted wherever ε protected whole clients, and nowhere else."""
    found = _NEUTRAL | _NEUTRAL_BY_AUDIT.get(params.get("audit", ""), {})
    found |= {"trust": "server" if unit == "client" else "local"}
    if params.get("decision") == "f1":
        found |= _neutral("decision", F1Threshold)
    if "model.hidden" in params and params.get("model") != "custom":
        found |= _neutral("model", Mlp)
    return found


def is_from_b20e0ed(run: StoredRun) -> bool:
    return bool(run.params) and "decision" not in run.params


def has_own_predictions(run: StoredRun) -> bool:
    """Up to 8306eec, which logged no traffic, algorithm=local stored one client's for all rows."""
    return run.params["algorithm"] != "local" or "communication/bytes" in run.metrics


def upgraded_run(run: StoredRun) -> StoredRun:
    check_format(run.tags["format"], f"The run {run.id}")
    tags = run.tags
    if tags.get("privacy.guarantee") == "proved" and "dataset.split" not in run.params:
        tags = tags | {"privacy.guarantee": "simulated"}
    params = neutral_params(run.params, tags.get("privacy.unit", "")) | run.params
    return replace(run, params=params, tags={"privacy.trust": params["trust"]} | tags)


def with_uncut_params(store: Store, run: StoredRun) -> StoredRun:
    """Up to 8306eec, MLflow cut a long param. A finished run's config.yaml has all of it."""
    cut = [key for key, text in run.params.items() if len(text) == LONGEST_PARAM]
    if cut and run.finished:
        with suppress(FlDpError), store.artifact(run.id, "config.yaml") as file:
            whole = flatten(yaml.safe_load(file.read_bytes()))
            return replace(run, params=run.params | {key: abridged(whole[key]) for key in cut})
    return run


def _as_simulated(privacy: dict[str, Any]) -> dict[str, Any]:
    """Up to 8306eec, a run was marked `proved` whatever its seed and its split."""
    return privacy | ({"guarantee": "simulated"} if privacy["guarantee"] == "proved" else {})


def upgraded_privacy(report: dict[str, Any]) -> dict[str, Any]:
    """A run's privacy.json. Up to 8306eec it had no ledger, and only `client_level` trusted the
    server."""
    if "ledger" in report:
        return report
    delta = max(client["delta"] or 0 for client in report["clients"])
    training = {
        "purposes": ["training"],
        "rows": "training",
        "epsilon": report["epsilon"],
        "delta": delta,
    }
    fault = "It was stored by an earlier fl_dp, whose split and labels read rows without noise."
    return _as_simulated(report) | {
        "trust": "server" if report["unit"] == "client" else "local",
        "delta": delta,
        "ledger": [training],
        "faults": [fault],
    }


def upgraded_model(stored: dict[str, Any], what: str) -> dict[str, Any]:
    """A run's model.json. The digest that b20e0ed kept of a user's module is of another kind."""
    check_format(stored["format"], what, MODEL_FORMAT)
    if "privacy" not in stored:
        stored["model"].pop("digest", None)
    elif "trust" not in stored["privacy"]:
        stored["privacy"] = _as_simulated(stored["privacy"])
    return stored


def upgraded_memory(key: str) -> str:
    """An array's name in a checkpoint. b20e0ed kept one memory for all parts."""
    moved = {"memory/shares": "aggregator/shares", "memory/canaries": "audit/canaries"}
    return moved.get(key, key)
