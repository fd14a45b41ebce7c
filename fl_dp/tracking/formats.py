"""The formats of what is stored, and the upgrade of older ones. No other module knows a release.

The releases so far are the commits b20e0ed, 8306eec and 625961c. All wrote format 1, which grew
only by gaining settings, files and keys. An upgrade returns what today's code would have stored for
the same run, and never changes the store. Where a release called a run `proved` that was not, the
upgrade calls it `simulated` and says why.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from fl_dp.accounting.budget import Privacy
from fl_dp.data.encoding.encoder_settings import Encoder
from fl_dp.data.encoding.schema import Schema
from fl_dp.data.splitting.validation import Validation
from fl_dp.errors import FlDpError
from fl_dp.federated.algorithm import Algorithm
from fl_dp.federated.training import Training
from fl_dp.methods.bands import WithBands
from fl_dp.methods.f1_threshold import F1Threshold
from fl_dp.models.additive import Additive
from fl_dp.models.dense import Mlp
from fl_dp.tracking.checkpoints import saved_attempt
from fl_dp.tracking.params import LONGEST_PARAM, abridged, flatten, neutral_values, spell
from fl_dp.tracking.runs import ATTEMPT_TAG, GUARANTEE_TAG, JOB_TAG, REVISION_TAG, StoredRun
from fl_dp.tracking.store import Store

FORMAT = 1  # of runs, artifacts and checkpoints
# A model is marked with the first format that can hold it. 2 has thresholds, tanh and arrays. 3 has
# tasks, bands of groups, and the recalibration of a user's module. 4 has curves and encoders. 5 has
# boosted trees, and ranges of missing values. 6 has competing events, late entry, encoders with a
# version and a probe, and the fingerprints of a frozen base that is not stored.
MODEL_FORMAT = 6
# The revision of the privacy rules that a run and its model were made under. It is no part of a
# job's id. What was stored up to 625961c has no such mark.
PRIVACY_REVISION = 2

_UNPROTECTED_SPLIT = (
    "It was stored by an earlier fl_dp, whose split and labels read rows without noise."
)
_SHARED_CENTRE_NOISE = (
    "It was stored by an earlier fl_dp, in which two runs with different encoder settings could "
    "share the noise of an encoded column's centre."
)
_VISIBLE_BLANKS = (
    "It was stored by an earlier fl_dp, whose mechanism=input did not hide which rows are blank."
)


def _neutral_params_of(section: str, *kinds: type) -> dict[str, str]:
    return {
        f"{section}.{name}": spell(value)
        for kind in kinds
        for name, value in neutral_values(kind).items()
    }


# Settings that some stored runs lack, at the values that those runs behaved as. At these values
# they are no part of a job's id, so that a new setting does not run finished jobs again.
_NEUTRAL = {
    "decision": "argmax",
    "metrics": "standard",
    "tune": "none",
    "constraint": "none",
    **_neutral_params_of("training", Training),
    **_neutral_params_of("dataset", Validation, Schema),
    **_neutral_params_of("algorithm", Algorithm),
    **_neutral_params_of("privacy", Privacy),
    "privacy.budgets": "null",
    "calibration": "none",
    "encoder": "auto",
}
_NEUTRAL_BY_AUDIT = {"canary": {"audit.bound": "generic"}, "membership": {"audit.shadows": "0"}}


def check_format(version: object, what: str, newest: int = FORMAT) -> None:
    """Refuse what a later fl_dp stored. `what` names it in the error."""
    if int(str(version)) > newest:
        raise FlDpError(
            f"{what} has format {version}, from a later fl_dp. Upgrade fl_dp to open it."
        )


def neutral_params(params: dict[str, str], unit: str = "record") -> dict[str, str]:
    """Return the later settings that a job with these params has, at their neutral values.

    Up to 8306eec, the server was trusted wherever ε protected whole clients, and nowhere else.
    """
    neutral = _NEUTRAL | _NEUTRAL_BY_AUDIT.get(params.get("audit", ""), {})
    neutral["trust"] = "server" if unit == "client" else "local"
    if params.get("decision") == "f1":
        neutral |= _neutral_params_of("decision", F1Threshold)
    if params.get("mechanism") in ("dpsgd", "client_level") or "mechanism.bands" in params:
        neutral |= _neutral_params_of("mechanism", WithBands)
    if "encoder.width" in params:
        neutral |= _neutral_params_of("encoder", Encoder)
    if "model.hidden" in params and params.get("model") != "custom":
        neutral |= _neutral_params_of("model", Mlp)
    if params.get("model") == "additive":
        neutral |= _neutral_params_of("model", Additive)
    return neutral


def has_own_predictions(run: StoredRun) -> bool:
    """Say whether each of a run's stored predictions came from the model that serves its row.

    Up to 8306eec, which logged no traffic, algorithm=local stored one client's for all rows.
    """
    return run.params["algorithm"] != "local" or "communication/bytes" in run.metrics


def _leaks_of_625961c(params: Mapping[str, str]) -> list[str]:
    """Return what that release leaked in a run with these params, as a sentence for each."""
    leaks = []
    if params.get("encoder", "auto") != "auto" and params.get("dataset.schema") == "private":
        leaks.append(_SHARED_CENTRE_NOISE)
    if "mechanism.label_share" in params:  # mechanism=input, under any name
        leaks.append(_VISIBLE_BLANKS)
    return leaks


def _faults_found_since(run: StoredRun) -> list[str]:
    """Return the reasons, unknown when it was stored, why a run cannot be `proved`."""
    if REVISION_TAG in run.tags:
        return []
    if "dataset.split" not in run.params:  # up to 8306eec, whatever the seed and the split
        return [_UNPROTECTED_SPLIT]
    return _leaks_of_625961c(run.params)


def _has_idle_clip_norm(params: Mapping[str, str]) -> bool:
    """Say whether a run clipped nothing, though up to 625961c it would have logged a clip norm."""
    clips_only_with_noise = params.get("mechanism") in ("dpsgd", "dpsgd_flamby", "client_level")
    return clips_only_with_noise and params.get("epsilon") == "inf"


def upgraded_run(run: StoredRun) -> StoredRun:
    """Return a run with the params and tags that it lacks, and the guarantee that it has."""
    check_format(run.tags["format"], f"The run {run.id}")
    params = neutral_params(run.params, run.tags.get("privacy.unit", "")) | run.params
    if REVISION_TAG not in run.tags and _has_idle_clip_norm(params):
        params["privacy.clip_norm"] = "null"
    tags = {"privacy.trust": params["trust"]} | run.tags
    if tags.get(GUARANTEE_TAG) == "proved" and _faults_found_since(run):
        tags[GUARANTEE_TAG] = "simulated"
    return replace(run, params=params, tags=tags)


def has_unfinished_earlier_job(store: Store, params: Mapping[str, str]) -> bool:
    """Say whether the store's experiment has a job that 625961c began, and that can still go on.

    Such a job must keep the schema's noise that it began with, since its checkpoint was trained on
    that encoding. Its run must have all of `params`, spelt as in `Setup.params`, and an intact
    checkpoint. A job that leaked does not count: it has another id today, and never goes on.
    """
    if not any(store.state.glob("*.npz")):
        return False
    wanted = {key: abridged(text) for key, text in params.items()}
    for run in store.runs_so_far():
        if run.finished or JOB_TAG not in run.tags:
            continue
        if REVISION_TAG in run.tags or _faults_found_since(run):
            continue
        matches = upgraded_run(run).params.items() >= wanted.items()
        if matches and saved_attempt(store, run.tags[JOB_TAG]) == run.tags[ATTEMPT_TAG]:
            return True
    return False


def with_uncut_params(store: Store, run: StoredRun) -> StoredRun:
    """Restore a run's long params from its config.yaml. Up to 8306eec, MLflow cut them off."""
    cut = [key for key, text in run.params.items() if len(text) == LONGEST_PARAM]
    if cut and run.finished:
        with suppress(FlDpError), store.artifact(run.id, "config.yaml") as file:
            whole = _params_in(file)
            return replace(run, params=run.params | {key: abridged(whole[key]) for key in cut})
    return run


def _params_in(config: Path) -> dict[str, str]:
    return flatten(yaml.safe_load(config.read_bytes()))


def upgraded_config(settings: dict[str, Any]) -> dict[str, Any]:
    """Return a run's config.yaml with the later settings whose defaults would change its result.

    b20e0ed had no `decision`. It neither averaged models nor coarsened a table's encoding.
    """
    if "decision" in settings:
        return settings
    return settings | {
        "training": settings["training"] | {"average": 0},
        "dataset": settings["dataset"] | {"coarsen": False},
    }


def _as_simulated(privacy: dict[str, Any]) -> dict[str, Any]:
    return privacy | {"guarantee": "simulated"} if privacy["guarantee"] == "proved" else privacy


def upgraded_privacy(report: dict[str, Any], run: StoredRun | None = None) -> dict[str, Any]:
    """Return a run's privacy.json with a ledger, and with the guarantee that the run has.

    `run` is the run as it was stored. Only it tells whether 625961c leaked there.
    """
    if "ledger" not in report:
        return _with_ledger(report)
    faults = _faults_found_since(run) if run else []
    if faults and report["guarantee"] == "proved":
        return _as_simulated(report) | {"faults": [*report["faults"], *faults]}
    return report


def _with_ledger(report: dict[str, Any]) -> dict[str, Any]:
    """Upgrade a report from up to 8306eec, when only `client_level` trusted the server."""
    delta = max(client["delta"] or 0 for client in report["clients"])
    training = {
        "purposes": ["training"],
        "rows": "training",
        "epsilon": report["epsilon"],
        "delta": delta,
    }
    return _as_simulated(report) | {
        "trust": "server" if report["unit"] == "client" else "local",
        "delta": delta,
        "ledger": [training],
        "faults": [_UNPROTECTED_SPLIT],
    }


def upgraded_model(stored: dict[str, Any], folder: Path, run: StoredRun | None) -> dict[str, Any]:
    """Return the model.json of this `model` folder, with the guarantee that the model has.

    `run` is the run as it was stored, or None for a folder that is read without its store.
    """
    check_format(stored["format"], f"The model in {folder}", MODEL_FORMAT)
    if "privacy" not in stored:  # b20e0ed, whose digest of a user's module is of another kind
        stored["model"].pop("digest", None)
        return stored
    privacy = dict(stored["privacy"])
    is_earlier = privacy.pop("revision", None) is None
    if is_earlier and privacy["guarantee"] == "proved" and _has_leaked(stored, folder, run):
        privacy = _as_simulated(privacy)
    return stored | {"privacy": privacy}


def _has_leaked(stored: dict[str, Any], folder: Path, run: StoredRun | None) -> bool:
    """Say whether a model that an earlier release called `proved` is not."""
    if "trust" not in stored["privacy"]:  # up to 8306eec
        return True
    if run:
        return bool(_faults_found_since(run))
    if (config := folder.parent / "config.yaml").exists():
        return bool(_leaks_of_625961c(_params_in(config)))
    # A model alone does not show its mechanism. A declared schema leaves every centre at zero.
    return any(any(column["centre"]) for column in stored["encoding"].get("embeddings", ()))


def upgraded_weights(arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return the arrays of a weights.npz. NumPy 2.0 and 2.1 stored an argument among them."""
    return {name: array for name, array in arrays.items() if name != "allow_pickle"}


def upgraded_memory(key: str) -> str:
    """Return today's name for an array in a checkpoint. b20e0ed kept one memory for all parts."""
    moved = {"memory/shares": "aggregator/shares", "memory/canaries": "audit/canaries"}
    return moved.get(key, key)
