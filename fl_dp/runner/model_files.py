"""The `model` folder of a finished run: what it holds, how it is written, and how it is read.

| File | Holds |
|---|---|
| model.json | All but the arrays: the model's kind, task, encoding, decision, privacy and card |
| weights.npz | The arrays of the shared model |
| clients.npz | The same arrays with a first axis of clients, if each has a model of its own |
| module.pkl | A user's module that came as an instance, and so has no name to be imported by |

`tracking.models` finds these files, and upgrades those of earlier releases.
"""

import json
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fl_dp.config.composing.construct import construct, locate
from fl_dp.data.encoding.features import Encoding
from fl_dp.data.groups import Groups
from fl_dp.data.reading import cells
from fl_dp.models.fitted import Fitted, FittedModule, FittedNetwork, Head
from fl_dp.models.interface import shape_of
from fl_dp.models.losses import HINGE, Loss
from fl_dp.models.trees import FittedTrees
from fl_dp.tasks.classification import Classification
from fl_dp.tasks.task import Task
from fl_dp.tracking.formats import FORMAT
from fl_dp.tracking.models import Stored
from fl_dp.tracking.params import neutral_values, plain


class ClientModels(NamedTuple):
    """The models that the clients keep for themselves. They differ only in their arrays."""

    names: list[str]
    models: list[Fitted]
    private: bool  # whether the run's ε covers them


@dataclass(frozen=True, eq=False)
class StoredModel:
    """A fitted model, with all that is needed to take it from raw rows to predictions."""

    fitted: Fitted  # its scores are those after the task's link and any recalibration
    task: Task
    encoding: Encoding
    classes: tuple[str, ...]
    target: str | None
    decision: dict[str, float]  # what the run's `decision` chose, such as a threshold
    groups: Groups | None  # only if the decision has thresholds by group
    privacy: dict[str, Any]
    digest: str = ""  # of a user's module as it was trained, by which a later change is noticed
    card: dict[str, Any] = field(default_factory=dict)  # as `runner.card` makes it

    @property
    def loss(self) -> Loss:
        """The loss that gives the scores their meaning. Only `model=svm` replaces the task's."""
        if isinstance(self.fitted, FittedNetwork) and self.fitted.network.loss == HINGE:
            return HINGE
        return self.task.loss

    def save(self, folder: Path, clients: ClientModels | None = None) -> None:
        """Make the folder and write the model's files, with any models of the clients' own."""
        folder.mkdir()
        description, arrays = self.fitted.export()
        _write_arrays(folder / "weights.npz", arrays)
        content = self._content(description)
        if clients:
            content["clients"] = _write_clients(folder / "clients.npz", clients)
        content["format"] = _first_format(content, self.encoding)
        if pickled := content["model"].pop("pickled", None):
            (folder / "module.pkl").write_bytes(pickled)
        write_json(folder / "model.json", content)

    def _content(self, description: dict[str, Any]) -> dict[str, Any]:
        """Make the content of model.json. A key that would be empty is left out."""
        content: dict[str, Any] = {
            "model": description | ({"digest": self.digest} if self.digest else {}),
            "classes": self.classes,
            "encoding": self.encoding.to_json(),
            "target": self.target,
            "privacy": self.privacy,
        }
        if self.fitted.head:
            content["head"] = self.fitted.head._asdict()
        if self.card:
            content["card"] = self.card
        if self.decision:
            content["decision"] = self.decision
        if self.groups:
            content["groups"] = {"columns": self.groups.columns, "names": self.groups.names}
            if self.groups.bands:
                content["groups"]["bands"] = self.groups.bands
        if (kind := type(self.task)) is not Classification:
            name = f"{kind.__module__}.{kind.__qualname__}"
            neutral = neutral_values(kind).items()  # which earlier releases would not know
            settings = dict(item for item in plain(self.task).items() if item not in neutral)
            content["task"] = {"_target_": name, **settings}
        return content

    @classmethod
    def load(cls, stored: Stored, substitute: Any = None) -> "StoredModel":
        """Make the model again from its files' content, as `tracking.models` reads it.

        A user's task and module are imported by the names that were stored. `substitute` is a class
        or an instance to use in place of that module.
        """
        content, arrays = stored
        description, encoding = content["model"], Encoding.from_json(content["encoding"])
        task: Task = Classification()
        if "task" in content:
            task = construct(locate("dataset.task", content["task"]["_target_"]), content["task"])

        fitted: Fitted
        if "sizes" in description:
            fitted = FittedNetwork.from_export(description, arrays)
        elif "trees" in description:
            fitted = FittedTrees.from_export(description, arrays)
        else:
            fitted = _users_module(stored, encoding, substitute)
        if "head" in content:
            fitted = fitted.with_head(Head(**content["head"]))

        return cls(
            fitted=fitted,
            task=task,
            encoding=encoding,
            classes=tuple(content["classes"]),
            target=content.get("target"),
            decision=content.get("decision", {}),
            groups=Groups(**content["groups"]) if "groups" in content else None,
            privacy=content.get("privacy", {}),
            digest=description.get("digest", ""),
            card=content.get("card", {}),
        )


def _users_module(stored: Stored, encoding: Encoding, substitute: Any) -> FittedModule:
    """Load a user's module without its head, and warn if its class has changed since training."""
    from fl_dp.config.stored_model import custom_of, module_of, outputs_of

    content, state = stored
    description = content["model"]
    without_head = {key: value for key, value in content.items() if key != "head"}
    build = partial(module_of, without_head, state, substitute)
    build()  # so that a class that no longer fits is refused on loading, and not on first use

    custom = custom_of(description, substitute)
    comparable = "digest" in description and "instance" not in custom.target.split()
    if comparable and description["digest"] != custom.digest(encoding.inputs, outputs_of(content)):
        warnings.warn(f"{custom.target} has changed since this run trained it.", stacklevel=4)
    return FittedModule(description, state, shape_of(encoding.inputs), build)


def _first_format(content: dict[str, Any], encoding: Encoding) -> int:
    """Find the first format that can hold a model, so that earlier releases open what they can."""
    description = content["model"]
    if content.get("task", {}).keys() & {"competing", "origin"}:
        return 6
    if "base" in description or any(
        "version" in embedding.encoder for embedding in encoding.embeddings
    ):
        return 6
    if "trees" in description or cells.has_ranges(encoding.missing):
        return 5
    if encoding.is_expanded:
        return 4
    if "head" in content or "task" in content or "bands" in content.get("groups", ()):
        return 3
    if "decision" in content or encoding.block or description.keys() & {"pickled", "activation"}:
        return 2
    return 1


def _write_clients(path: Path, clients: ClientModels) -> dict[str, Any]:
    """Write the clients' arrays, and return what model.json says of their models."""
    exported = [model.export()[1] for model in clients.models]
    stacked = {name: np.stack([arrays[name] for arrays in exported]) for name in exported[0]}
    _write_arrays(path, stacked)
    head = clients.models[0].head
    return {
        "names": clients.names,
        "head": head._asdict() if head else {},
        "private": clients.private,
    }


def _write_arrays(path: Path, arrays: Mapping[str, Any]) -> None:
    np.savez(path, **arrays)


def write_json(path: Path, content: dict[str, Any]) -> None:
    """Write an artifact as JSON, marked with the runs' format unless it names its own."""
    text = json.dumps({"format": FORMAT, **content}, indent=1, ensure_ascii=False)
    path.write_text(text, encoding="utf-8")
