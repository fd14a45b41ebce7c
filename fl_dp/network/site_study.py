"""A study that a site has joined: its rows behind a gate, and the queries that may be asked of it.

All that is checked here is public, so a refusal tells the coordinator nothing about a row.
"""

import hashlib
import hmac
from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from fl_dp.accounting.ledger import Ledger
from fl_dp.data.reading import cells
from fl_dp.engines.cpu.engine import CpuLanes
from fl_dp.evaluation.held_out import HeldOut
from fl_dp.federated.noisy_scores import SCORES
from fl_dp.federated.recalibration import outputs_of
from fl_dp.federated.simulated import open_gate
from fl_dp.gate.client import Client, ClientPlan, Steering
from fl_dp.gate.gate import Gate
from fl_dp.gate.query import Arrays, KeyCounts, Public, Query
from fl_dp.gate.rows import EncodedRows, FixedRows
from fl_dp.gate.sums import sensitivity_of
from fl_dp.gate.training import GRADIENTS
from fl_dp.identity import digest
from fl_dp.methods.schema_queries import SCHEMA, Cells
from fl_dp.models.dense import Network
from fl_dp.network import tables
from fl_dp.network.files import SiteFile
from fl_dp.network.masks import Masks
from fl_dp.network.schema import questions_of
from fl_dp.network.site_table import SiteTable
from fl_dp.network.spending import Charge, Spending
from fl_dp.network.terms import Study, Terms
from fl_dp.network.wire import PUBLIC, Message, RefusalError, Request, steering_in
from fl_dp.streams import Secret, Streams
from fl_dp.terminal import say

_Answer = Callable[[bytes], Message]  # reads the rows, given the digest of the request


class SiteStudy:
    """One set of terms, which the site has accepted.

    Until the terms have every site's size, it answers nothing. While they leave columns undeclared,
    it answers only about those. After that there is a `study`, and it answers what that plans.
    """

    def __init__(
        self,
        terms: Terms,
        study: Study | None,
        file: SiteFile,
        table: SiteTable,
        spending: Spending,
        mask_key: X25519PrivateKey | None,
        seed: int,
    ) -> None:
        self.terms, self.study, self._spending = terms, study, spending
        self._site, setup = terms.sites.index(file.name), terms.setup
        self._index = 0 if study and study.together else self._site  # in the plan
        self._queries: dict[str, tuple[Query, Arrays]] = {}
        self._scored: Public | None = None  # the model whose scores were asked for
        self.is_complete = False  # whether it has given the last answer that the plan has

        fraction = setup.source.test_fraction
        trains, held_out = self._sides(table)
        training_units = table.units[trains]
        firsts = np.unique(table.units[held_out], return_index=True)[1]  # one row of each unit
        self.sizes = [len(np.unique(training_units)), len(firsts)]
        if terms.sizes and (
            terms.sizes[self._site] != self.sizes[0] or terms.held_out < self.sizes[1]
        ):
            raise RefusalError("The terms misstate its size.")
        decimal, date_order = file.table.decimal_mark, file.table.date_order or "dmy"
        split = digest(table.fingerprint, decimal, date_order, fraction)
        self._terms_digest = hashlib.sha256(terms.model_dump_json().encode())
        self._charges = self._costs(split)
        spending.check(*self._charges.values())

        frame = cells.without_marks(table.frame, tables.marks(setup))
        declared = tables.declarations(setup, decimal, date_order)
        self._gate: Gate
        if study:
            data = study.table(frame, held_out, declared)
            self.data = replace(data, test=data.test[firsts])
            self._open_for_training(study, training_units, seed)
            if study.together and mask_key:
                peers = {name: file.peers[name] for name in terms.sites if name != file.name}
                self._masks = Masks(file.name, mask_key, peers)
            self._say_joined(f"{self.sizes[0]:,} to train on", data.notes)
        elif terms.sizes:
            questions, rows = questions_of(terms, declared), frame[held_out].iloc[firsts]
            held = Cells(rows[list(questions.inputs)], rows[list(questions.labels)])
            self._gate = Gate(Ledger((terms.schema_entry,)), seed, setup.job.mechanism.neighbours)
            self._gate.hold("held_out", FixedRows(self._index, held))
            self._queries = {query.key: (query, arrays) for query, arrays in questions.queries()}

    def _sides(self, table: SiteTable) -> tuple[np.ndarray, np.ndarray]:
        """Whether each row trains, and whether it is held out, which stay the same in a study."""
        key = hmac.digest(self._spending.ledger.key, self.terms.study.encode(), "sha256")
        fraction = self.terms.setup.source.test_fraction
        held_out = table.held_out(fraction, Streams(Secret.from_bytes(key)))
        return ~held_out, held_out

    def _say_joined(self, rows: str, notes: Iterable[str]) -> None:
        say(f"Joined study {self.terms.study[:8]}, with {rows}.")
        for note in notes:
            say(f"  {note}")

    def _open_for_training(self, study: Study, training_units: np.ndarray, seed: int) -> None:
        client, data = study.plan.clients[self._index], self.data
        if study.together:  # the plan has one client for all, and this site is one of its members
            steps = replace(client.plain_steps, rows=self.sizes[0])
            client = replace(client, size=self.sizes[0], plain_steps=steps, members=1)
            seed = type(seed)(seed + self._site)  # one fixed seed must not give all the same noise
        people = training_units if study.plan.assembly.unit == "person" else None
        rows = {client: np.arange(len(data.train))}
        self._gate = self._training = open_gate(study.plan, data, rows, seed, people)
        assert isinstance(study.architecture, Network)  # the settings name no other kind of model
        self._engine = CpuLanes(data, study.architecture)
        self._training.move_to(self._engine)
        party = ClientPlan.without_training(self._index, len(data.test))
        holder = Client(**vars(party), rows=np.arange(len(data.test)))
        self._gate.hold("held_out", EncodedRows(data, [holder], self._engine, held_out=True))
        self._queries = {query.key: (query, arrays) for query, arrays in study.queries()}

    def _costs(self, split: str) -> dict[str, Charge]:
        """What each part of the study is charged, by the part's name."""
        terms, privacy = self.terms, self.terms.setup.job.privacy
        costs: dict[str, tuple[str, float, float]] = {}
        if self.study:
            training = self.study.plan.clients[self._index].ledger
            scores = self.study.plan.ledger.where(purpose=SCORES)
            costs["training"] = "training", training.epsilon(), training.delta()
            costs[SCORES] = "held-out", scores.epsilon(), scores.delta()
        else:
            # Until there is a plan, training is taken to cost all that the settings allow. Without
            # the sizes, δ may still be `auto`.
            costs["intended"] = "intended", privacy.epsilon, privacy.delta if terms.sizes else 0.0
            if terms.sizes:
                costs[SCHEMA] = "held-out", terms.schema_entry.epsilon, terms.schema_entry.delta
        agreed = self._terms_digest.hexdigest()
        return {
            part: Charge(terms.study, part, *cost, split, agreed) for part, cost in costs.items()
        }

    def release(
        self, request: Request, message: Message, packed: bytes, permit: Callable[[bool], None]
    ) -> bytes:
        """The reply to a request, which is on the site's disk by now.

        `permit` is called once the request is known to be sound, and may still refuse it. It is
        told whether the request leads to a new charge.
        """
        request_digest = hashlib.sha256(self._terms_digest.digest() + packed).digest()
        # Without clipping, as under an estimator, local steps would have no noise.
        if request.query == GRADIENTS and self.study and self.study.plan.assembly.clips:
            purpose, answer = "training", self._gradients(self.study, request, message)
        elif request.query in self._queries:
            query, arrays = self._queries[request.query]
            purpose, answer = query.purpose, self._answer(query, arrays, request, message)
        else:
            raise RefusalError(f"Its plan has no query {request.query!r}.")
        noise = self._gate.private_sum(self._index, request.round, purpose)
        charge = self._charges.get(purpose) or self._charges["training"]
        permit(not self._spending.has(charge))
        self._spending.charge(charge)
        reply = self._spending.once(
            self.terms.study,
            request,
            request_digest,
            noise,
            lambda: answer(request_digest).packed(),
        )
        if purpose == SCORES:
            self._scored = self._public(arrays, request, message)
            self.is_complete |= noise.is_drawn
        return reply

    def _gradients(self, study: Study, request: Request, message: Message) -> _Answer:
        """Check a request to train, and return the function that answers it."""
        plan, weights, drift = study.plan, self._weights(message), None
        step = plan.job.training.scheduled(plan.parts.step, request.round, plan.job.rounds)
        steering = Steering(step, plan.job.privacy.clip_norm)
        if plan.parts.controllers:
            steering = steering_in(message, plan.parts.step, len(self.data.groups))
        if plan.parts.drift and "drift" in message.arrays:
            drift = message.array("drift", weights.shape)

        def own_model(request_digest: bytes) -> Message:
            lane = self._training.lane(self._index, request.round, weights, steering, drift)
            return Message({}, {"values": self._engine.train([lane])[0]})

        def masked_share(request_digest: bytes) -> Message:
            lane = self._training.one_shared_step(self._index, request.round, weights, steering)
            limit = study.sum_limit("training", steering.clip_norm, 1.0)
            (share,) = self._engine.noisy_sums([lane])
            return Message({}, {"values": self._masks.masked(share, limit, request_digest)})

        return masked_share if study.together else own_model

    def _answer(self, query: Query, like: Arrays, request: Request, message: Message) -> _Answer:
        """Check a request for a planned query, and return the function that answers it."""
        if isinstance(query, KeyCounts) and request.step:
            raise RefusalError("It counts a column's values once, since its δ covers no more.")
        public = self._public(like, request, message)

        def noisy_answer(request_digest: bytes) -> Message:
            (values,) = self._gate.ask(query, public, request.share).values
            if isinstance(query, KeyCounts):
                return Message({"keys": values.to_dict("list")})
            if self.study and self.study.together:
                sensitivity = sensitivity_of(query, self.study.job.mechanism.neighbours)
                limit = self.study.sum_limit(query.purpose, sensitivity, request.share)
                values = self._masks.masked(values, limit, request_digest)
            return Message({}, {"values": values})

        return noisy_answer

    def _public(self, like: Arrays, request: Request, message: Message) -> Public:
        arrays = {name: message.array(PUBLIC + name, like[name].shape) for name in like}
        return Public(request.round, self._weights(message) if self.study else None, arrays)

    def _weights(self, message: Message) -> np.ndarray:
        assert self.study
        return message.array("weights", (self.study.plan.weights,))

    def exact_metrics(self) -> dict[str, float]:
        """The metrics of the final model on the site's own held-out rows, which never leave it."""
        if not (self.study and self._scored):
            return {}
        job, data = self.study.plan.job, self.data
        usable = np.ones(len(data.test), bool) if data.test.blank is None else ~data.test.blank
        if not usable.any():
            return {}
        scores = self._engine.scores(self._scored.weights[None], held_out=True)[:, usable]
        outputs = outputs_of(job.task, scores, self._scored.arrays)
        rows = data.test.without_blanks()
        held_out = HeldOut.of(data, rows, job.task.loss, self._engine.put, job.task)
        summary = job.metrics.summarise(outputs, job.task.predict(outputs), held_out)
        return job.metrics.metrics({name: array[0] for name, array in summary.items()}, held_out)
