"""The `model` folder of a finished run."""

import json
from pathlib import Path
from typing import Any, cast

import numpy as np

from fl_dp.evaluation.decision import GROUP_RULE
from fl_dp.federated.recalibration import outputs_of
from fl_dp.federated.round import Memory
from fl_dp.federated.run import Models, Run
from fl_dp.federated.scoring import chosen_in
from fl_dp.tasks.classification import Classification
from fl_dp.tasks.task import Task
from fl_dp.tracking.formats import FORMAT, MODEL_FORMAT
from fl_dp.tracking.params import plain


def write_json(path: Path, content: dict[str, Any]) -> None:
    text = json.dumps({"format": FORMAT, **content}, indent=1, ensure_ascii=False)
    path.write_text(text, encoding="utf-8")


def write_model(
    folder: Path, run: Run, models: Models, clients: list[str], digest: str, privacy: dict
) -> None:
    data = run.source
    description, state, head = _exported(run, models.shared, models.fit)
    description |= {"digest": digest} if digest else {}
    folder.mkdir()
    if pickled := description.pop("pickled", None):
        (folder / "module.pkl").write_bytes(pickled)
    np.savez(folder / "weights.npz", **cast(Any, state))
    encoding = run.data.encoding.to_json()
    stored: dict[str, Any] = {"model": description, "classes": data.classes, "encoding": encoding}
    stored |= {"target": data.target, "privacy": privacy} | ({"head": head} if head else {})
    if models.own is not None:
        stored["clients"] = _write_own_models(folder, run, models, clients)
    if chosen := chosen_in(run.state.history[-1]):
        stored |= {"decision": chosen, "format": 2}
    if any(name.startswith(f"{GROUP_RULE[0]}/") for name in chosen):
        stored["groups"] = {"columns": data.protected, "names": data.groups}
        stored["groups"] |= {"bands": data.bands} if data.bands else {}
    if (task := type(run.job.task)) is not Classification:
        stored["task"] = {
            "_target_": f"{task.__module__}.{task.__qualname__}",
            **plain(run.job.task),
        }
    if pickled or "activation" in description or "block" in encoding:
        stored["format"] = 2
    if head or "task" in stored or "bands" in stored.get("groups", ()):
        stored["format"] = 3
    if run.data.encoding.is_expanded or "reference" in description:
        stored["format"] = MODEL_FORMAT
    write_json(folder / "model.json", stored)


def _write_own_models(folder: Path, run: Run, models: Models, names: list[str]) -> dict[str, Any]:
    """clients.npz has the arrays of weights.npz, each with a first axis of clients."""
    each = [_exported(run, weights, models.own_fit) for weights in models.own]
    stacked = {name: np.stack([state[name] for _, state, _ in each]) for name in each[0][1]}
    np.savez(folder / "clients.npz", **cast(Any, stacked))
    return {
        "names": [names[index] for index in np.flatnonzero(run.plan.sizes)],
        "head": each[0][2],
        "private": run.plan.assembly.covers_own_models,
    }


def _exported(
    run: Run, weights: np.ndarray, fit: Memory | None
) -> tuple[dict[str, Any], dict[str, np.ndarray], dict[str, list]]:
    """A model's description and state, and its head unless that is now in its last layer."""
    (description, state), width = run.architecture.export(weights), run.source.width
    if run.data.width > width:  # the inputs that an audit added
        description["sizes"][0], state["0.weight"] = width, state["0.weight"][:, :width]
    head = _head(run, fit)
    if head and "sizes" in description:
        weight, bias = list(state)[-2:]
        matrix, offsets = (np.array(head.pop(part), np.float32) for part in ("matrix", "offsets"))
        state |= {weight: matrix.T @ state[weight], bias: state[bias] @ matrix + offsets}
    return description, state, head


def _head(run: Run, fit: Memory | None) -> dict[str, list]:
    """The task's link and the recalibration, as `scores @ matrix + offsets`; empty without both."""
    task = run.job.task
    if not fit and type(task).link is Task.link:
        return {}
    count = task.outputs(run.source.classes)
    mapped = outputs_of(task, np.eye(count + 1, count), fit)
    return {"matrix": (mapped[:-1] - mapped[-1]).tolist(), "offsets": mapped[-1].tolist()}
