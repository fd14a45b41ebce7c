"""Runs the trials of `tune=grid` for each point of a sweep, and chooses on the validation rows."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple, cast

import numpy as np

from fl_dp.accounting.entry import Entry
from fl_dp.config.jobs.names import run_name, varied
from fl_dp.config.jobs.setup import Setup
from fl_dp.config.sweeps.trials import Search, searches
from fl_dp.config.tune import GridSearch
from fl_dp.data.partitions import Column
from fl_dp.errors import FlDpError, StoppedError, suggest
from fl_dp.evaluation.held_out import HeldOut
from fl_dp.evaluation.metric import Metric
from fl_dp.evaluation.metrics import AUC, metric_of
from fl_dp.federated.run import Run
from fl_dp.runner.loading import Loaded
from fl_dp.runner.prepare import Sweep
from fl_dp.terminal import say, warn
from fl_dp.tracking.params import label
from fl_dp.tracking.runs import NOISE_TAG, TUNED_TAG

_MOST_WARNINGS = 10


class Tuned(NamedTuple):
    """The result of tuning, by the jobs as they were asked for."""

    winners: dict[Setup, Loaded]  # each job with the values that were chosen for it
    trial_runs: dict[Setup, list[str]]  # the ids of the trials' runs, for a point's first job


def tune(
    jobs: dict[Setup, Loaded],
    load: Callable[[list[Setup]], dict[Setup, Loaded]],
    run: Callable[[dict[Setup, Loaded]], Sweep],
) -> Tuned:
    """Run the trials of the jobs that are tuned, and return those jobs with their best values.

    A point is a set of jobs that differ only in their seed, and that share one search.
    """
    tuned = Tuned({}, {})
    by_job = searches(list(jobs))
    if not by_job:
        return tuned
    points = {id(search): setup for setup, search in reversed(by_job.items())}
    metrics = {
        point: validation_metric(cast(GridSearch, jobs[setup].setup.tune).metric, jobs[setup])
        for point, setup in points.items()
    }
    trials = load([t for setup in points.values() for _, t in by_job[setup].trials])
    say(f"Tuning: {len(trials):,} trials for {len(points):,} setting(s), on the validation rows.")
    done = run(trials)
    if reason := done.stopped:
        raise StoppedError(f"A trial has no result, since {reason}. Run the same command to go on.")

    keys = [key for key in varied(list(jobs)) if key != "seed"]
    chosen = {}
    edges: list[str] = []
    for setup, search in by_job.items():
        if (point := id(search)) not in chosen:
            outcomes = [done.outcomes[done.spec_of[trial]] for _, trial in search.trials]
            scores = [outcome.metrics.get(metrics[point].name, math.nan) for outcome in outcomes]
            penalties = [
                trial.job.constraint.violation(outcome.metrics, trials[trial].data)
                for (_, trial), outcome in zip(search.trials, outcomes, strict=True)
            ]
            name = run_name(jobs[setup].setup, keys)
            values = _choose(search, metrics[point], scores, penalties, name)
            edges += _on_the_edge(search, values, name)
            chosen[point] = values, _spending(search, trials, setup)
            tuned.trial_runs[setup] = [outcome.run_id for outcome in outcomes]
        values, spending = chosen[point]
        winner = setup.vary(values)
        noise = "shared" if search.shares_noise else "independent"
        tags = {TUNED_TAG: " ".join(values), NOISE_TAG: noise}
        winner = replace(
            winner,
            job=replace(winner.job, earlier=spending),
            methods=setup.methods,
            baselines=setup.baselines,
            axes=setup.axes,
            tags=tags,
        )
        tuned.winners[setup] = load([winner])[winner]
    for edge in edges[:_MOST_WARNINGS]:
        warn(edge)
    if len(edges) > _MOST_WARNINGS:
        warn(f"{len(edges) - _MOST_WARNINGS:,} more of the values above are on the edge of a grid.")
    return tuned


def validation_metric(name: str, loaded: Loaded) -> Metric:
    """Find the validation metric that `tune.metric` names, among those of the job's evaluator."""
    setup, data, _ = loaded
    task, evaluator = setup.job.task, setup.job.metrics
    name = task.headline if name == "auto" else name
    rows = HeldOut.of(data, data.validation, task.loss, np.asarray, task)
    scores = np.zeros((1, len(data.validation), task.outputs(data.classes)), np.float32)
    summary = evaluator.summarise(scores, task.predict(scores), rows)
    logged = evaluator.metrics({key: array[0] for key, array in summary.items()}, rows)
    by_short_name = {key.split("/")[-1]: key for key in logged if key.count("/") < 2}
    key = (by_short_name | {"auc": AUC}).get(name.split("/")[-1])
    if key is None:
        advice = suggest(name, by_short_name)
        raise FlDpError(f"tune.metric={name}: there is no such metric. {advice}")
    metric = metric_of(key, evaluator.declared).require_direction(f"tune.metric={name}")
    return replace(metric, name=f"validation/{key}")


def _choose(
    search: Search, metric: Metric, scores: list[float], penalties: list[float], point: str
) -> dict[str, Any]:
    """Return the values of the best trial. `penalties` are for breaking a fairness constraint."""
    best = min(
        range(len(scores)), key=lambda trial: metric.badness(scores[trial]) + penalties[trial]
    )
    if math.isnan(scores[best]):
        raise FlDpError(
            f"{point}: no trial gave a {metric.name}. They failed, or the validation rows are too "
            "few; change tune.space or dataset.validation_fraction."
        )
    values = search.trials[best][0]
    say(f"  {point}: {label(values) or 'nothing to tune'}, with {metric.name} {scores[best]:.3f}")
    return values


def _on_the_edge(search: Search, values: dict[str, Any], point: str) -> Iterator[str]:
    """Yield a warning for each chosen number that is the least or the greatest of those tried."""
    for key, value in values.items():
        tried = search.axes[key]
        numbers = all(type(candidate) in (int, float) for candidate in tried)
        if numbers and len(tried) > 1 and value and value in (min(tried), max(tried)):
            yield (
                f"{point}: the best {key}, {value:g}, is on the edge of the grid, so a better one "
                f"may lie beyond it. Widen tune.space.{key}; finished trials are kept."
            )


def _spending(search: Search, trials: dict[Setup, Loaded], point: Setup) -> tuple[Entry, ...]:
    """Return the trials' entries for the winner's ledger, or one unbounded entry.

    The entries come from the trials' plans, so that a trial that failed counts in full.
    """
    loaded = [trials[trial] for _, trial in search.trials]
    unbounded = (Entry.unprotected(1, 1, 1, trial=0),)
    setups = [point, *(trial.setup for trial in loaded)]
    kinds = {(s.assembly.guarantee, s.assembly.unit, s.job.mechanism.neighbours) for s in setups}
    if search.shares_noise or len(kinds) > 1 or point.assembly.guarantee != "proved":
        return unbounded
    if point.schema.schema == "private" and len({trial.data.encoding for trial in loaded}) > 1:
        return unbounded  # each encoding is a release of the held-out rows
    # A client is protected only as the same rows in every run, which a random partition is not.
    partition = point.job.partition
    same_clients = isinstance(partition, Column) and all(
        s.job.partition == partition for s in setups
    )
    if point.job.mechanism.unit == "client" and not same_clients:
        return unbounded
    ledgers = (Run(trial.setup.job, trial.data).plan.ledger for trial in loaded)
    return tuple(
        replace(entry, trial=number)
        for number, ledger in enumerate(ledgers)
        for entry in ledger.where(rows="training").entries
    )
