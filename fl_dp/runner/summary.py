"""What the user sees after a sweep."""

import math
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from fl_dp.data.dataset import Dataset
from fl_dp.evaluation.chance import GroupSizes
from fl_dp.evaluation.fairness import FPR, TPR
from fl_dp.evaluation.metric import Metric
from fl_dp.evaluation.metrics import BUILT_IN, EPSILON, metric_of
from fl_dp.evaluation.ranking import MACRO_ROC_AUC, ROC_AUC
from fl_dp.evaluation.risks import about_mean_risk, about_one_class
from fl_dp.federated.audit import verdict_in
from fl_dp.federated.statistics import MOSTLY_NOISE
from fl_dp.federated.trust import trust_label
from fl_dp.runner.prepare import Sweep
from fl_dp.runner.spec import JobSpec
from fl_dp.spreadsheet import write_csv
from fl_dp.terminal import say, warn
from fl_dp.tracking.forecasts import RELEASE_PREFIX
from fl_dp.tracking.keys import metric_key
from fl_dp.tracking.runs import CODE_TAG, NOISE_TAG, SOUND
from fl_dp.tracking.store import Store

_MOST_ROWS = 60
_BUDGETS = EPSILON, "privacy/epsilon_with_tuning"
_USED = {"lr": "training/lr", "clip": "training/clip_norm"}  # settings, as the last round had them
_EXCHANGES = "communication/exchanges"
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
    """Name the table's metrics by their headings: the usual ones, and any that are declared."""
    declared = {
        metric.heading or metric.label: metric.name
        for spec in sweep.specs
        for metric in spec.job.metrics.declared
    }
    usual = {
        metric.heading: metric.name
        for metric in BUILT_IN
        if metric.heading and metric.name not in declared.values()
    }
    budgets = {heading: name for heading, name in usual.items() if name in _BUDGETS}
    if any(spec.job.trust.shares_noise for spec in sweep.specs):
        usual["exchanges"] = _EXCHANGES
    headlines = (_headline(spec, sweep.data[spec.data_key]) for spec in sweep.forecasts)
    of_releases = {f"release {m.heading or m.label}": RELEASE_PREFIX + m.name for m in headlines}
    return budgets | _USED | usual | declared | of_releases


def _headline(spec: JobSpec, data: Dataset) -> Metric:
    """Return the first metric by which a job's task is judged."""
    task = spec.job.task
    main = task.main_metrics(data.has_positive)
    return main[0] if main else metric_of(task.headline, spec.job.metrics.declared)


def _table(sweep: Sweep) -> pd.DataFrame:
    """Make a row for each job, of its varied settings, its main metrics and any caveats."""
    rows, columns = [], _columns(sweep)
    for spec in sweep.specs:
        outcome, data = sweep.outcomes[spec], sweep.data[spec.data_key]
        shown = spec.params | {"method": spec.method}
        row: dict[str, object] = {key: shown.get(key, "null") for key in sweep.keys}
        metrics = dict(outcome.metrics)
        if "training/peak_lr" in metrics:  # of a schedule, whose last round says little
            metrics[_USED["lr"]] = metrics["training/peak_lr"]
        if forecast := sweep.forecasts.get(spec):
            foretold = sweep.outcomes[forecast].metrics
            metrics |= {RELEASE_PREFIX + name: value for name, value in foretold.items()}
        row |= {name: metrics[key] for name, key in columns.items() if key in metrics}
        if not data.has_positive and MACRO_ROC_AUC.heading in row:
            del row[ROC_AUC.heading]  # which is that mean
        marks = [
            "nominal ε" if spec.tags["privacy.guarantee"] == "nominal" else "",
            "" if (unit := spec.tags["privacy.unit"]) == "record" else f"ε per {unit}",
            _trust(spec),
            "synthetic data" if spec.tags["data.synthetic"] == "true" else "",
            _uselessness(outcome.metrics, data),
            about_mean_risk(outcome.metrics, data.held_out.labels),
            _AUDIT_MARKS.get(verdict_in(outcome.metrics), ""),
            outcome.status if outcome.status in ("failed", "unlogged", "killed") else "",
        ]
        rows.append(row | {"note": ", ".join(filter(None, marks)), "run_id": outcome.run_id})
    table = pd.DataFrame(rows).replace("null", "-")
    return table[[key for key in (*sweep.keys, *columns, "note", "run_id") if key in table]]


def _trust(spec: JobSpec) -> str:
    """Name the trust that a job's ε assumes, unless its noise is local, which assumes the least."""
    shared = spec.job.trust.shares_noise and spec.tags["privacy.guarantee"] != "none"
    return trust_label(spec.job.trust.name) if shared else ""


def _uselessness(metrics: dict[str, float], data: Dataset) -> str:
    """Say if a model predicts one class, or hardly ever the positive one."""
    if note := about_one_class(metrics):
        return note
    rates = {}
    for name in (f"{rate.name}/{group}" for rate in (TPR, FPR) for group in data.groups):
        # A stored run's metrics are known by their keys, and a fresh one's by their names.
        if (rate := metrics.get(name, metrics.get(metric_key(name)))) is None:
            return ""
        rates[name] = rate
    if not rates:
        return ""
    sizes = GroupSizes.of(data.groups, data.held_out.groups, data.held_out.labels)
    return "predicts few positives" if sizes.predicts_few_positives(rates) else ""


def _figure(value: float) -> str:
    return "-" if math.isnan(value) else f"{value:.3f}"


def _over_seeds(table: pd.DataFrame, sweep: Sweep) -> pd.DataFrame:
    """Make a row for each setting, of means with intervals. For ε, it has the most spent."""
    alike = defaultdict(list)
    for place, spec in enumerate(sweep.specs):
        params = (item for item in spec.params.items() if item[0] != "seed")
        alike[spec.store, spec.tags.get(CODE_TAG), *params].append(place)
    if len(alike) == len(table):
        return table.drop(columns="run_id")
    from fl_dp.evaluation.intervals import estimate

    rows, columns = [], _columns(sweep)
    for runs in (table.iloc[places] for places in alike.values()):
        row = {key: runs[key].iloc[0] for key in sweep.keys if key != "seed"}
        row["seeds"] = int(runs.get(metric_of(EPSILON).heading, pd.Series()).count())
        for heading in runs.columns.intersection(list(columns)):
            if columns[heading] in (*_BUDGETS, _EXCHANGES):
                row[heading] = runs[heading].max()
                continue
            result = estimate(runs[heading])
            row[heading] = _figure(result.mean)
            varies = runs[heading].nunique() > 1 or heading not in _USED
            if varies and result.half >= 0:
                row[heading] += f"±{result.half:.3f}"
        counts = Counter(note for text in runs["note"] for note in text.split(", ") if note)
        notes = (
            note if count == len(runs) else f"{note} ({count} of {len(runs)} seeds)"
            for note, count in counts.items()
        )
        rows.append(row | {"note": ", ".join(notes)})
    return pd.DataFrame(rows)


def _footnotes(sweep: Sweep, shown: pd.DataFrame) -> Iterator[str]:
    if sweep.idle:
        yield f"Jobs that differ only in {', '.join(sorted(sweep.idle))} are alike, and ran once."
    if "seeds" in shown:
        yield (
            "Each figure is a mean over the seeds ± its 95% interval. The report's intervals also "
            "allow for which rows were held out."
        )
    if sweep.forecasts:
        yield (
            "`release` is the score where the columns' ranges and categories are estimated under "
            "DP, as in an export. The report gives that score."
        )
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


def _status(spec: JobSpec, sweep: Sweep) -> str:
    """Return a job's status, or that of its forecast if only the forecast has no result."""
    own, of_forecast = (sweep.outcomes[s].status for s in (spec, sweep.forecasts.get(spec, spec)))
    done = "finished", "skipped"
    return of_forecast if own in done and of_forecast not in done else own


def summarise(sweep: Sweep, folder: Path | None = None) -> int:
    """Print the results, keep them in `folder`, and return the exit status."""
    table, outcomes = _table(sweep), sweep.outcomes
    shown = _over_seeds(table, sweep)
    if not shown["note"].any():
        shown = shown.drop(columns="note")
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
    for spec in (*sweep.specs, *sweep.forecasts.values()):
        if outcomes[spec].status == "failed":
            say(f"Failed: {spec.name}: {outcomes[spec].reason}")
    refuted = [spec for spec in sweep.specs if verdict_in(outcomes[spec].metrics) == "failed"]
    for spec in refuted:
        warn(f"AUDIT FAILED: {spec.name} did not run as it was accounted. Do not trust its ε.")
    counts = Counter(_status(spec, sweep) for spec in sweep.specs)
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
