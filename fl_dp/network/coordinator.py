"""Runs one study on real sites, and stores it as any other run.

A study's id and first weights follow from its settings and the store's key. So after a restart the
coordinator asks just what it asked before, and the sites repeat their answers at no further cost.
"""

import time
from dataclasses import replace
from typing import Any

import pandas as pd
from pydantic import PositiveInt, TypeAdapter

from fl_dp.accounting.budget import automatic_delta
from fl_dp.config.composing.composer import Composer
from fl_dp.config.parsing.overrides import Axes
from fl_dp.config.sweeps.sweep import plan_sweep
from fl_dp.data.reading import cells
from fl_dp.errors import FlDpError, StoppedError, require
from fl_dp.federated import rounds
from fl_dp.federated.backend import Traffic
from fl_dp.federated.noisy_scores import NoisyScorer
from fl_dp.federated.run import Run
from fl_dp.federated.server import State
from fl_dp.network import schema, tables
from fl_dp.network.remote import Link, RealSites, SiteQueries, exchange
from fl_dp.network.settings import FIXED, SITE_COLUMN, settings_of, setup_of
from fl_dp.network.terms import Study, Terms, version
from fl_dp.network.wire import Message
from fl_dp.runner.artifacts import Final
from fl_dp.runner.display import tracked
from fl_dp.runner.loading import Loaded, request_of
from fl_dp.runner.prepare import prepare, register
from fl_dp.runner.recorder import Recorder
from fl_dp.runner.worker import SYNC_SECONDS, lock_of
from fl_dp.streams import Secret
from fl_dp.tracking.runs import STUDY_TAG, StoredRun
from fl_dp.tracking.secret import keyed
from fl_dp.tracking.store import Store

# These say how a simulation reads, deals and examines its table, so real sites do not use them.
_OF_SIMULATION = "partition", "nodes", "seed", "device", "engine", "audit", "baselines", "report"
_OF_READING = (
    *("path", "test_path", "columns", "encoding", "sheet", "member", "decimal", "date_order"),
    *("split", "split_seed", "folds", "schema", "coarsen", "client_column", "hold_out"),
    *("drop", "log_counts", "validation_fraction"),
)


class Coordinator:
    """Agrees a study with the sites, and then trains it."""

    def __init__(self, axes: Axes, sites: list[str]) -> None:
        """It refuses here, before any site is asked, what real sites do not take."""
        setups = plan_sweep(Composer.standalone(), _for_sites(axes))
        if len(setups) > 1:
            raise FlDpError(f"These settings make {len(setups):,} jobs, and real sites run one.")
        (setup,), sites = setups, sorted(set(sites), key=cells.fold)
        require(not setup.basics.rerun, "rerun", "true", "sites answer a study only once.")
        advice = "real sites train only with DP, at a finite epsilon."
        require(setup.assembly.private, "epsilon", "inf", advice)
        self.store = Store.at(setup.tracking.uri, str(setup.tracking.experiment)).create()
        settings = settings_of(setup)
        self._key = keyed(self.store, "real sites", self.store.experiment, settings, sites)
        self.terms = Terms(
            version=version(), study=self._key.hex()[:32], sites=sites, settings=settings
        )

    def finished(self) -> StoredRun | None:
        """The study's run, if it has finished already."""
        return next((r for r in self.store.tagged(STUDY_TAG, self.terms.study) if r.finished), None)

    def agree(self, link: Link) -> Study:
        """The study, once the sites have given their sizes and any schema has been estimated.

        Every site has accepted the terms before any of them spends anything.
        """
        sizes = TypeAdapter(list[tuple[PositiveInt, PositiveInt]]).validate_python(
            self._propose(link)
        )
        training, settings = [size for size, _ in sizes], self.terms.settings
        if settings["privacy.delta"] == "auto":
            settings = settings | {"privacy.delta": automatic_delta(sum(training))}
        self._propose(link, settings=settings, sizes=training, held_out=sum(n for _, n in sizes))
        if any(tables.undeclared(self.terms.setup)):
            settings = schema.with_estimates(self.terms, SiteQueries(self.terms, link).ask)
            self._propose(link, settings=settings, estimated=True)
        return Study(self.terms)

    def _propose(self, link: Link, **changes: Any) -> list[Any]:
        """Send the terms with these changes to every site, and return the sizes that each gives."""
        self.terms = Terms(**self.terms.model_dump() | changes)
        link.greeting = (message := Message(self.terms.model_dump())).packed()
        replies = exchange(link, dict.fromkeys(self.terms.sites, message), Traffic())
        return [reply.head.get("sizes") for reply in replies]

    def train(self, study: Study, link: Link) -> StoredRun:
        """Run the rounds that are left, and return the finished run."""
        terms, store = self.terms, self.store
        where: Axes = {"tracking.uri": [store.uri], "tracking.experiment": [store.experiment]}
        setup = setup_of(terms.settings, where)
        setup = replace(setup, job=study.job, tags={STUDY_TAG: terms.study})
        names = pd.DataFrame({SITE_COLUMN: terms.sites})
        data = replace(study.data, cells=names, fingerprint=terms.study)
        sweep = prepare({setup: Loaded(setup, data, request_of(setup, study.architecture))})
        register(sweep)
        seed = Secret.from_bytes(keyed(store, "first weights", terms.study))
        recorder = Recorder(sweep.specs[0], {"device": "cpu", "engine": "lanes"})

        def start(saved: State | None) -> Run:
            state = saved or State(seed, weights=None)
            return Run(study.job, data, state, sites=RealSites(study, link, data))

        with lock_of(recorder.spec), store.reachable():
            run = recorder.begin(start)
            loop = rounds.train([run], None, NoisyScorer(study.score_queries))
            due = time.monotonic()
            for _ in tracked(range(run.rounds_done, run.job.rounds), "Training"):
                next(loop, None)
                if run.failure or run.rounds_done == run.job.rounds or time.monotonic() >= due:
                    recorder.save(run, run.state)
                    recorder.log(run.state)
                    due = time.monotonic() + SYNC_SECONDS
                if run.failure:
                    recorder.fail(run.failure)
                    raise StoppedError(f"The run failed in {run.failure}")
            recorder.log(run.state)
            recorder.finish(run, Final(run.models(run.state, run.rounds_done), None, {}))
        stored = self.finished()
        assert stored
        return stored


def _for_sites(axes: Axes) -> Axes:
    """The settings without those of a simulation, and with the features and the task stated."""
    advice = "each site has a table; name its columns, with dataset=table."
    require(
        axes.get("dataset", ["table"]) == ["table"], "dataset", axes.get("dataset", [""])[0], advice
    )
    unread = [f"dataset.{name}" for name in _OF_READING]
    kept = {
        k: v for k, v in axes.items() if k.split(".")[0] not in _OF_SIMULATION and k not in unread
    }
    kept |= {key: [value] for key, value in FIXED.items()}
    first = plan_sweep(Composer.standalone(), kept)[0]
    source = first.source
    if source.features is None:
        roles = [cells.fold(column) for column in (source.target, first.schema.event)]
        declared = [c for c in {**source.bounds, **source.categories} if cells.fold(c) not in roles]
        require(declared, "dataset.features", "null", "name the columns that the sites train on.")
        kept["dataset.features"] = [declared]
    elif not isinstance(source.features, tuple):
        kept["dataset.features"] = [[source.features]]
    if first.schema.task == "auto":
        bounded = cells.fold(source.target) in map(cells.fold, source.bounds)
        kept["dataset.task"] = ["regression" if bounded else "classification"]
    return kept
