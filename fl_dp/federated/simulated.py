"""Simulated clients: one table, dealt out among clients whose rows all lie behind one gate."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from fl_dp.accounting.ledger import Ledger
from fl_dp.arrays import Array, beside, cast, fetch
from fl_dp.data.dataset import Dataset
from fl_dp.data.encoding.sparse import SparseRows
from fl_dp.engines.lane import Engine, Lane, Trained, train_with_memory
from fl_dp.engines.step_parts import CLIENT_OPTIMIZER, CLIP_RULE, Memory, StepParts, require_like
from fl_dp.errors import FlDpError
from fl_dp.federated.backend import Broadcast, Traffic
from fl_dp.federated.client_memory import as_arrays, of_clients, stacked, with_clients
from fl_dp.federated.dealing import budgets_by_client, count_units, people_with_planted
from fl_dp.federated.job import Job
from fl_dp.federated.parts import BYTES_IN_A_NUMBER, Postprocessor
from fl_dp.federated.plan import Plan, Sizes, plan
from fl_dp.federated.round import Round
from fl_dp.gate.client import SERVER, Client, ClientPlan, People, Steering
from fl_dp.gate.private_sum import UnchargedError
from fl_dp.gate.query import Answers, Public, Query
from fl_dp.gate.training import TrainingGate
from fl_dp.streams import Streams

_ROWS_OF_A_PLANTED_PERSON = 4


def open_gate(
    plan: Plan,
    data: Dataset,
    rows: Mapping[ClientPlan, np.ndarray],
    seed: int,
    people: np.ndarray | None,
    parts: StepParts | None = None,
) -> TrainingGate:
    """The gate of some of a plan's clients, given each one's indices into the training rows.

    Where ε protects people, `people` says whose each training row is. `parts` take the place of the
    plan's, as those do that an audit watches.
    """
    # Only DP-SGD may go on to a person's other rows. Any other noise is for the first ones alone.
    draws_anew = plan.assembly.clips and not plan.parts.row_release
    clients = []
    for client, indices in rows.items():
        by_person = None if people is None else People.of(indices, people, data.train)
        if by_person:
            indices = by_person.one_row_each(Streams(seed, client.index))
        to_draw_from = by_person if draws_anew else None
        clients.append(
            Client(
                **vars(client),
                rows=indices,
                people=to_draw_from,
                whole_people=by_person,
                parts=parts or plan.parts.of_a_step,
            )
        )
    neighbours = plan.job.mechanism.neighbours
    return TrainingGate(plan.ledger, seed, neighbours, plan.assembly.private, data, clients)


class SimulatedClients:
    """The backend of a simulation. It counts what would cross a network, at four bytes a number."""

    engine: Engine

    def __init__(
        self,
        job: Job,
        source: Dataset,
        dealt: list[np.ndarray],
        seed: int,
        setup_streams: Streams,
        whole: "SimulatedClients | None" = None,
    ) -> None:
        """`dealt` has each client's rows. The clients of a fold name those of the `whole` run."""
        self.dealt, self._seed = dealt, seed
        outputs, loss = job.task.outputs(source.classes), job.task.loss
        self.architecture = job.model.build(source.inputs, outputs, loss)

        by_person = job.assembly.unit == "person"
        copies = _ROWS_OF_A_PLANTED_PERSON if by_person else 1
        data, rows = job.audit.plant(source, dealt, self.architecture, seed, copies)
        if data.width != source.width:
            self.architecture = job.model.build(data.width, outputs, loss)
        people = None
        if by_person:
            people = people_with_planted(source, data.train.canaries // copies, copies)

        counts = [count_units(indices, people) for indices in dealt]
        sizes = Sizes(
            clients=counts,
            classes=outputs,
            weights=len(self.architecture.order()),
            squared_norm=_squared_norm(job, source, dealt),
            planted={i: count_units(indices, people) - counts[i] for i, indices in enumerate(rows)},
            budgets=budgets_by_client(job, source),
        )
        self.plan = plan(job, sizes, setup_streams)
        if self.plan.assembly.steps_together:  # sorted, so that all partitions share their draws
            rows = [np.sort(np.concatenate(rows))]

        by_client = dict(zip(self.plan.clients, rows, strict=True))
        self.gate = open_gate(
            self.plan, data, by_client, seed, people, job.audit.watch(self.plan.parts.of_a_step)
        )
        if whole:
            self.gate.take_released_rows(whole.gate)
        elif release := self.plan.parts.row_release:
            self.gate.release_rows(release)
        self.data = self.gate.data
        self._traffic = Traffic()
        self._weights_at_clients: Array = None
        self.memory = self._first_memory()

    def _first_memory(self) -> dict[str, Memory]:
        weights, postprocessors = self.plan.weights, self.plan.parts.named_postprocessors
        if not (postprocessors or self.plan.parts.of_a_step.are_set):
            return {}
        of_messages = {name: part.init(weights) for name, part in postprocessors.items()}
        return stacked(
            [
                as_arrays(client.parts.first_memory(weights, client.schedule) | of_messages)
                for client in self
            ]
        )

    def __getitem__(self, index: int) -> Client:
        return self.gate.clients[index]

    def __iter__(self) -> Iterator[Client]:
        return iter(self.gate.clients.values())

    def __len__(self) -> int:
        return len(self.gate.clients)

    def move_to(self, engine: Engine) -> None:
        """Let this engine score the rows, and fine-tune on them."""
        self.engine = engine
        self.gate.move_to(engine)

    def ask(self, query: Query, public: Public, share: float = 1.0) -> Answers:
        """The gate's answers. Nothing here waits for the device."""
        answers = self.gate.ask(query, public, share)
        if answers.clients[0].index == SERVER:  # whose own rows need no message
            return answers
        numbers = sum(math.prod(array.shape) for array in public.arrays.values())
        if public.weights is not self._weights_at_clients:
            numbers += self.plan.weights
        if numbers:  # or else the query and its answer go along with the last message
            self._traffic.exchanges += 1
        self._weights_at_clients = public.weights
        numbers += math.prod(answers.values.shape[1:])
        senders = sum(client.members for client in answers.clients)
        self._traffic.bytes += BYTES_IN_A_NUMBER * senders * numbers
        return answers._replace(clients=[self.plan.clients[c.index] for c in answers.clients])

    def lanes(self, broadcast: Broadcast) -> list[Lane]:
        """The participants' local steps, or none if a solver or an estimator takes their place."""
        number, weights, participants, steering, drifts = broadcast
        for index in participants:
            if not self[index].joins(number):
                raise UnchargedError(f"client {index}'s ledger does not cover this round")
        if self.plan.parts.solver or self.plan.parts.estimator:
            return []
        lanes = [
            self.gate.lane(
                index,
                number,
                weights if weights.ndim == 1 else weights[place],
                steering,
                None if drifts is None else drifts[place],
            )
            for place, index in enumerate(participants)
        ]
        return self._with_memory(lanes)

    def _with_memory(self, lanes: list[Lane]) -> list[Lane]:
        """The lanes, each with what its client remembers for the parts of its steps."""
        if not (lanes and lanes[0].parts.are_set):
            return lanes
        parts = self.memory.keys() - self.plan.parts.named_postprocessors.keys()

        def memory_of(client: int) -> dict[str, Memory]:
            return {
                part: {name: array[client] for name, array in self.memory[part].items()}
                for part in parts
            }

        return [replace(lane, memory=memory_of(lane.streams.client)) for lane in lanes]

    def remember(self, lanes: Sequence[Lane], trained: Trained) -> None:
        """Keep the memory that these lanes of its clients ended with."""
        if trained.memories:
            for part, rows in stacked(trained.memories).items():
                self._keep(part, [lane.streams.client for lane in lanes], rows)

    def _keep(self, part: str, clients: Sequence[int], rows: Memory) -> None:
        self.memory = self.memory | {part: with_clients(self.memory[part], clients, rows)}

    def metrics(self, participants: Sequence[int]) -> dict[str, Array]:
        """What the clients' parts log about this round's participants, still on the device."""
        parts, metrics = self.plan.parts, dict[str, Array]()
        of_steps = {CLIP_RULE: parts.clip_rule, CLIENT_OPTIMIZER: parts.client_optimizer}
        for name, part in (of_steps | parts.named_postprocessors).items():
            if part and participants:
                metrics |= part.metrics(of_clients(self.memory[name], participants))
        return metrics

    def send(self, broadcast: Broadcast, trained: Array) -> Array:
        """The trained or solved models, after the postprocessors."""
        if self.plan.parts.solver:
            trained = self._solved(broadcast)
        round = Round(
            broadcast.number,
            self.plan.job.rounds,
            self._seed,
            broadcast.weights,
            self.plan.clients,
            broadcast.participants,
            clip_norm=broadcast.steering.clip_norm,
            lr=broadcast.steering.step.lr,
            noise_of=self.gate.private_sum,
        )
        models, postprocessor = trained, None
        for name, postprocessor in self.plan.parts.named_postprocessors.items():
            models = self._postprocessed(name, postprocessor, models, round)
        message_bytes: float = BYTES_IN_A_NUMBER * self.plan.weights
        if postprocessor and round.participants:  # the last one makes the message
            sizes = fetch(postprocessor.bytes(models, round))
            if np.size(sizes) not in (1, len(models)):
                raise FlDpError(
                    f"{type(postprocessor).__name__}.bytes returned {np.shape(sizes)}, and not one "
                    "number or (participants,)"
                )
            message_bytes = float(np.mean(sizes))
        self._count_training(broadcast, message_bytes)
        # The gate knows that noise was drawn, but not that it was added. Comparing the models waits
        # for the device, so only the first round does it.
        compares = round.number == 1 and self.plan.assembly.noise_is_in_postprocessors
        if compares and bool((models == trained).all(axis=1).any()):
            raise FlDpError("the mechanism's postprocessors sent a model without noise")
        return models

    def _postprocessed(self, name: str, part: Postprocessor, models: Array, round: Round) -> Array:
        before = of_clients(self.memory[name], round.participants)
        result = part.apply(models, round, dict(before))
        if not isinstance(result, tuple):
            raise FlDpError(f"{part.apply.__qualname__} must return the models and the memory")
        sent, memory = result
        if sent.shape != models.shape:
            raise FlDpError(
                f"a postprocessor returned {tuple(sent.shape)}, and not (participants, weights)"
            )
        require_like(memory, before, part.apply)
        self._keep(name, round.participants, memory)
        return cast(sent, "float32")

    def require_drawn(self, broadcast: Broadcast) -> None:
        """A mechanism's own parts could send a model without asking the gate for any noise."""
        assembly = self.plan.assembly
        if assembly.private:
            at_server = assembly.server_adds_noise
            self.gate.require_drawn(broadcast.number, broadcast.participants, at_server)

    def close(self, round: int) -> Traffic:
        """The gate draws nothing more for this round."""
        self.gate.close(round)
        traffic, self._traffic = self._traffic, Traffic()
        return traffic

    def finetuned(self, model: Array, steering: Steering) -> Array:
        """Each client's own model, trained on from the shared one after the last round.

        With noise, the steps are those that each client's ledger was charged for. Without, they
        are plain ones, and no ε covers the models.
        """
        job, finetuning = self.plan.job, self.plan.parts.finetuning
        assert finetuning
        gate = self.gate
        if not (finetuning.noise and self.plan.assembly.clips):
            plain = [
                Client(index, len(rows), job.training.steps_of(len(rows)), Ledger(), rows=rows)
                for index, rows in enumerate(self.dealt)
            ]
            gate = TrainingGate(Ledger(), self._seed, "add_remove", False, self.data, plain)
        with_rows = [index for index, client in gate.clients.items() if client.size]
        unscheduled_lr = steering.step.lr / job.training.lr_factor(job.rounds, job.rounds)
        step = replace(steering.step, lr=min(finetuning.lr, unscheduled_lr))
        steering, models = replace(steering, step=step), [model] * len(with_rows)
        for number in range(job.rounds + 1, job.rounds + finetuning.rounds + 1):
            starts = zip(with_rows, models, strict=True)
            lanes = [gate.lane(index, number, start, steering, None) for index, start in starts]
            lanes = self._with_memory(lanes)
            trained = train_with_memory(self.engine, lanes)
            self.remember(lanes, trained)
            models = trained.models
        return models

    def _solved(self, broadcast: Broadcast) -> Array:
        solver, weights = self.plan.parts.solver, fetch(broadcast.weights)
        assert solver
        models = [
            self.gate.solve(
                solver, index, broadcast.number, weights if weights.ndim == 1 else weights[place]
            )
            for place, index in enumerate(broadcast.participants)
        ]
        stacked = np.array(models, np.float32).reshape(len(models), weights.shape[-1])
        return beside(broadcast.weights, stacked)

    def _count_training(self, broadcast: Broadcast, message_bytes: float) -> None:
        """Count the models that go down to the participants, and their messages of this size."""
        plan, job = self.plan, self.plan.job
        self._weights_at_clients = broadcast.weights
        if not job.algorithm.communicates:
            return
        senders: float = sum(self[index].members for index in broadcast.participants)
        if job.mechanism.unit == "client":  # whose sample is secret, and must not show here
            senders = float(np.count_nonzero(plan.sizes))
            if job.trust.trusts_server:
                senders *= plan.with_rows[0].ledger.training.sample_rate
        exchanges = plan.clients[0].schedule.steps if plan.assembly.steps_together else 1
        models_down = job.algorithm.aggregates + bool(plan.parts.drift)
        both_ways = BYTES_IN_A_NUMBER * models_down * plan.weights + message_bytes
        self._traffic.exchanges += exchanges
        self._traffic.bytes += senders * exchanges * both_ways


def _squared_norm(job: Job, source: Dataset, dealt: list[np.ndarray]) -> float:
    """Return a rough squared norm of a row with its bias input, from which a safe rate follows.

    A value that is extreme overall, or a rare level that is stretched, may be in all the rows of
    one client. Unless its gradients are clipped, or it takes only one epoch between averages, the
    rate must allow for that, or its steps would diverge. Only a job without DP may read the rows
    to see how far.
    """
    squared_norm = 1 + (source.encoding.squared_norm or source.width)
    training = job.training
    one_epoch = job.algorithm.aggregates and training.local_epochs == 1 and not training.local_steps
    if job.assembly.clips or (one_epoch and source.stretch is None):
        return squared_norm
    if job.assembly.private:
        return squared_norm + (0 if source.stretch is None else float(source.stretch.max()) ** 2)
    features = source.train.features
    values = features.values if isinstance(features, SparseRows) else features
    of_rows = 1 + np.einsum("ij,ij->i", values, values)
    return max(squared_norm, *(float(of_rows[rows].mean()) for rows in dealt if len(rows)))
