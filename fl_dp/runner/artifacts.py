"""The files that a finished run keeps."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, get_args

import numpy as np
import pandas as pd
import yaml

from fl_dp.accounting.entry import Entry, Observer
from fl_dp.accounting.ledger import Ledger
from fl_dp.data.groups import Groups
from fl_dp.data.names import spellings
from fl_dp.evaluation.decision import GROUP_RULE
from fl_dp.evaluation.held_out import HeldOut
from fl_dp.evaluation.metric import recomputable
from fl_dp.evaluation.rows import PredictedRows
from fl_dp.evaluation.sites import DESCRIPTIONS, by_site
from fl_dp.evaluation.stored_metrics import stored_columns
from fl_dp.federated.dealing import training_owners
from fl_dp.federated.run import Models, Run
from fl_dp.federated.scoring import chosen_in
from fl_dp.runner.card import card_of
from fl_dp.runner.model_files import ClientModels, StoredModel, write_json
from fl_dp.runner.spec import JobSpec
from fl_dp.spreadsheet import write_csv
from fl_dp.streams import Secret
from fl_dp.tracking.models import EFFECTS, brief_privacy

_MOST_CLIENTS_IN_METRICS = 50


class Final(NamedTuple):
    """A run's last models, and what they predict."""

    models: Models
    predictions: np.ndarray | None  # for the held-out rows, unless real sites keep those
    columns: dict[str, np.ndarray]  # those of `Task.columns`, for the same rows


def write_artifacts(folder: Path, spec: JobSpec, run: Run, final: Final) -> dict[str, float]:
    """Write a run's files, and return its clients' metrics if they are few enough to be logged."""
    settings = spec.settings
    named = _names_sites(run, settings["dataset"]["log_counts"])
    privacy = privacy_report(run, named) | {
        "guarantee": spec.tags["privacy.guarantee"],
        "faults": spec.faults,
        "own_code": spec.own_code,
    }
    if embeddings := run.data.encoding.embeddings:
        privacy["encoders"] = list(dict.fromkeys(column.encoder_name for column in embeddings))
    settings = settings | {g: settings[g] | {"_target_": name} for g, name in spec.targets.items()}
    of_schema = run.plan.ledger.where(rows="held_out").find("schema")
    schema = {"source": settings["dataset"]["schema"]} | _spent(of_schema)
    config = yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)
    (folder / "config.yaml").write_text(config, encoding="utf-8")
    write_json(folder / "privacy.json", privacy | {"schema": schema})
    names = _client_names(run, named)
    model = _stored_model(run, final.models, brief_privacy(privacy), spec.model_digest)
    model = replace(model, card=card_of(run, final.models, settings["dataset"]))
    model.save(folder / "model", _client_models(run, final.models, names))
    if (effects := run.effects()) is not None:
        write_csv(effects, folder / EFFECTS)
    if final.predictions is None:
        return {}
    if settings["dataset"]["log_counts"]:
        _client_counts(run).to_parquet(folder / "clients.parquet")
    rows = _write_predictions(folder / "predictions.parquet", run, final, named)
    if len(names) == 1 or "score" not in rows.columns:
        return {}
    defined = *run.job.task.metrics, *run.job.metrics.declared
    results = by_site(rows, "client", recomputable(defined, run.state.history[-1], rows))
    results.to_parquet(folder / "client_metrics.parquet")
    return _as_logged(results) if len(names) <= _MOST_CLIENTS_IN_METRICS else {}


def _write_predictions(path: Path, run: Run, final: Final, named: bool) -> PredictedRows:
    """Write the held-out rows' predictions, with what a user's metrics need, and return them."""
    data, task = run.source, run.job.task
    table = _predictions(run, final, named)
    columns = {str(name): values.to_numpy() for name, values in table.items()}
    rows = HeldOut.of(data, data.held_out, task.loss, np.asarray, task).predicted_rows(columns)
    table.assign(**stored_columns(run.job.metrics.computed, rows)).to_parquet(path)
    return rows


def _as_logged(by_client: pd.DataFrame) -> dict[str, float]:
    """Name each defined metric in a table of results by client, as in clients/accuracy/north."""
    values = by_client.drop(columns=list(DESCRIPTIONS), errors="ignore").stack().dropna()
    return {
        f"clients/{metric.replace('/', '_')}/{client}": value
        for (client, metric), value in values.to_dict().items()
    }


def _stored_model(run: Run, models: Models, privacy: dict[str, Any], digest: str) -> StoredModel:
    """Put the run's shared model together with its encoding and its last round's decision."""
    data, decision = run.source, chosen_in(run.state.history[-1])
    by_group = any(name.startswith(f"{GROUP_RULE[0]}/") for name in decision)
    return StoredModel(
        fitted=run.fitted(models.shared, models.fit),
        task=run.job.task,
        encoding=run.data.encoding,
        classes=data.classes,
        target=data.target,
        decision=decision,
        groups=Groups(data.protected, data.groups, data.bands) if by_group else None,
        privacy=privacy,
        digest=digest,
    )


def _client_models(run: Run, models: Models, names: list[str]) -> ClientModels | None:
    """Collect the own model of each client that has rows, if the run trained such models."""
    if models.own is None:
        return None
    return ClientModels(
        names=[names[index] for index in np.flatnonzero(run.plan.sizes)],
        models=[run.fitted(weights, models.own_fit) for weights in models.own],
        private=run.plan.assembly.covers_own_models,
    )


def _predictions(run: Run, final: Final, named: bool) -> pd.DataFrame:
    """Make the table of predictions.parquet, which has a row for each held-out row."""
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
    """Return None for infinity, which JSON lacks."""
    return value if math.isfinite(value) else None


def _spent(entry: Entry | None) -> dict[str, Any]:
    """Return an entry's ε and δ, or nothing if the ledger has no such entry."""
    return {"epsilon": entry.epsilon, "delta": entry.delta} if entry else {}


def _account(entry: Entry) -> dict[str, Any]:
    """Describe a ledger entry fully enough for another accountant to check its ε."""
    return {
        "sample_rate": entry.sample_rate,
        "steps": entry.steps,
        "noise_multiplier": entry.noise_multiplier,
        "epsilon": _finite(entry.epsilon),
        "delta": entry.delta,
        "accountant": entry.accountant,
        **entry.details,
        **_correlation(entry),
    }


def _correlation(entry: Entry) -> dict[str, Any]:
    """Describe how an entry's noise is correlated across steps, or return nothing if it is not."""
    if not (cycle := entry.cycle):
        return {}
    described = {"correlation": repr(cycle.correlation), "groups": cycle.groups}
    return (
        described if entry.stated else described | {"sensitivity": cycle.sensitivity(cycle.steps)}
    )


def _by_rows(ledger: Ledger) -> list[dict[str, Any]]:
    """List what an outsider is told of each kind of row, and what the worst client spends on it."""
    seen = Ledger(
        tuple(e for e in ledger.entries if e.steps and e.trial is None and "outsider" in e.seen_by)
    )
    accounts = []
    for rows in dict.fromkeys(entry.rows for entry in seen.entries):
        of_rows = seen.where(rows=rows)
        purposes = list(dict.fromkeys(entry.purpose for entry in of_rows.entries))
        spent = {"epsilon": _finite(of_rows.epsilon()), "delta": of_rows.delta()}
        accounts.append({"rows": rows, "purposes": purposes, **spent})
    return accounts


def _names_sites(run: Run, log_counts: bool) -> bool:
    """Tell whether the run's files may have the sites' names, or must have numbers for them.

    Where ε protects whole clients, their names may be people's. That also goes for such a job's
    baselines, which hold out whole clients too.
    """
    return run.job.mechanism.unit != "client" and (log_counts or not run.source.kept_whole)


def _client_names(run: Run, named: bool) -> list[str]:
    count = len(run.plan.sizes)
    return run.job.partition.names(run.source, count) if named else list(map(str, range(count)))


def privacy_report(run: Run, named: bool = True) -> dict[str, Any]:
    """Make the content of privacy.json: what the run spent, in all and at each client."""
    job, clients = run.job, []
    for client in run.clients:
        ledger = client.ledger
        account = {"rows": client.schedule.rows, **_account(ledger.training)}
        account |= {"epsilon": _finite(ledger.epsilon()), "delta": ledger.delta()}
        for entry in ledger.entries[1:]:
            account[entry.purpose] = _account(entry)
            account["composition"] = "joint" if ledger.training.covers else "sum"
        if client.absent:
            account["rounds"] = [n for n in range(1, job.rounds + 1) if client.joins(n)]
        clients.append(account)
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
        "epsilon_against": {who: _finite(ledger.epsilon(who)) for who in get_args(Observer)},
        "ledger": _by_rows(ledger),
        "accounts": ledger.accounts_as_json(),
        **shared,
        "clients": [
            {"name": name, **account}
            for name, account in zip(_client_names(run, named), clients, strict=True)
        ],
        **({"decision": decision} if run.rounds_done and chosen_in(run.state.history[-1]) else {}),
    }


def _client_counts(run: Run) -> pd.DataFrame:
    """Count the usable training rows exactly, by client, label and group."""
    data = run.source
    groups = [*data.groups, "(other)"] if data.groups else ["all"]
    shape = len(run.plan.sizes), len(data.classes), len(groups)
    cells = data.train.labels * len(groups) + data.train.groups % len(groups)
    weights = (
        np.ones(len(cells), int) if data.train.blank is None else np.where(data.train.blank, 0, 1)
    )
    owners = training_owners(run.dealt, len(cells))
    used = np.concatenate([client.rows[: client.size] for client in run.simulation])
    places = owners[used] * shape[1] * shape[2] + cells[used]
    counts = np.bincount(places, weights[used], math.prod(shape)).astype(int)
    index = pd.MultiIndex.from_product(
        [range(shape[0]), data.classes, groups], names=["client", "label", "group"]
    )
    table = pd.DataFrame({"rows": counts}, index).query("rows > 0").reset_index()
    return table.assign(name=np.array(run.job.partition.names(data, shape[0]))[table["client"]])
