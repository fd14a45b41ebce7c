"""What the user sees after a sweep."""

import math
import shlex
from collections import Counter
from pathlib import Path

import pandas as pd

from fl_dp.runner.prepare import Sweep
from fl_dp.spreadsheet import write_csv
from fl_dp.terminal import say, warn
from fl_dp.tracking.store import Store

_MOST_ROWS = 60
_COLUMNS = {
    "ε spent": "privacy/epsilon",
    "accuracy": "accuracy",
    "F1": "f1",
    "AUC": "roc_auc",
    "EO diff": "fairness/equalized_odds_difference",
    "DP diff": "fairness/demographic_parity_difference",
    "DFBA": "fairness/dfba",
    "GEI": "fairness/gei",
    "member AUC": "audit/auc",
    "ε at least": "audit/epsilon_lower",
}


def _table(sweep: Sweep) -> pd.DataFrame:
    rows = []
    for task in sweep.tasks:
        outcome = sweep.outcomes[task]
        row: dict[str, object] = {key: task.params.get(key, "null") for key in sweep.keys}
        row |= {
            name: outcome.metrics[key] for name, key in _COLUMNS.items() if key in outcome.metrics
        }
        marks = [
            "nominal ε" * (task.tags["privacy.guarantee"] == "nominal"),
            "ε per client" * (task.tags["privacy.unit"] == "client"),
            "synthetic data" * (task.tags["data.synthetic"] == "true"),
            "predicts one class" * (outcome.metrics.get("classes_predicted") == 1),
            outcome.status * (outcome.status in ("failed", "unlogged")),
        ]
        rows.append(row | {"note": ", ".join(filter(None, marks)), "run_id": outcome.run_id})
    table = pd.DataFrame(rows).replace("null", "-")
    return table[[key for key in (*sweep.keys, *_COLUMNS, "note", "run_id") if key in table]]


def _figure(value: float) -> str:
    return "-" if math.isnan(value) else f"{value:.3f}"


def summarise(sweep: Sweep, folder: Path | None = None) -> bool:
    """Print the results, keep them in `folder`, and return whether every job has finished."""
    table, outcomes = _table(sweep), sweep.outcomes
    shown = table.drop(columns=["run_id"] + ["note"] * (not table["note"].any()))
    say(f"\n{shown.head(_MOST_ROWS).to_string(index=False, float_format=_figure, na_rep='-')}")
    if len(table) > _MOST_ROWS:
        say(f"... and {len(table) - _MOST_ROWS:,} more")
    say()
    for warning in dict.fromkeys(outcome.warning for outcome in outcomes.values()):
        warn(warning)
    for task in sweep.tasks:
        if outcomes[task].status == "failed":
            say(f"Failed: {task.name}: {outcomes[task].reason}")
    counts: Counter[str] = Counter(outcome.status for outcome in outcomes.values())
    words = {"finished": "finished", "skipped": "skipped as already done", "failed": "failed"}
    if tally := [f"{counts[key]:,} {word}" for key, word in words.items() if key in counts]:
        say(f"Jobs: {', '.join(tally)}.")
    if reasons := [outcome.reason for outcome in outcomes.values() if outcome.status == "unlogged"]:
        say(
            f"{len(reasons):,} job(s) could not be stored: {reasons[0]}\nTheir saved rounds are in "
            f"{sweep.tasks[0].store.state}. Bring the store back or free some disk space, then run "
            "the same command to go on."
        )
    elif folder:
        folder.mkdir(parents=True, exist_ok=True)
        write_csv(table, folder / "jobs.csv")
        say(f"This table:  {folder / 'jobs.csv'}")
    for store in dict.fromkeys(task.store for task in sweep.tasks):
        default = store.uri == Store.at(None).uri
        where = "" if default else f" {shlex.quote(f'tracking.uri={store.shown}')}"
        say(f"Curves:      {store.shown if store.served else f'python -m fl_dp ui{where}'}")
        say(f"Figures:     python -m fl_dp report {shlex.quote(store.experiment)}{where}")
    return not (counts["failed"] or counts["unlogged"])
