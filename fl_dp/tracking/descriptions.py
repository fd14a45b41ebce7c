"""A cohort's description in the store: a run with its ledger and its noisy numbers.

It is kept so that the same description can be written again without spending anything, and so that
later statements count it among the runs that read its table.
"""

import json
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from fl_dp.tracking.params import abridged
from fl_dp.tracking.runs import StoredRun
from fl_dp.tracking.store import Store

EXPERIMENT = "fl_dp descriptions"
DESCRIPTION_TAG = "description.id"  # the same for the same settings and table
_NUMBERS = "description.json"


def finished_description(store: Store, identity: str) -> StoredRun | None:
    """Return the newest finished description with this identity, even if it has been deleted."""
    return next((run for run in store.tagged(DESCRIPTION_TAG, identity) if run.finished), None)


def keep_description(
    store: Store,
    params: dict[str, str],
    tags: dict[str, str],
    privacy: dict[str, Any],
    numbers: dict[str, Any],
) -> StoredRun:
    """Store a finished run. `privacy` becomes its privacy.json."""
    from mlflow.entities import Param

    store = Store.at(store.uri, EXPERIMENT).create()
    with store.reachable(), TemporaryDirectory() as folder:
        client = store.client
        run_id = client.create_run(store.experiment_id, None, tags, "description").info.run_id
        client.log_batch(run_id, params=[Param(k, abridged(text)) for k, text in params.items()])
        client.log_metric(run_id, "privacy/epsilon", privacy["epsilon"])
        for name, content in {"privacy.json": privacy, _NUMBERS: numbers}.items():
            Path(folder, name).write_text(json.dumps(content, indent=1), encoding="utf-8")
        store.keep(run_id, Path(folder))
        client.set_terminated(run_id)
    return store.run(run_id)


def read_description(store: Store, run_id: str) -> dict[str, Any]:
    """Read the numbers that `keep_description` stored."""
    with store.artifact(run_id, _NUMBERS) as file:
        return json.loads(file.read_bytes())
