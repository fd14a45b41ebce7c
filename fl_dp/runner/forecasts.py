"""Foretells what a study's jobs would score if they were released.

A study reads its columns' ranges and categories without noise, and a release must estimate them.
A job's forecast is the same job with that estimate. Its noise is seeded and it has the same
held-out rows, so the two can be compared row by row.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from fl_dp.config.jobs.setup import Setup
from fl_dp.data.losses import losses
from fl_dp.data.names import first_few
from fl_dp.data.source import Source
from fl_dp.errors import FlDpError
from fl_dp.runner.loading import Loaded, Loader


class Forecasts(NamedTuple):
    """The forecasts of a sweep's jobs. Both fields are keyed by the jobs as they were asked for."""

    loaded: dict[Setup, Loaded]
    refusals: dict[Setup, str]  # why a release would be refused

    @property
    def jobs(self) -> dict[Setup, Loaded]:
        """The forecasts as jobs of their own, to be run with the others."""
        return {forecast.setup: forecast for forecast in self.loaded.values()}


def load_forecasts(jobs: Mapping[Setup, Loaded], loader: Loader) -> Forecasts:
    """Load the forecast of each job that wants one, or note why its release would be refused."""
    forecasts = Forecasts({}, {})
    for asked, job in jobs.items():
        if not wants_forecast(job.setup):
            continue
        try:
            (forecasts.loaded[asked],) = loader.load([_forecast_of(job.setup)]).values()
        except FlDpError as error:
            forecasts.refusals[asked] = str(error).splitlines()[0]
    loader.findings()  # which would repeat those of the jobs themselves
    return forecasts


def wants_forecast(setup: Setup) -> bool:
    """Whether a job gets its schema for free, where its release would have to estimate it.

    With folds, no row is kept apart for the estimate to be judged on.
    """
    source, schema = setup.source, setup.schema
    wanted = setup.basics.forecast
    if wanted == "auto":
        wanted = not (source.published or source.synthetic)
    has_budget = setup.assembly.guarantee == "proved" and "epsilon" in setup.assembly.reads
    is_free = schema.schema == "held_out" and type(source).load is Source.load
    return wanted and has_budget and is_free and setup.job.seed is not None and not schema.folds


def _forecast_of(setup: Setup) -> Setup:
    forecast = setup.vary({"dataset.schema": "private", "dataset.schema_rows": "all"})
    return replace(
        forecast,
        job=replace(forecast.job, earlier=setup.job.earlier),
        is_forecast=True,
        methods=setup.methods,
        baselines=setup.baselines,
        axes=setup.axes,
        tags=setup.tags,
    )


def warnings_of(forecasts: Forecasts, jobs: Mapping[Setup, Loaded]) -> Iterator[str]:
    """Say, for each budget, whether a release would be refused or would lose any columns' detail.

    What is lost differs between seeds, and the warning names every column that any of them lost.
    """
    refused: dict[float, str] = {}
    coarser: dict[float, dict[str, str]] = defaultdict(dict)
    for asked, job in jobs.items():
        budget = asked.job.privacy.epsilon
        if asked in forecasts.refusals:
            refused.setdefault(budget, forecasts.refusals[asked])
        elif asked in forecasts.loaded:
            coarser[budget] |= losses(job.data.encoding, forecasts.loaded[asked].data.encoding)
    for budget, reason in refused.items():
        yield (
            f"At ε = {budget:g}, a release would be refused, so the study may promise too much. "
            f"{reason}"
        )
    for budget, columns in coarser.items():
        if columns and budget not in refused:
            yield (
                f"At ε = {budget:g}, a release may drop these columns or merge their rare values, "
                f"unless you declare them: {first_few(list(columns))}."
            )
