"""What the user sees after a sweep."""

import math
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import cast

import numpy as np
import pandas as pd

from fl_dp.data.dataset import POSITIVE, Dataset
from fl_dp.evaluation.chance import GroupSizes
from fl_dp.federated.audit import verdict_in
from fl_dp.federated.statistics import MOSTLY_NOISE
from fl_dp.federated.trust import trust_label
from fl_dp.runner.prepare import Sweep
from fl_dp.runner.spec import JobSpec
from fl_dp.spreadsheet import write_csv
from fl_dp.terminal import say, warn
from fl_dp.tracking.keys import metric_key
from fl_dp.tracking.runs import CODE_TAG, NOISE_TAG, SOUND
from fl_dp.tracking.store import Store

_MOST_ROWS = 60
_COLUMNS = {
    "ε spent": "privacy/epsilon",
    "ε with tuning": "privacy/epsilon_with_tuning",
    "lr": "training/lr",
    "clip": "training/clip_norm",
    "accuracy": "accuracy",
    "F1": "f1",
    "AUC": "roc_auc",
    "mean AUC": "macro_roc_auc",
    "C-index": "c_index",
    "R²": "r2",
    "MSE": "mse",
    "MAE": "mae",
    "Brier": "brier",
    "MAE diff": "fairness/mae_difference",
    "EO diff": "fairness/equalized_odds_difference",
    "DP diff": "fairness/demographic_parity_difference",
    "DFBA": "fairness/dfba",
    "GEI": "fairness/gei",
    "member AUC": "audit/auc",
    "with shadows": "audit/reference_auc",
    "ε at least": "audit/epsilon_lower",
    "noise ratio": "audit/noise_ratio",
    "pull ratio": "audit/pull_ratio",
}
_AUDIT_MARKS = {
    "passed": "audit passed",
    "no power": "audit without power",
    "failed": "AUDIT FAILED",
}
# What would help a method whose statistics are mostly noise, by the setting that chose it.
_REMEDIES = {
    "algorithm": "Raise algorithm.statistics_share or epsilon, or lower nodes or rounds.",
    "constraint": "Raise constraint.statistics_share or epsilon, or lower nodes.",
    "decision": "Raise dataset.validation_fraction, or join small groups in dataset.protected.",
    "privacy.clipping": "Raise epsilon or lower rounds, or use privacy.clipping=fixed.",
}


def _columns(sweep: Sweep) -> dict[str, str]:
    """The usual metrics, and those that the jobs' evaluators declare."""
    declared = {m.label: m.name for spec in sweep.specs for m in spec.job.metrics.declared}
    usual = {label: name for label, name in _COLUMNS.items() if name not in declared.values()}
    if any(spec.job.trust.shares_noise for spec in sweep.specs):
        usual["exchanges"] = "communication/exchanges"
    return usual | declared


def _table(sweep: Sweep) -> pd.DataFrame:
    rows, columns = [], _columns(sweep)
    for spec in sweep.specs:
        outcome = sweep.outcomes[spec]
        shown = spec.params | {"method": spec.method}
        row: dict[str, object] = {key: shown.get(key, "null") for key in sweep.keys}
        row |= {
            name: outcome.metrics[key] for name, key in columns.items() if key in outcome.metrics
        }
        if not sweep.data[spec.data_key].has_positive and "mean AUC" in row:
            del row["AUC"]  # which is that mean
        marks = [
            "nominal ε" if spec.tags["privacy.guarantee"] == "nominal" else "",
            "" if (unit := spec.tags["privacy.unit"]) == "record" else f"ε per {unit}",
            _trust(spec),
            "synthetic data" if spec.tags["data.synthetic"] == "true" else "",
            _uselessness(outcome.metrics, sweep.data[spec.data_key]),
            _wrong_risks(outcome.metrics, sweep.data[spec.data_key]),
            _AUDIT_MARKS.get(verdict_in(outcome.metrics), ""),
            outcome.status if outcome.status in ("failed", "unlogged", "killed") else "",
        ]
        rows.append(row | {"note": ", ".join(filter(None, marks)), "run_id": outcome.run_id})
    table = pd.DataFrame(rows).replace("null", "-")
    return table[[key for key in (*sweep.keys, *columns, "note", "run_id") if key in table]]


def _trust(spec: JobSpec) -> str:
    """Nothing for local noise, which assumes the least."""
    shared = spec.job.trust.shares_noise and spec.tags["privacy.guarantee"] != "none"
    return trust_label(spec.job.trust.name) if shared else ""


def _uselessness(metrics: dict[str, float], data: Dataset) -> str:
    if metrics.get("classes_predicted") == 1:
        return "predicts one class"
    # A stored run's metrics are known by their keys, and a fresh one's by their names.
    names = [f"fairness/{rate}/{group}" for rate in ("tpr", "fpr") for group in data.groups]
    rates = {name: metrics.get(name, metrics.get(metric_key(name))) for name in names}
    if not rates or None in rates.values():
        return ""
    sizes = GroupSizes.of(data.groups, data.held_out.groups, data.held_out.labels)
    return "predicts few positives" * sizes.predicts_few_positives(cast(dict[str, float], rates))


def _wrong_risks(metrics: dict[str, float], data: Dataset) -> str:
    """A mean risk that is off by a fifth of the outcome's share, and by more than chance."""
    error, rows = metrics.get("calibration/mean_error", 0.0), data.held_out
    share = min(positive := np.mean(rows.labels == POSITIVE), 1 - positive)
    wrong = "brier" in metrics and abs(error) > max(share / 5, 3 * math.sqrt(share / len(rows)))
    return f"risks too {'low' if error < 0 else 'high'}" if wrong else ""


def _figure(value: float) -> str:
    return "-" if math.isnan(value) else f"{value:.3f}"


def _over_seeds(table: pd.DataFrame, sweep: Sweep) -> pd.DataFrame:
    """A row for each setting: the mean with its interval, and for ε the most that a seed spent."""
    alike = defaultdict(list)
    for place, spec in enumerate(sweep.specs):
        params = (item for item in spec.params.items() if item[0] != "seed")
        alike[spec.store, spec.tags.get(CODE_TAG), *params].append(place)
    if len(alike) == len(table):
        return table.drop(columns="run_id")
    from fl_dp.evaluation.intervals import estimate

    rows, columns = [], list(_columns(sweep))
    for runs in (table.iloc[places] for places in alike.values()):
        row = {key: runs[key].iloc[0] for key in sweep.keys if key != "seed"}
        row["seeds"] = int(runs.get("ε spent", pd.Series()).count())
        for name in runs.columns.intersection(columns):
            found = estimate(runs[name])
            varies = runs[name].nunique() > 1 or name not in ("lr", "clip")
            row[name] = _figure(found.mean) + f"±{found.half:.3f}" * (found.half >= 0 and varies)
            if name in ("ε spent", "ε with tuning", "exchanges"):
                row[name] = runs[name].max()
        notes = (note for text in runs["note"] for note in text.split(", ") if note)
        rows.append(row | {"note": ", ".join(dict.fromkeys(notes))})
    return pd.DataFrame(rows)


def _footnotes(sweep: Sweep, shown: pd.DataFrame) -> Iterator[str]:
    if sweep.idle:
        yield f"Jobs that differ only in {', '.join(sorted(sweep.idle))} are alike, and ran once."
    if "seeds" in shown:
        yield "Means ± 95% intervals over seeds. The report's also cover the held-out rows' chance."
    private = (spec for spec in sweep.specs if spec.tags["privacy.guarantee"] in SOUND)
    if any(spec.tags.get(NOISE_TAG) == "shared" for spec in private):
        yield "The trials shared their noise, so no ε covers tuning; set tune.noise=independent."
    with_baselines = (
        spec
        for setup, spec in sweep.spec_of.items()
        if setup.basics.baselines and sweep.data[spec.data_key].test.values is None
    )
    for key, name in {spec.data_key: spec.params["dataset"] for spec in with_baselines}.items():
        counts = np.bincount(sweep.data[key].held_out.labels)
        guess = f"{sweep.data[key].classes[counts.argmax()]}, the commonest class in {name}"
        accuracy = counts.max() / counts.sum()
        yield f"Always guessing {guess}, has an accuracy of {accuracy:.3f} and an AUC of 0.5."


def _noise_warnings(sweep: Sweep) -> Iterator[str]:
    for key, remedy in _REMEDIES.items():
        noisy = defaultdict(list)
        for spec in sweep.specs:
            if (error := sweep.outcomes[spec].metrics.get(f"noise/{key}", 0)) > MOSTLY_NOISE:
                noisy[spec.params[key]].append(error)
        for option, errors in noisy.items():
            yield (
                f"{key}={option} acts on statistics that are mostly noise, in {len(errors):,} "
                f"job(s): a rate that it needs is uncertain by up to {max(errors):.2f}. {remedy}"
            )


def summarise(sweep: Sweep, folder: Path | None = None) -> int:
    """Print the results, keep them in `folder`, and return the exit status."""
    table, outcomes = _table(sweep), sweep.outcomes
    shown = _over_seeds(table, sweep)
    shown = shown.drop(columns=["note"] * (not shown["note"].any()))
    if "exchanges" in shown:
        shown["exchanges"] = shown["exchanges"].map("{:,.0f}".format).replace("nan", "-")
    say(f"\n{shown.head(_MOST_ROWS).to_string(index=False, float_format=_figure, na_rep='-')}")
    if len(shown) > _MOST_ROWS:
        say(f"... and {len(shown) - _MOST_ROWS:,} more")
    for line in dict.fromkeys(_footnotes(sweep, shown)):
        say(line)
    say()
    for warning in dict.fromkeys(w for outcome in outcomes.values() for w in outcome.warnings):
        warn(warning)
    for warning in _noise_warnings(sweep):
        warn(warning)
    for spec in sweep.specs:
        if outcomes[spec].status == "failed":
            say(f"Failed: {spec.name}: {outcomes[spec].reason}")
    refuted = [spec for spec in sweep.specs if verdict_in(outcomes[spec].metrics) == "failed"]
    for spec in refuted:
        warn(f"AUDIT FAILED: {spec.name} did not run as it was accounted. Do not trust its ε.")
    counts: Counter[str] = Counter(outcome.status for outcome in outcomes.values())
    words = {"finished": "finished", "skipped": "skipped as already done", "failed": "failed"}
    if tally := [f"{counts[key]:,} {word}" for key, word in words.items() if key in counts]:
        say(f"Jobs: {', '.join(tally)}.")
    if counts["killed"]:
        say(
            f"{counts['killed']:,} job(s) stopped because their worker was killed, perhaps for "
            "lack of memory. Run the same command to go on; hydra.launcher.n_jobs=1 needs the "
            "least memory."
        )
    if reasons := [outcome.reason for outcome in outcomes.values() if outcome.status == "unlogged"]:
        say(
            f"{len(reasons):,} job(s) could not be stored: {reasons[0]}\nTheir saved rounds are in "
            f"{sweep.specs[0].store.state}. Bring the store back or free some disk space, then run "
            "the same command to go on."
        )
    elif folder:
        folder.mkdir(parents=True, exist_ok=True)
        write_csv(table, folder / "jobs.csv")
        say(f"Every job:   {folder / 'jobs.csv'}")
    for store in dict.fromkeys(spec.store for spec in sweep.specs):
        default = store.uri == Store.at(None).uri
        where = "" if default else f" {shlex.quote(f'tracking.uri={store.shown}')}"
        say(f"Curves:      python -m fl_dp ui{where}")
        say(f"Figures:     python -m fl_dp report {shlex.quote(store.experiment)}{where}")
    return 4 if refuted else int(bool(counts["failed"] or counts["unlogged"] or counts["killed"]))
