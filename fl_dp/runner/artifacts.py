"""The files that a finished run keeps."""

import math
from pathlib import Path
from typing import Any, NamedTuple, get_args

import numpy as np
import pandas as pd
import yaml

from fl_dp.accounting.entry import Entry, Observer
from fl_dp.accounting.ledger import Ledger
from fl_dp.data.labels import spellings
from fl_dp.evaluation.sites import by_site
from fl_dp.federated.owners import training_owners
from fl_dp.federated.run import Models, Run
from fl_dp.federated.scoring import chosen_in
from fl_dp.runner.model_files import write_json, write_model
from fl_dp.runner.spec import JobSpec
from fl_dp.streams import Secret
from fl_dp.tracking.models import brief_privacy

_MOST_CLIENTS_IN_METRICS = 50
_NO_METRICS = ["rows", "events", "judged", "predicted", "observed"]


class Final(NamedTuple):
    models: Models
    predictions: np.ndarray | None  # for the held-out rows, unless real sites keep those
    columns: dict[str, np.ndarray]  # what the task says of them besides


def write_artifacts(folder: Path, spec: JobSpec, run: Run, final: Final) -> dict[str, float]:
    """It returns the clients' metrics, if they are few enough to be logged as well."""
    settings = spec.settings
    named = _names_sites(run, settings["dataset"]["log_counts"])
    privacy = privacy_report(run, named) | {
        "guarantee": spec.tags["privacy.guarantee"],
        "faults": spec.faults,
        "own_code": spec.own_code,
    }
    if embeddings := run.data.encoding.embeddings:
        privacy["encoders"] = list(dict.fromkeys(each.encoder_name for each in embeddings))
    settings = settings | {g: settings[g] | {"_target_": name} for g, name in spec.targets.items()}
    schema = {"source": settings["dataset"]["schema"]} | _spent(run.plan.ledger.find("schema"))
    config = yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)
    (folder / "config.yaml").write_text(config, encoding="utf-8")
    write_json(folder / "privacy.json", privacy | {"schema": schema})
    names = _client_names(run, named)
    write_model(
        folder / "model", run, final.models, names, spec.model_digest, brief_privacy(privacy)
    )
    if final.predictions is None:
        return {}
    table = _predictions(run, final, named)
    table.to_parquet(folder / "predictions.parquet")
    if settings["dataset"]["log_counts"]:
        _client_counts(run).to_parquet(folder / "clients.parquet")
    if len(names) == 1 or "score" not in table:
        return {}
    horizon = getattr(run.job.task, "horizons", [None])[-1]
    scored = by_site(table, "client", run.state.history[-1], horizon)
    scored.to_parquet(folder / "client_metrics.parquet")
    if len(names) > _MOST_CLIENTS_IN_METRICS:
        return {}
    found = scored.drop(columns=_NO_METRICS, errors="ignore").stack().dropna()
    return {
        f"clients/{m.replace('/', '_')}/{c}": value for (c, m), value in found.to_dict().items()
    }


def _predictions(run: Run, final: Final, named: bool) -> pd.DataFrame:
    data, rows = run.source, run.source.held_out
    groups = np.array([*data.groups, None], object)[rows.groups]
    table: dict[str, Any] = {"label": rows.labels, "prediction": final.predictions}
    table["group"] = pd.array(groups, "str")
    table |= final.columns | run.job.task.truth(rows.targets(len(data.classes)))
    if data.held_out_rows is not None:
        table["row"] = data.held_out_rows
    clients = np.array([*_client_names(run, named), None], object)
    table["client"] = pd.array(clients[run.owners[: len(rows)]], "str")
    if data.client_column and (data.kept_whole or data.folds is not None):
        sites = spellings(data.held_out_cells[data.client_column], []).replace("", "(missing)")
        table["site"] = pd.array(sites if named else pd.factorize(sites)[0].astype(str), "str")
    if data.folds is not None:
        table["fold"] = data.folds
    return pd.DataFrame(table)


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


def _names_sites(run: Run, log_counts: bool) -> bool:
    """Where ε protects whole clients, their names may be people's, and numbers stand for them. So
    they do in such a job's baselines, which hold out whole clients too."""
    return run.job.mechanism.unit != "client" and (log_counts or not run.source.kept_whole)


def _client_names(run: Run, named: bool) -> list[str]:
    count = len(run.plan.sizes)
    return run.job.partition.names(run.source, count) if named else list(map(str, range(count)))


def privacy_report(run: Run, named: bool = True) -> dict[str, Any]:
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
        "clients": [
            {"name": n, **own} for n, own in zip(_client_names(run, named), clients, strict=True)
        ],
        **({"decision": decision} if run.rounds_done and chosen_in(run.state.history[-1]) else {}),
    }


def _client_counts(run: Run) -> pd.DataFrame:
    data = run.source
    groups = [*data.groups, "(other)"] if data.groups else ["all"]
    shape = len(run.plan.sizes), len(data.classes), len(groups)
    cells = data.train.labels * len(groups) + data.train.groups % len(groups)
    weights = np.ones(len(cells), int) if data.train.blank is None else 1 * ~data.train.blank
    owners = training_owners(run.dealt, len(cells))
    used = np.concatenate([client.rows[: client.size] for client in run.clients])
    places = owners[used] * shape[1] * shape[2] + cells[used]
    counts = np.bincount(places, weights[used], math.prod(shape)).astype(int)
    index = pd.MultiIndex.from_product(
        [range(shape[0]), data.classes, groups], names=["client", "label", "group"]
    )
    table = pd.DataFrame({"rows": counts}, index).query("rows > 0").reset_index()
    return table.assign(name=np.array(run.job.partition.names(data, shape[0]))[table["client"]])
