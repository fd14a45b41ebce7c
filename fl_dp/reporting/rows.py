"""The held-out rows that a run was scored on."""

from typing import NamedTuple

import pandas as pd

from fl_dp.errors import FlDpError
from fl_dp.evaluation.chance import GroupSizes
from fl_dp.tracking.runs import StoredRun
from fl_dp.tracking.store import Store


class Rows(NamedTuple):
    commonest_share: float
    groups: GroupSizes | None


def rows_key(run: StoredRun) -> tuple[str, ...]:
    """Equal for runs that have the same held-out rows."""
    settings = (f"{key}={text}" for key, text in run.params.items() if key.startswith("dataset"))
    return run.tags["data.fingerprint"], *sorted(settings)


def read_rows(store: Store, run: StoredRun) -> Rows | None:
    """None if the run's artifacts are gone, which leaves the rest of a report as it is."""
    try:
        with store.artifact(run.id, "predictions.parquet") as file:
            table = pd.read_parquet(file, columns=["label", "group"])
    except FlDpError:
        return None
    codes, names = pd.factorize(table["group"], sort=True)
    groups = GroupSizes.of(list(names), codes, table["label"].to_numpy()) if len(names) else None
    return Rows(table["label"].value_counts(normalize=True).max(), groups)
