"""Reads the forecasts of releases, each of which is a run that is nested under its study's run."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from fl_dp.tracking.runs import FORECAST_TAG, PARENT_TAG, ROLE_TAG, StoredRun

RELEASE_PREFIX = "release/"  # of a forecast's scores, beside those of the study's run
STUDY_PREFIX = "study/"  # of the study's scores, beside those of the forecast


def forecasts_in(runs: Iterable[StoredRun]) -> dict[str, StoredRun]:
    """Return the finished forecasts by their studies' run ids. `runs` come newest first."""
    forecasts: dict[str, StoredRun] = {}
    for run in runs:
        if run.is_forecast and run.finished and PARENT_TAG in run.tags:
            forecasts.setdefault(run.tags[PARENT_TAG], run)
    return forecasts


def with_forecasts(
    runs: Sequence[StoredRun], forecasts: Mapping[str, StoredRun]
) -> list[StoredRun]:
    """Add to each run's metrics the scores of its forecast, as in `release/accuracy`."""
    return [
        replace(run, metrics=run.metrics | _scores(forecasts[run.id], RELEASE_PREFIX))
        if run.id in forecasts
        else run
        for run in runs
    ]


def as_released(runs: Sequence[StoredRun], forecasts: Mapping[str, StoredRun]) -> list[StoredRun]:
    """Put each forecast in its run's place, under that run's name, settings and tags."""
    return [_in_place_of(run, forecasts[run.id]) if run.id in forecasts else run for run in runs]


def _in_place_of(run: StoredRun, forecast: StoredRun) -> StoredRun:
    tags = forecast.tags | run.tags | {FORECAST_TAG: "made"}
    del tags[ROLE_TAG]
    metrics = forecast.metrics | _scores(run, STUDY_PREFIX)
    return replace(run, id=forecast.id, tags=tags, metrics=metrics)


def _scores(run: StoredRun, prefix: str) -> dict[str, float]:
    """Return a run's scores on all the held-out rows, which are the metrics in no folder."""
    return {prefix + key: value for key, value in run.metrics.items() if "/" not in key}
