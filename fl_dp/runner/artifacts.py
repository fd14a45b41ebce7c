"""The files that a finished run keeps."""

import json
import math
from pathlib import Path
from typing import Any, NamedTuple, cast, get_args

import numpy as np
import pandas as pd
import yaml

from fl_dp.accounting.entry import Entry, Observer
from fl_dp.accounting.ledger import Ledger
from fl_dp.evaluation.decision import GROUP_RULE
from fl_dp.federated.recalibration import outputs_of
from fl_dp.federated.round import Memory
from fl_dp.federated.run import Run
from fl_dp.federated.scoring import chosen_in
from fl_dp.runner.spec import JobSpec
from fl_dp.streams import Secret
from fl_dp.tasks.classification import Classification
from fl_dp.tasks.task import Task
from fl_dp.tracking.formats import FORMAT, MODEL_FORMAT
from fl_dp.tracking.models import brief_privacy
from fl_dp.tracking.params import plain


class Final(NamedTuple):
    model: np.ndarray
    predictions: np.ndarray  # for the held-out rows
    columns: dict[str, np.ndarray]  # what the task says of them besides
    fit: Memory | None  # the model's recalibration


def write_artifacts(folder: Path, spec: JobSpec, run: Run, final: Final) -> None:
    data, settings, predictions = run.source, spec.settings, final.predictions
    privacy = privacy_report(run) | {
        "guarantee": spec.tags["privacy.guarantee"],
        "faults": spec.faults,
        "own_code": spec.own_code,
    }
    settings = settings | {g: settings[g] | {"_target_": name} for g, name in spec.targets.items()}
    schema = {"source": settings["dataset"]["schema"]} | _spent(run.plan.ledger.find("schema"))
    config = yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)
    (folder / "config.yaml").write_text(config, encoding="utf-8")
    _write_json(folder / "privacy.json", privacy | {"schema": schema})
    groups = np.array([*data.groups, None], object)[data.held_out.groups]
    table: dict[str, Any] = {
        "label": data.held_out.labels,
        "prediction": predictions,
        "group": pd.array(groups, "str"),
    }
    table |= final.columns | run.job.task.truth(data.held_out.targets(len(data.classes)))
    if data.held_out_rows is not None:
        table["row"] = data.held_out_rows
    if run.owners is not None:
        table["client"] = pd.array(np.array([*_client_names(run), None])[run.owners], "str")
    pd.DataFrame(table).to_parquet(folder / "predictions.parquet")
    _write_model(folder / "model", run, final, spec.model_digest, brief_privacy(privacy))
    if settings["dataset"]["log_counts"]:
        _client_counts(run).to_parquet(folder / "clients.parquet")


def _write_json(path: Path, content: dict[str, Any]) -> None:
    text = json.dumps({"format": FORMAT, **content}, indent=1, ensure_ascii=False)
    path.write_text(text, encoding="utf-8")


def _write_model(folder: Path, run: Run, final: Final, digest: str, privacy: dict) -> None:
    data = run.source
    description, state = run.architecture.export(final.model)
    description |= {"digest": digest} if digest else {}
    if run.data.width > data.width:  # the inputs that an audit added
        description["sizes"][0], state["0.weight"] = data.width, state["0.weight"][:, : data.width]
    head = _head(run, final.fit)
    if head and "sizes" in description:
        weight, bias = list(state)[-2:]
        matrix, offsets = (np.array(head.pop(part), np.float32) for part in ("matrix", "offsets"))
        state |= {weight: matrix.T @ state[weight], bias: state[bias] @ matrix + offsets}
    folder.mkdir()
    if pickled := description.pop("pickled", None):
        (folder / "module.pkl").write_bytes(pickled)
    np.savez(folder / "weights.npz", **cast(Any, state))
    encoding = run.data.encoding.to_json()
    stored: dict[str, Any] = {"model": description, "classes": data.classes, "encoding": encoding}
    stored |= {"target": data.target, "privacy": privacy} | ({"head": head} if head else {})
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
        stored["format"] = MODEL_FORMAT
    _write_json(folder / "model.json", stored)


def _head(run: Run, fit: Memory | None) -> dict[str, list]:
    """The task's link and the recalibration, as `scores @ matrix + offsets`; empty without both."""
    task = run.job.task
    if not fit and type(task).link is Task.link:
        return {}
    count = task.outputs(run.source.classes)
    mapped = outputs_of(task, np.eye(count + 1, count), fit)
    return {"matrix": (mapped[:-1] - mapped[-1]).tolist(), "offsets": mapped[-1].tolist()}


def _finite(value: float) -> float | None:
    """JSON has no infinity."""
    return value if math.isfinite(value) else None


def _spent(entry: Entry | None) -> dict[str, Any]:
    return {"epsilon": entry.epsilon, "delta": entry.delta} if entry else {}


def _account(entry: Entry) -> dict[str, Any]:
    return {
        "sample_rate": entry.sample_rate,
        "steps": entry.steps,
        "noise_multiplier": entry.noise_multiplier,
        "epsilon": _finite(entry.epsilon),
        "delta": entry.delta,
        "accountant": entry.accountant,
        **entry.details,
    }


def _by_rows(ledger: Ledger) -> list[dict[str, Any]]:
    """What an outsider is told of each kind of row, and what that spends for the worst client."""
    seen = Ledger(
        tuple(e for e in ledger.entries if e.steps and e.trial is None and "outsider" in e.seen_by)
    )
    return [
        {"rows": rows, "purposes": list(dict.fromkeys(entry.purpose for entry in own.entries))}
        | {"epsilon": _finite(own.epsilon()), "delta": own.delta()}
        for rows in dict.fromkeys(entry.rows for entry in seen.entries)
        for own in [seen.where(rows=rows)]
    ]


def _client_names(run: Run) -> list[str]:
    """Where ε protects whole clients, their names may be people's, and numbers stand for them."""
    count, job = len(run.plan.sizes), run.job
    if job.mechanism.unit == "client" or run.source.kept_whole:
        return list(map(str, range(count)))
    return job.partition.names(run.source, count)


def privacy_report(run: Run) -> dict[str, Any]:
    job, clients = run.job, []
    for each in run.clients:
        ledger = each.ledger
        client = {"rows": each.schedule.rows, **_account(ledger.training)}
        client |= {"epsilon": _finite(ledger.epsilon()), "delta": ledger.delta()}
        for entry in ledger.entries[1:]:
            client[entry.purpose] = _account(entry)
            client["composition"] = "joint" if ledger.training.covers else "sum"
        if each.absent:
            client["rounds"] = [n for n in range(1, job.rounds + 1) if each.joins(n)]
        clients.append(client)
    ledger, shared = run.plan.ledger, {}
    if (sharing := run.plan.with_rows[0].ledger.training.sharing).clients > 1:
        shared["sharing"] = sharing._asdict()
    if run.plan.assembly.steps_together:
        shared["together"] = together = clients.pop()
        spent = {key: together[key] for key in ("epsilon", "delta")}
        clients = [{"rows": size, **spent} for size in run.plan.sizes]
    decision = {"rows": "validation"} | _spent(ledger.find("thresholds"))
    return {
        "unit": run.plan.assembly.unit,
        "guarantee": run.plan.assembly.guarantee,
        "trust": job.trust.name,
        "adjacency": job.mechanism.adjacency,
        "neighbours": job.mechanism.neighbours,
        "noise": "fresh" if job.seed is None else "seeded",
        "cryptographic": isinstance(run.state.seed, Secret),
        "epsilon": _finite(ledger.epsilon()),
        "delta": ledger.delta(),
        "epsilon_against": {each: _finite(ledger.epsilon(each)) for each in get_args(Observer)},
        "ledger": _by_rows(ledger),
        **shared,
        "clients": [{"name": n, **own} for n, own in zip(_client_names(run), clients, strict=True)],
        **({"decision": decision} if run.rounds_done and chosen_in(run.state.history[-1]) else {}),
    }


def _client_counts(run: Run) -> pd.DataFrame:
    data = run.source
    groups = [*data.groups, "(other)"] if data.groups else ["all"]
    shape = len(run.plan.sizes), len(data.classes), len(groups)
    cells = data.train.labels * len(groups) + data.train.groups % len(groups)
    weights = np.ones(len(cells), int) if data.train.blank is None else 1 * ~data.train.blank
    owners = np.empty(len(cells), np.int64)
    owners[np.concatenate(run.dealt)] = np.repeat(range(shape[0]), list(map(len, run.dealt)))
    used = np.concatenate([client.rows[: client.size] for client in run.clients])
    places = owners[used] * shape[1] * shape[2] + cells[used]
    counts = np.bincount(places, weights[used], math.prod(shape)).astype(int)
    index = pd.MultiIndex.from_product(
        [range(shape[0]), data.classes, groups], names=["client", "label", "group"]
    )
    table = pd.DataFrame({"rows": counts}, index).query("rows > 0").reset_index()
    return table.assign(name=np.array(run.job.partition.names(data, shape[0]))[table["client"]])
