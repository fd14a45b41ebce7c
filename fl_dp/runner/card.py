"""A model's card: what a stored model keeps about its table, and about how well it predicts.

A `proved` run's card may be handed over, so it holds only what was declared, the public size, and
noisy counts of the held-out rows. Those counts are one Gaussian release, which takes what the
schema has left of those rows' budget. Real sites have released their scores by then.
"""

import math
from collections.abc import Mapping
from dataclasses import asdict, replace
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd

from fl_dp.accounting.after_schema import entry_after
from fl_dp.accounting.entry import Entry
from fl_dp.accounting.ledger import Ledger
from fl_dp.config.jobs.guarantee import guarantee_of
from fl_dp.config.jobs.setup import Setup
from fl_dp.data.dataset import Dataset
from fl_dp.data.encoding.misfits import examined_features
from fl_dp.data.encoding.sparse import in_pieces
from fl_dp.data.reading import cells
from fl_dp.data.splitting.people import people_in
from fl_dp.evaluation.histograms import ERROR_PREFIX
from fl_dp.evaluation.validation import CURVE_PREFIX
from fl_dp.federated.job import Job
from fl_dp.federated.noisy_scores import SCORES, NoisyScorer
from fl_dp.federated.run import Models, Run
from fl_dp.federated.simulated import SimulatedClients
from fl_dp.federated.usual import KindsOfCell, usual_from
from fl_dp.gate.client import SERVER
from fl_dp.gate.gate import Gate
from fl_dp.gate.query import Answers, Histogram, Public, Query
from fl_dp.gate.rows import FixedRows, ScoredRows
from fl_dp.models.fitted import fitted_with

_SHARE_OF_COLUMNS = 0.25  # of the precision, 1/σ², which the columns' histograms divide
_MOST_NOISE = 0.15  # in one of their counts, as a share of the rows; or they are not asked for
_MOST_EXACT_ROWS = 2000  # from which a study finds what is usual


def job_with_scores(setup: Setup) -> Job:
    """Return the job, with the card's counts in its ledger if its model can be handed over.

    They are left out where ε protects whole clients, of which too few are held out.
    """
    job, unit = setup.job, setup.assembly.unit
    if guarantee_of(setup) != "proved" or unit == "client":
        return job
    epsilon = min([job.privacy.epsilon, *job.privacy.budgets.values()])  # a row may be any client's
    schema = Ledger(job.earlier).where(rows="held_out").find("schema")
    try:
        entry = entry_after(schema, epsilon, job.privacy.delta)
    except ValueError:  # the schema has left nothing
        return job
    entry = replace(entry, purpose=SCORES, rows="held_out", unit=unit, rounds=(job.rounds,))
    return replace(job, earlier=(*job.earlier, entry))


def card_of(run: Run, models: Models, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Make the card of a finished run's shared model. `settings` are those of its `dataset`."""
    size = sum(run.plan.sizes)
    units = {cells.fold(name): unit for name, unit in (settings.get("units") or {}).items()}
    declared = set(map(cells.fold, [*settings["bounds"], *settings["categories"]]))
    columns = *run.data.encoding.columns, str(run.source.target)
    card = {
        "size": round(float(f"{size:.2g}")),
        "size_of": "people" if run.plan.assembly.unit == "person" else "rows",
        "units": {name: units[cells.fold(name)] for name in columns if cells.fold(name) in units},
        "declared": [name for name in columns if cells.fold(name) in declared],
    }
    if not isinstance(run.clients, SimulatedClients):
        return card | {"scores": _with_errors(run.state.history[-1])}
    if entry := run.plan.ledger.find(SCORES):
        # The number of usable held-out rows is secret, so this goes by the public sizes.
        expected = size * settings["test_fraction"] / (1 - settings["test_fraction"])
        expected = min(expected, settings["test_rows"] or math.inf)
        return card | _released(run, models, entry, max(round(expected), 1))
    if settings["schema"] == "held_out":  # as the encoding was fitted on those rows, without noise
        return card | {"usual": _exactly_usual(run.source)}
    return card


def _with_errors(metrics: Mapping[str, float]) -> dict[str, float | None]:
    """Keep the estimates that have a standard error, those errors, and the calibration curve."""
    return {
        name: float(value) if math.isfinite(value) else None
        for name, value in metrics.items()
        if ERROR_PREFIX + name in metrics or name.startswith((ERROR_PREFIX, CURVE_PREFIX))
    }


def _cells_of(data: Dataset, rows: slice) -> pd.DataFrame:
    return pd.DataFrame(data.encoding.among(data.held_out_cells.iloc[rows]))


@lru_cache(maxsize=1)  # a pack's jobs share their table
def _exactly_usual(data: Dataset) -> dict[str, Any]:
    """Find what is usual from evenly spaced held-out rows, without noise."""
    if not data.encoding.features or data.held_out_cells.empty:
        return {}
    rows = _cells_of(
        data, slice(None, None, math.ceil(len(data.held_out_cells) / _MOST_EXACT_ROWS))
    )
    return {
        feature.column: asdict(
            usual_from(feature, KindsOfCell(feature).answer(rows, {}), len(rows), std=0.0)
        )
        for feature in examined_features(data.encoding)
    }


def _released(run: Run, models: Models, entry: Entry, expected_rows: int) -> dict[str, Any]:
    """Ask the held-out rows for the model's scores, and for what is usual in each column."""
    data, neighbours = run.data, run.job.mechanism.neighbours
    gate, public = Gate(Ledger((entry,)), run.state.seed, neighbours), Public(run.job.rounds)
    repeated = None
    if entry.unit == "person":  # each counts with their first row
        repeated = pd.Series(people_in(data.held_out_cells[data.person])).duplicated().to_numpy()
    std = entry.noise_multiplier * Histogram().sensitivity(neighbours)

    features, card, left = examined_features(data.encoding), {}, 1.0
    column_std = std * math.sqrt(len(features) / _SHARE_OF_COLUMNS)
    if 0 < column_std <= _MOST_NOISE * expected_rows:
        gate.hold("held_out", FixedRows(SERVER, _cells_of(data, slice(None)), repeated))
        share, left = _SHARE_OF_COLUMNS / len(features), 1 - _SHARE_OF_COLUMNS
        counts = [gate.ask(KindsOfCell(feature), public, share).total for feature in features]
        rows = np.average([c.sum() for c in counts], weights=[1 / len(c) for c in counts])
        card["usual"] = {
            feature.column: asdict(usual_from(feature, of_column, rows, column_std))
            for feature, of_column in zip(features, counts, strict=True)
        }

    def ask(query: Query, public: Public, share: float = 1.0) -> Answers:
        return gate.ask(query, public, share * left)

    gate.hold("held_out", FixedRows(SERVER, _scored_rows(run, models), repeated))
    schema = replace(data.without_rows(), named_positive=data.named_positive)
    scorer = NoisyScorer(run.job.task, schema, expected_rows, std / math.sqrt(left))
    summary = scorer.count(ask, public, models.fit)
    return card | {"scores": _with_errors(scorer.metrics(summary, run))}


def _scored_rows(run: Run, models: Models) -> ScoredRows:
    """Score the held-out rows on the host, before the task's link and the recalibration."""
    rows = run.data.held_out
    model = fitted_with(run.architecture, np.asarray(models.shared), run.data.width)
    with np.errstate(all="ignore"):
        scores = np.concatenate([model.scores(piece) for piece in in_pieces(rows.features)])
    columns = {"labels": rows.labels, "groups": rows.groups, "scores": scores, "on_host": rows}
    return ScoredRows(columns.__getitem__, len(rows), 0, 0, max(len(run.data.classes), 1))
