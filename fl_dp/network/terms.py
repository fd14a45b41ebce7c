"""What the coordinator proposes, and what it and every site work out from that, each by itself."""

import hashlib
import math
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
from fl_dp.config.jobs.setup import Setup
from fl_dp.data.dataset import Dataset
from fl_dp.data.encoding.fitting import Declarations
from fl_dp.federated.assembly import check_data
from fl_dp.federated.plan import Sizes, plan
from fl_dp.methods.private_schema import PrivateSchema
from fl_dp.network import scores, tables
from fl_dp.network.settings import setup_of
from fl_dp.runner.expanding import knots_for, with_curves
from fl_dp.runner.targets import encoded
from fl_dp.streams import Streams

SCORES = "scores"  # the purpose of the held-out rows' histograms
_FAR = 12  # standard deviations, which no noise reaches


@cache
def version() -> str:
    """With a digest of the code, since the sites' plans must be the very same."""
    root = Path(__file__).parents[1]
    code = "".join(file.read_text("utf-8") for file in sorted(root.rglob("*.py")))
    return f"{__version__}+{hashlib.sha256(code.encode()).hexdigest()[:8]}"


class Terms(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True)

    version: str
    study: Annotated[str, Field(pattern="^[0-9a-f]{8,64}$")]
    sites: Annotated[list[str], Field(min_length=1, max_length=1000)]
    settings: dict[str, Any]
    sizes: list[Annotated[int, Field(ge=1, le=10**9)]] = []  # that train; empty until all are known
    held_out: Annotated[int, Field(ge=0, le=10**9)] = 0  # at all the sites together
    estimated: bool = False  # whether some of the declarations are the sites' estimates

    @cached_property
    def setup(self) -> Setup:
        return setup_of(self.settings)

    def estimator(self, streams: Streams) -> PrivateSchema:
        """It has half of the held-out rows' budget, and the scores have the rest."""
        half = self.setup.job.privacy.share(0.5)
        return PrivateSchema(half.epsilon, half.delta, self.setup.job.mechanism.neighbours, streams)


class Study:
    """The plan, and the model's inputs and outputs. It reads no row."""

    def __init__(self, terms: Terms) -> None:
        self.terms, setup, count = terms, terms.setup, len(terms.sites)
        self._knots = knots_for(setup, sum(terms.sizes), lambda: count)
        blank = pd.DataFrame(columns=tables.columns_of(setup), dtype="str")
        self.data = data = self.table(blank, np.zeros(0, bool), tables.declarations(setup))
        job = replace(setup.job, task=setup.job.task.fitted(data), nodes=count)
        self.job = job = replace(job, earlier=self._held_out_entries())
        check_data(job, setup.assembly, data, sum(terms.sizes))
        outputs = job.task.outputs(data.classes)
        self.architecture = job.model.build(data.inputs, outputs, job.task.loss)
        weights, squared_norm = len(self.architecture.order()), 1 + data.encoding.squared_norm
        self.plan = plan(job, Sizes(terms.sizes, outputs, weights, squared_norm), Streams(0))
        self.together = self.plan.assembly.steps_together
        std = job.earlier[-1].noise_multiplier * job.trust.among(count).sharing(count).whole
        self.bins, none = scores.bins_for(terms.held_out, std), np.zeros((0, outputs))
        self.histograms = scores.histograms(job.task, data, data.test, none, self.bins)

    def table(self, frame: pd.DataFrame, held_out: np.ndarray, known: Declarations) -> Dataset:
        setup = self.terms.setup
        data = tables.table_of(setup, frame, held_out, known)
        return with_curves(setup, encoded(data, setup.job.task.fitted(data)), self._knots, None)

    def _held_out_entries(self) -> tuple[Entry, ...]:
        terms, count = self.terms, len(self.terms.sites)
        job, trust = terms.setup.job, terms.setup.job.trust.among(count)
        entry = Gaussian().calibrate(job.privacy.share(0.5 if terms.estimated else 1), 1)
        entry = replace(entry, purpose=SCORES, rows="held_out", rounds=(job.rounds,))
        entries = [replace(entry, sharing=trust.sharing(count)) if trust.shares_noise else entry]
        entries = [terms.estimator(Streams(0)).entry] * terms.estimated + entries
        return tuple(replace(each, unit=terms.setup.assembly.unit) for each in entries)

    @property
    def steps(self) -> int:
        """The exchanges of weights in a round."""
        return self.plan.clients[0].schedule.steps if self.together else 1

    def bound(self, purpose: str, weights: np.ndarray) -> float:
        """On any number in a secure sum, so that none wraps around."""
        entry, training = self.plan.ledger.find(purpose), self.plan.job.training
        assert entry
        rows = self.terms.held_out if purpose == SCORES else sum(self.terms.sizes)
        # No release is cut into more than 16 parts, each with four times the noise.
        most = rows + _FAR * 4 * entry.noise_multiplier * math.sqrt(entry.sharing.clients)
        if purpose != "training":
            return most
        schedule = self.plan.clients[0].schedule
        gradient = most * schedule.clip_norm / schedule.batch_size
        return training.lr * (gradient + training.l2 * float(abs(weights).max()))
