"""Runs one study on real sites, and stores it as any other run.

A study's id and first weights follow from its settings and the store's key. So after a restart the
coordinator asks just what it asked before, and the sites repeat their answers at no further cost.
"""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import pandas as pd
from pydantic import BaseModel, NonNegativeInt, PositiveInt

from fl_dp.accounting.budget import automatic_delta
from fl_dp.config.parsing.overrides import Axes
from fl_dp.errors import FlDpError, StoppedError
from fl_dp.federated import rounds
from fl_dp.federated.backend import Traffic
from fl_dp.federated.noisy_scores import NoisyScorer
from fl_dp.federated.run import Run
from fl_dp.federated.server import State
from fl_dp.network import schema, tables
from fl_dp.network.remote import Link, RealSites, SiteQueries, exchange
from fl_dp.network.settings import SITE_COLUMN, in_order, setup_of, study_for_sites
from fl_dp.network.terms import Study, Terms, version
from fl_dp.network.wire import Message, Notice
from fl_dp.runner.artifacts import Final
from fl_dp.runner.display import tracked
from fl_dp.runner.loading import Loaded, request_of
from fl_dp.runner.prepare import prepare, register
from fl_dp.runner.recorder import Recorder
from fl_dp.runner.worker import SYNC_SECONDS, lock_of
from fl_dp.streams import Secret
from fl_dp.tracking.runs import ENDED_EARLY_TAG, STUDY_TAG, StoredRun
from fl_dp.tracking.secret import keyed, private_file
from fl_dp.tracking.store import Store


class _Acceptance(BaseModel):
    """A site's reply to terms that it accepts."""

    sizes: tuple[PositiveInt, PositiveInt]  # of its training and its held-out rows, or people
    answered: NonNegativeInt  # how many of this study's requests it has answered


class _NoLink:
    """The link of a study that is finished without its sites."""

    greeting = b""

    def exchange(self, requests: Mapping[str, bytes]) -> dict[str, bytes]:
        raise FlDpError("no site is connected")

    def tell(self, request: bytes) -> None:
        """Nobody hears it."""


class Coordinator:
    """Agrees a study with the sites, and then trains it."""

    def __init__(self, axes: Axes, sites: list[str]) -> None:
        """It refuses here, before any site is asked, what real sites do not take."""
        (setup, settings), sites = study_for_sites(axes), in_order(sites)
        self.store = Store.at(setup.tracking.uri, str(setup.tracking.experiment)).create()
        study = keyed(self.store, "real sites", self.store.experiment, settings, sites).hex()[:32]
        self.terms = Terms(version=version(), study=study, sites=sites, settings=settings)
        self._agreed_file = self.store.state / f"{study}.terms"  # while the study is unfinished

    def finished(self) -> StoredRun | None:
        """The study's run, if it has finished already."""
        return next((r for r in self.store.tagged(STUDY_TAG, self.terms.study) if r.finished), None)

    def agree(self, link: Link) -> Study:
        """The study, once its terms are settled and saved."""
        self.settle_terms(link)
        self.store.state.mkdir(mode=0o700, parents=True, exist_ok=True)
        with private_file(self._agreed_file) as file:
            file.write(self.terms.model_dump_json().encode())
        return Study(self.terms)

    def settle_terms(self, link: Link) -> None:
        """Complete the terms with the sites' sizes, and with any schema that has to be estimated.

        Every site has accepted the terms before any of them spends anything.
        """
        accepted = self._propose(link)
        self._require_in_step(accepted)
        training, settings = [site.sizes[0] for site in accepted], self.terms.settings
        if settings["privacy.delta"] == "auto":
            settings = settings | {"privacy.delta": automatic_delta(sum(training))}
        held_out = sum(site.sizes[1] for site in accepted)
        self._propose(link, settings=settings, sizes=training, held_out=held_out)
        if any(tables.undeclared(self.terms.setup)):
            settings = schema.with_estimates(self.terms, SiteQueries(self.terms, link).ask)
            self._propose(link, settings=settings, estimated=True)

    def _propose(self, link: Link, **changes: Any) -> list[_Acceptance]:
        """Send the terms with these changes to every site, and return what each replies."""
        self.terms = Terms(**self.terms.model_dump() | changes)
        link.greeting = (message := Message(self.terms.model_dump())).packed()
        replies = exchange(link, dict.fromkeys(self.terms.sites, message), Traffic())
        return [_Acceptance.model_validate(reply.head) for reply in replies]

    def _require_in_step(self, accepted: list[_Acceptance]) -> None:
        """All sites are asked the same, one request at a time, so none can be two behind."""
        most = max(site.answered for site in accepted)
        for name, site in zip(self.terms.sites, accepted, strict=True):
            if site.answered < most - 1:
                raise FlDpError(
                    f"{name}'s ledger has {site.answered:,} of this study's answers, and another "
                    f"site's has {most:,}. It seems to have been restored from an older copy, so "
                    "nothing more was asked. It must put its latest ledger back. Otherwise, "
                    "--finish keeps the rounds so far."
                )

    def train(self, study: Study, link: Link) -> StoredRun:
        """Run the rounds that are left, and return the finished run."""
        with self._begun(study, link) as (run, recorder):
            try:
                _train(run, recorder, study.scorer, link)
            finally:  # also after Ctrl-C, while it waits for a site
                recorder.save(run, run.state)
            recorder.log(run.state)
            if run.failure:
                recorder.fail(run.failure)
                raise StoppedError(f"The run failed in {run.failure}")
            stored = self._finish(run, recorder)
        link.tell(Message(Notice(finished=True).model_dump()).packed())
        return stored

    def finish_early(self) -> StoredRun:
        """Store the model of the rounds that have been saved, without asking the sites again."""
        nothing = FlDpError("This study has no saved round in this store, so there is no model.")
        if not self._agreed_file.exists():
            raise nothing
        self.terms = Terms.model_validate_json(self._agreed_file.read_bytes())
        with self._begun(Study(self.terms), _NoLink()) as (run, recorder):
            if not run.rounds_done:
                raise nothing
            recorder.log(run.state)
            stored = self._finish(run, recorder)
        self.store.set_tags(stored.id, {ENDED_EARLY_TAG: f"{run.rounds_done} of {run.job.rounds}"})
        return self.store.run(stored.id)

    @contextmanager
    def _begun(self, study: Study, link: Link) -> Iterator[tuple[Run, Recorder]]:
        """The study's run, from its checkpoint if it has one, under the job's lock."""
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
            yield recorder.begin(start), recorder

    def _finish(self, run: Run, recorder: Recorder) -> StoredRun:
        recorder.finish(run, Final(run.models(run.state, run.rounds_done), None, {}))
        self._agreed_file.unlink(missing_ok=True)
        stored = self.finished()
        assert stored
        return stored


def _train(run: Run, recorder: Recorder, scorer: NoisyScorer, link: Link) -> None:
    """Run rounds until the last or a failure. Every few seconds, save them and tell the sites."""
    loop, due = rounds.train([run], None, scorer), time.monotonic()
    for _ in tracked(range(run.rounds_done, run.job.rounds), "Training"):
        next(loop, None)
        if run.failure:
            return
        if time.monotonic() >= due:
            recorder.save(run, run.state)
            recorder.log(run.state)
            link.tell(Message(Notice(saved=run.rounds_done).model_dump()).packed())
            due = time.monotonic() + SYNC_SECONDS
