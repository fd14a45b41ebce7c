"""What the coordinator proposes, and what it and every site work out from that, each by itself."""

import hashlib
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pandas as pd
from pydantic import BaseModel, ConfigDict, Field

from fl_dp import __version__
from fl_dp.accounting.costs import Gaussian
from fl_dp.accounting.entry import Entry
from fl_dp.cohort.plan import SCHEMA_SHARE
from fl_dp.config.jobs.setup import Setup
from fl_dp.data.dataset import Dataset
from fl_dp.data.encoding.fitting import Declarations
from fl_dp.federated.assembly import check_data
from fl_dp.federated.noisy_scores import SCORES, NoisyScorer
from fl_dp.federated.plan import Sizes, plan
from fl_dp.gate.query import Arrays, Query
from fl_dp.methods.private_schema import schema_entry
from fl_dp.network import tables
from fl_dp.network.masks import sum_limit
from fl_dp.network.settings import DESCRIBE, setup_of
from fl_dp.runner.expanding import knots_for, with_curves
from fl_dp.runner.targets import encoded
from fl_dp.streams import Streams

_SCHEMA_SHARE = 0.5  # of the held-out rows' budget, if it is estimated; the scores get the rest


@cache
def version() -> str:
    """fl_dp's version with a digest of its code, since the sites' plans must be the very same."""
    root = Path(__file__).parents[1]
    code = "".join(file.read_text("utf-8") for file in sorted(root.rglob("*.py")))
    return f"{__version__}+{hashlib.sha256(code.encode()).hexdigest()[:8]}"


class Terms(BaseModel):
    """A study as the coordinator proposes it. It is proposed again as more becomes known."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True)

    version: str
    study: Annotated[str, Field(pattern="^[0-9a-f]{8,64}$")]
    sites: Annotated[list[str], Field(min_length=1, max_length=1000)]
    settings: dict[str, Any]
    # The rows or people that each site trains on. It is empty until all sites have given theirs.
    sizes: list[Annotated[int, Field(ge=1, le=10**9)]] = []
    held_out: Annotated[int, Field(ge=0, le=10**9)] = 0  # at all the sites together
    estimated: bool = False  # whether some of the declarations were estimated from the sites' rows

    @cached_property
    def setup(self) -> Setup:
        """The job that the settings describe."""
        return setup_of(self.settings)

    @property
    def describes(self) -> bool:
        """Whether the study describes the cohort, and trains no model."""
        return DESCRIBE in self.settings

    @property
    def schema_entry(self) -> Entry:
        """What it costs each site to help estimate the columns that are not declared."""
        budget = self.setup.job.privacy.share(SCHEMA_SHARE if self.describes else _SCHEMA_SHARE)
        return schema_entry(budget.epsilon, budget.delta)


class Study:
    """The plan, the model and the queries that follow from complete terms. It reads no row."""

    def __init__(self, terms: Terms) -> None:
        self.terms, setup, count = terms, terms.setup, len(terms.sites)
        self._knots = knots_for(setup, sum(terms.sizes), lambda: count)
        no_rows = pd.DataFrame(columns=tables.columns_of(setup), dtype="str")
        self.data = data = self.table(no_rows, np.zeros(0, bool), tables.declarations(setup))
        scores = self._scores_entry()
        earlier = (terms.schema_entry, scores) if terms.estimated else (scores,)
        self.job = job = replace(
            setup.job,
            task=setup.job.task.fitted(data),
            nodes=count,
            earlier=tuple(replace(entry, unit=setup.assembly.unit) for entry in earlier),
        )
        check_data(job, setup.assembly, data, sum(terms.sizes))
        outputs = job.task.outputs(data.classes)
        self.architecture = job.model.build(data.inputs, outputs, job.task.loss)
        weights, squared_norm = len(self.architecture.order()), 1 + data.encoding.squared_norm
        self.plan = plan(job, Sizes(terms.sizes, outputs, weights, squared_norm), Streams(0))
        self.together = self.plan.assembly.steps_together  # and so answer through a secure sum

        pooled_noise = scores.noise_multiplier * job.trust.among(count).sharing(count).whole
        self.scorer = NoisyScorer(job.task, data, terms.held_out, pooled_noise)
        for entry in self.plan.ledger.entries:  # to refuse a grid that is too coarse, in good time
            if entry.sharing.clients > 1:
                self.sum_limit(entry.purpose, 1.0, 1.0)

    def table(self, frame: pd.DataFrame, held_out: np.ndarray, declared: Declarations) -> Dataset:
        """A site's rows, encoded as this study's model takes them."""
        setup = self.terms.setup
        data = tables.table_of(setup, frame, held_out, declared)
        return with_curves(setup, encoded(data, setup.job.task.fitted(data)), self._knots, None)

    def queries(self) -> list[tuple[Query, Arrays]]:
        """All that a site answers besides the gradients, each with the shapes of its arrays."""
        return [*self.plan.queries(len(self.data.groups)), *self.scorer.queries()]

    def sum_limit(self, purpose: str, sensitivity: float, share: float) -> float:
        """The largest number that a secure sum for this purpose can hold, which sets its grid."""
        entry = self.plan.ledger.find(purpose)
        assert entry
        rows = self.terms.held_out if entry.rows == "held_out" else sum(self.terms.sizes)
        return sum_limit(entry, rows, sensitivity, share)

    def _scores_entry(self) -> Entry:
        count, job = len(self.terms.sites), self.terms.setup.job
        budget = job.privacy.share(1 - _SCHEMA_SHARE if self.terms.estimated else 1)
        entry = Gaussian().calibrate(budget, 1)
        entry = replace(entry, purpose=SCORES, rows="held_out", rounds=(job.rounds,))
        if (trust := job.trust.among(count)).shares_noise:
            return replace(entry, sharing=trust.sharing(count))
        return entry
