"""Runs the jobs that a sweeper such as Optuna's proposes, and scores each on validation rows."""

import math
from collections.abc import Sequence
from statistics import fmean

from fl_dp.config.jobs.setup import Setup
from fl_dp.errors import StoppedError, require
from fl_dp.runner.dispatch import Dispatcher
from fl_dp.runner.execute import execute
from fl_dp.runner.loading import Loader
from fl_dp.runner.tuning import validation_metric


def objective_values(
    planned: Sequence[Sequence[Setup]], name: str, direction: str, dispatcher: Dispatcher
) -> list[float]:
    """Run each proposal's jobs, and return their mean of a metric, or NaN if one failed."""
    setups = [setup for proposal in planned for setup in proposal]
    loader = Loader()
    advice = "the sweeper would count them as the job's own; run them in another sweep."
    require(not any(s.basics.baselines or s.baselines for s in setups), "baselines", "true", advice)
    metric = validation_metric(name, next(iter(loader.load(setups).values())))
    right = "minimize" if metric.better == "lower" else "maximize"
    require(direction == right, "tune.metric", name, f"set hydra.sweeper.direction={right}.")
    sweep, _ = execute(setups, dispatcher, loader=loader)
    if reason := sweep.stopped:
        raise StoppedError(f"A job has no result, since {reason}.")

    def score(setup: Setup) -> float:
        return sweep.outcomes[sweep.spec_of[setup]].metrics.get(metric.name, math.nan)

    return [fmean(map(score, proposal)) for proposal in planned]
