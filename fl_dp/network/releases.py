"""All that a site works out from its rows in one study. Each result has its noise."""

from dataclasses import replace

import numpy as np

from fl_dp.accounting.entry import Entry, Sharing
from fl_dp.accounting.ledger import Ledger
from fl_dp.accounting.private_sum import PrivateSum
from fl_dp.data.dataset import Dataset
from fl_dp.engines.select import Placement, make_engine
from fl_dp.evaluation.held_out import HeldOut
from fl_dp.federated import recalibration
from fl_dp.federated.clients import Clients
from fl_dp.federated.messages import Broadcast, Question
from fl_dp.federated.plan import Plan
from fl_dp.federated.statistics import Steering
from fl_dp.network import scores
from fl_dp.network.terms import SCORES, Study
from fl_dp.network.wire import Message, RefusalError
from fl_dp.streams import Streams

_LARGEST = 1e3  # of a number from the coordinator, so that no row's gradient overflows


class Releases:
    """It runs the simulation's `Clients`, which here holds one client."""

    def __init__(
        self, study: Study, index: int, data: Dataset, units: tuple[np.ndarray, ...], seed: int
    ) -> None:
        """`units` has whose each training row is, and whose each held-out row is."""
        self._study, self._seed, self._site = study, seed, index
        self._plan = _with_one_share(study, index) if study.together else study.plan
        self._index = 0 if study.together else index
        firsts = np.unique(units[1], return_index=True)[1]
        self.data = data = replace(data, test=data.test[firsts])
        people = units[0] if study.plan.assembly.unit == "person" else None
        rows = {self._index: np.arange(len(data.train))}
        if study.together:  # where all are client 0, one fixed seed would give all the same noise
            seed = type(seed)(seed + index)
        self._clients = Clients(self._plan, data, rows, seed, people)
        self._clients.move_to(make_engine(Placement("lanes", "cpu"), data, study.architecture))
        self._means: tuple[np.ndarray, recalibration.Ask] | None = None
        self.exact: dict[str, float] = {}  # its own metrics, which never leave

    def covers(self, purpose: str, round: int, step: int) -> bool:
        """Whether the plan's ledger has this release."""
        last = self._plan.job.rounds
        steps = {"training": self._study.steps, recalibration.KEY: recalibration.STEPS}
        first = 1 if purpose in ("training", "statistics") else last
        planned = self._plan.ledger.find(purpose) is not None and purpose != "schema"
        return planned and first <= round <= last and 0 <= step < steps.get(purpose, 1)

    def weights(self, request: Message) -> np.ndarray:
        return request.array("weights", (self._plan.weights,), _LARGEST).astype(np.float32)

    def make(self, purpose: str, round: int, step: int, request: Message) -> np.ndarray:
        weights = self.weights(request)
        if purpose == "training":
            return self._trained((round - 1) * self._study.steps + step + 1, weights, request)
        if purpose == "statistics":
            parts, groups = self._plan.parts, len(self.data.groups)
            memories = [each.init(1, groups) for each in parts.controllers]
            return self._clients.answer(Question(round, weights, memories))[0].values[0]
        return (self._scores if purpose == SCORES else self._sums)(weights, request)

    def _trained(self, number: int, weights: np.ndarray, request: Message) -> np.ndarray:
        """Its model or, under a secure sum, its part of the one step that all take together."""
        step, drifts = self._plan.parts.step, None
        if self._plan.parts.controllers:
            given = request.array("group_weights", (len(self.data.groups), 2), _LARGEST)
            step = replace(step, group_weights=tuple(map(tuple, given.tolist())))
        if self._plan.parts.drift and "drift" in request.arrays:
            drifts = request.array("drift", weights.shape, _LARGEST).astype(np.float32)[None]
        steering = Steering(step, self._plan.job.privacy.clip_norm)
        broadcast, clients = (
            Broadcast(number, weights, [self._index], steering, drifts),
            self._clients,
        )
        model = clients.reply(broadcast, clients.engine.train(clients.lanes(broadcast))).models[0]
        sizes = self._study.terms.sizes
        share = sizes[self._site] / sum(sizes)
        return share * (model.astype(float) - weights) if self._study.together else model

    def _fit(self, request: Message) -> dict[str, np.ndarray]:
        shapes = {"slope": (1,), "offsets": (self._plan.outputs,)}
        return {name: request.array(name, shape, _LARGEST) for name, shape in shapes.items()}

    def _sums(self, weights: np.ndarray, request: Message) -> np.ndarray:
        """For recalibration. Its steps draw their noise in turn from one stream."""
        centre = request.array("centre", (self._plan.outputs,), _LARGEST)
        terms = recalibration.Terms(self._plan.job.task, self._fit(request), centre)
        self._means = self._means or (weights, self._clients.means(weights, recalibration.STEPS))
        if not np.array_equal(self._means[0], weights):
            raise RefusalError("All steps of recalibration must be about one model.")
        return self._means[1](terms)[0] * self._study.terms.sizes[self._site]

    def _scores(self, weights: np.ndarray, request: Message) -> np.ndarray:
        job, data, engine = self._plan.job, self.data, self._clients.engine
        fit = self._fit(request) if "slope" in request.arrays else None
        outputs = recalibration.outputs_of(
            job.task, engine.scores(weights[None], held_out=True), fit
        )
        assert data.test.blank is not None
        rows, outputs = data.test.without_blanks(), outputs[:, ~data.test.blank]
        counts = scores.histograms(job.task, data, rows, outputs[0], self._study.bins)
        if len(rows):
            own = HeldOut.of(data, rows, self._study.architecture.loss, engine.put, job.task)
            summary = job.metrics.summarise(outputs, job.task.predict(outputs), own)
            self.exact = job.metrics.metrics({name: a[0] for name, a in summary.items()}, own)
        entry = self._plan.ledger.find(SCORES)
        assert entry
        private = PrivateSum(entry, Streams(self._seed, self._site), one_client=True)
        each = (private.release(own, 1, 1 / len(counts), SCORES) for own in counts.values())
        return np.concatenate([own.ravel() for own in each])


def _with_one_share(study: Study, index: int) -> Plan:
    """The plan of all the sites together, as one of them carries it out: on its own rows, with
    its own share of the noise, and one step at a time."""

    def share(entry: Entry) -> Entry:
        sigma = entry.noise_multiplier / entry.sharing.honest**0.5
        steps = len(entry.spent) if entry.purpose == "training" else entry.steps
        return replace(entry, noise_multiplier=sigma, steps=steps, sharing=Sharing())

    whole, size = study.plan.clients[0], study.terms.sizes[index]
    steps, ledger = (
        replace(whole.plain_steps, rows=size),
        Ledger(tuple(map(share, whole.ledger.entries))),
    )
    own = replace(whole, size=size, plain_steps=steps, ledger=ledger, members=1)
    return replace(study.plan, clients=[own])
