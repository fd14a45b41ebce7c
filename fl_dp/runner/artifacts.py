"""The files that a finished run keeps."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import yaml

from fl_dp.accounting.ledger import Ledger
from fl_dp.federated.run import Federation
from fl_dp.tracking.store import FORMAT


def write_artifacts(
    folder: Path, settings: dict[str, Any], federation: Federation, predictions: np.ndarray
) -> None:
    data = federation.source
    config = yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)
    (folder / "config.yaml").write_text(config, encoding="utf-8")
    _write_json(folder / "privacy.json", privacy_report(federation))
    groups = np.array(data.groups or [None], object)[data.test.groups]
    table = {"label": data.test.labels, "prediction": predictions, "group": pd.array(groups, "str")}
    pd.DataFrame(table).to_parquet(folder / "predictions.parquet")
    _write_model(folder / "model", federation)
    if settings["dataset"]["log_counts"]:
        _client_counts(federation).to_parquet(folder / "clients.parquet")


def _write_json(path: Path, content: dict[str, Any]) -> None:
    text = json.dumps({"format": FORMAT, **content}, indent=1, ensure_ascii=False)
    path.write_text(text, encoding="utf-8")


def _write_model(folder: Path, federation: Federation) -> None:
    data = federation.source
    description, state = federation.architecture.export(federation.state.weights)
    if federation.data.width > data.width:  # the inputs that an audit added
        description["sizes"][0], state["0.weight"] = data.width, state["0.weight"][:, : data.width]
    folder.mkdir()
    np.savez(folder / "weights.npz", allow_pickle=False, **state)
    encoding = federation.data.encoding.to_json()
    _write_json(
        folder / "model.json", {"model": description, "classes": data.classes, "encoding": encoding}
    )


def _finite(value: float) -> float | None:
    """JSON has no infinity."""
    return value if math.isfinite(value) else None


def _account(ledger: Ledger) -> dict[str, Any]:
    return {
        "sample_rate": ledger.sample_rate,
        "steps": ledger.steps,
        "noise_multiplier": ledger.noise_multiplier,
        "epsilon": _finite(ledger.spent[-1]),
        "delta": ledger.delta,
        "accountant": ledger.accountant,
        **ledger.details,
    }


def privacy_report(federation: Federation) -> dict[str, Any]:
    job, extra, clients = federation.job, federation.statistics, []
    for plan in federation.plans:
        client = {"rows": plan.schedule.rows, **_account(plan.ledger)}
        if extra and plan.schedule.rows:
            client["epsilon"] += extra.spent[-1]
            client["delta"] += extra.delta
            client["statistics"] = _account(extra)
        clients.append(client)
    return {
        "unit": job.mechanism.unit,
        "guarantee": job.guarantee,
        "neighbours": job.mechanism.neighbours,
        "noise": "fresh" if job.seed is None else "seeded",
        "epsilon": _finite(float(federation.spent[-1])),
        "clients": clients,
    }


def _client_counts(federation: Federation) -> pd.DataFrame:
    data = federation.source
    groups = [*data.groups, "(other)"] if data.groups else ["all"]
    shape = len(federation.sizes), len(data.classes), len(groups)
    cells = data.train.labels * len(groups) + data.train.groups % len(groups)
    counts = [
        np.bincount(cells[rows[:size]], minlength=shape[1] * shape[2])
        for rows, size in zip(federation.clients, federation.sizes, strict=True)
    ]
    index = pd.MultiIndex.from_product(
        [range(shape[0]), data.classes, groups], names=["client", "label", "group"]
    )
    return pd.DataFrame({"rows": np.concatenate(counts)}, index).query("rows > 0").reset_index()
