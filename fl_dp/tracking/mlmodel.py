"""The `MLmodel` file, by which MLflow loads, registers and serves a run's `model` folder.

The file is written directly, since MLflow's `log_model` takes longer than a small job trains. It
repeats only what model.json holds, and names no environment to install: `fl_dp.pyfunc` loads the
folder wherever fl_dp is installed.
"""

import json
import platform
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from fl_dp.data.encoding.features import Encoding
from fl_dp.tracking.origin import CODE

STORED_CODE = "stored_code"  # the key of `model_config` that lets the folder's own code run
CHECK = "check"  # and the one that, set to false, lets rows be scored that do not fit the model

_BUILT_IN = "fl_dp."  # how the names of its own classes begin
_DUMPER = getattr(yaml, "CSafeDumper", yaml.SafeDumper)
_PARAMS = [
    {"name": "method", "type": "string", "default": "predict", "shape": None},
    {"name": "seed", "type": "long", "default": None, "shape": None},
]
_WHY_NOT_PRIVATE = {
    "simulated": "It is a simulation: its noise is seeded, or it read rows without noise.",
    "nominal": "Its mechanism does not give the stated epsilon.",
    "none": "It was trained without differential privacy.",
}


def write_mlmodel(artifacts: Path, failed_audit: bool) -> None:
    """Describe the `model` folder among a run's artifacts to MLflow.

    MLflow fetches that folder alone, so it gets a copy of the user's modules if it needs them.
    """
    folder = artifacts / "model"
    stored = json.loads((folder / "model.json").read_bytes())
    if _needs_users_code(stored) and (artifacts / CODE).is_dir():
        shutil.copytree(artifacts / CODE, folder / CODE)
    output = {"name": "prediction", "type": _prediction_type(stored), "required": True}
    content = {
        "artifact_path": folder.name,
        "flavors": {
            "python_function": {
                "loader_module": "fl_dp.pyfunc",
                "python_version": platform.python_version(),
                "config": {STORED_CODE: False, CHECK: True},
            }
        },
        "signature": {
            "inputs": json.dumps(_inputs(stored)),
            "outputs": json.dumps([output]),
            "params": json.dumps(_PARAMS),
        },
        "metadata": _metadata(stored, failed_audit),
    }
    text = yaml.dump(content, Dumper=_DUMPER, sort_keys=False)
    (folder / "MLmodel").write_text(text, encoding="utf-8")


def _needs_users_code(stored: dict[str, Any]) -> bool:
    """Say whether loading a model imports a module or a task that is not fl_dp's."""
    names = stored["model"].get("target"), stored.get("task", {}).get("_target_")
    return any(name and not name.startswith(_BUILT_IN) for name in names)


def _prediction_type(stored: dict[str, Any]) -> str:
    """Name the type of a prediction: a class's name, a number, or whatever a user's task gives."""
    if "task" not in stored:
        return "string"
    return "double" if stored["task"]["_target_"].startswith(_BUILT_IN) else "any"


def _inputs(stored: dict[str, Any]) -> list[dict[str, Any]]:
    """List the signature's inputs: a table's columns, or an array and any arrays of groups.

    A column's type is `any`. A raw cell may be 36, 36.0, "36" or missing, and with a stricter type
    MLflow would refuse most of these before fl_dp could read them.
    """
    encoding = Encoding.from_json(stored["encoding"])
    group_columns = stored.get("groups", {}).get("columns", ())
    if not encoding.block:
        columns = dict.fromkeys([*encoding.columns, *group_columns])
        return [{"name": column, "type": "any", "required": True} for column in columns]
    inputs = _tensor("float32", encoding.block.shape)
    if not group_columns:
        return [inputs]
    groups = [{"name": column, **_tensor("object", ())} for column in group_columns]
    return [{"name": "inputs", **inputs}, *groups]


def _tensor(dtype: str, row_shape: Sequence[int]) -> dict[str, Any]:
    return {"type": "tensor", "tensor-spec": {"dtype": dtype, "shape": [-1, *row_shape]}}


def _metadata(stored: dict[str, Any], failed_audit: bool) -> dict[str, Any]:
    """Say whether the folder is private and why not, beside the model's ε, δ and guarantee."""
    privacy, reasons = stored["privacy"], []
    if privacy["guarantee"] != "proved":
        reasons.append(_WHY_NOT_PRIVATE[privacy["guarantee"]])
    if failed_audit:
        reasons.append("It failed its audit.")
    if "clients" in stored and not stored["clients"]["private"]:
        reasons.append("No epsilon covers the clients' own models, which are in clients.npz.")
    note = "The noise was secret. `fl-dp export` writes this model with its privacy statement."
    if reasons:
        note = " ".join(["NOT PRIVATE.", *reasons, "To hand a model over, use `fl-dp export`."])
    return {"private": not reasons, "note": note, **privacy}
