"""All that is settled before training: each client's steps and noise, and the run's ledger.

A plan follows from the settings and from public sizes. It reads no row.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any

import numpy as np

from fl_dp.accounting.after_schema import SCHEMA, entry_after, joint_entries_after
from fl_dp.accounting.costs import Gaussian
from fl_dp.accounting.entry import Entry, Sharing
from fl_dp.accounting.ledger import Ledger
from fl_dp.accounting.schedule import Schedule
from fl_dp.engines.correlated_steps import CorrelatedSteps
from fl_dp.engines.recurrence import recurrence_of
from fl_dp.errors import FlDpError
from fl_dp.federated import recalibration
from fl_dp.federated.assembly import Assembly, require_no_dropouts
from fl_dp.federated.automatic import CLIP_NORM, RATE, NoiseProfile
from fl_dp.federated.job import Job
from fl_dp.federated.parts import Parts, WeightedMean
from fl_dp.gate.client import ClientPlan
from fl_dp.gate.query import Arrays, Query
from fl_dp.streams import Streams

# The purposes of the validation rows' counts: in the last round, and in the rounds before it.
THRESHOLDS, THRESHOLDS_ON_THE_WAY = "thresholds", "thresholds on the way"

_ROWS_FOR_A_WEIGHT = 100  # with fewer, a model may overfit


@dataclass(frozen=True)
class Sizes:
    """What is public about the clients and the model."""

    clients: Sequence[int]  # each one's rows or, where ε protects people, its people
    classes: int
    weights: int
    squared_norm: float = 1.0  # of a row, as the encoding leads one to expect
    planted: Mapping[int, int] = field(default_factory=dict)  # rows that an audit adds, by client
    budgets: Mapping[int, float] = field(default_factory=dict)  # clients with an ε of their own


@dataclass(frozen=True, eq=False)
class Plan:
    """What a job will release, and with how much noise."""

    job: Job  # with a number for each setting that was `auto`
    clients: Sequence[ClientPlan]  # those that train; one for all, if they step together
    ledger: Ledger
    weights: int  # the number of the model's weights
    outputs: int
    sizes: Sequence[int]  # of the real clients

    @property
    def assembly(self) -> Assembly:
        """The job's parts and budget."""
        return self.job.assembly

    @cached_property
    def parts(self) -> Parts:
        """The parts of each round. Correlated steps get the memory that these clients need."""
        parts = self.assembly.parts
        if not parts.step_noise:
            return parts
        schedules = (client.schedule for client in self.clients)
        return replace(parts, step_noise=CorrelatedSteps.for_all(schedules))

    @cached_property
    def with_rows(self) -> list[ClientPlan]:
        """The clients that are not empty."""
        return [client for client in self.clients if client.size]

    @cached_property
    def spent(self) -> np.ndarray:
        """The worst client's ε after each round."""
        return self.ledger.where(rows="training").by_round(self.job.rounds)

    @property
    def path(self) -> float:
        """The length of SGD's path: the rate times the run's steps, averaged over the rows.

        It is infinite for a solver, and for an optimiser whose steps the rate does not bound.
        """
        if self.parts.solver or self.parts.step.has_memory:
            return math.inf
        sizes, steps = np.array([(c.size, c.plain_steps.steps) for c in self.clients]).T
        return self.job.training.lr * self.job.rounds * float(np.average(steps, weights=sizes))

    @property
    def may_overfit(self) -> bool:
        """Whether the rows are few, beside both the weights and the length of SGD's path.

        Such a model looks better on its training rows than it is, so recalibration must not
        sharpen it.
        """
        rows = sum(client.size for client in self.clients)
        return rows < _ROWS_FOR_A_WEIGHT * min(self.weights, self.path)

    def queries(self, groups: int) -> list[tuple[Query, Arrays]]:
        """The queries about training rows, besides the gradients, for data with so many groups.

        Each comes with its first public arrays. A real site takes no others, and no other shapes.
        """
        queries: list[tuple[Query, Arrays]] = [(self.parts.query, {})] if self.parts.query else []
        if estimator := self.parts.estimator:
            queries += estimator.queries(self.job.task, self.weights // self.outputs - 1)
        for controller in self.parts.controllers:
            memory = controller.init(len(self.clients), groups)
            queries.append((controller, controller.public(memory)))
        if self.assembly.calibration_share:
            arrays = recalibration.first_arrays(self.outputs)
            queries.append((recalibration.Derivatives(self.job.task), arrays))
        return queries

    def metrics(self, round: int) -> dict[str, float]:
        """What a round logs of the plan."""
        job, metrics = self.job, {"privacy/epsilon": self.spent[round - 1]}
        if round == job.rounds and any(entry.trial is not None for entry in job.earlier):
            epsilon, delta = self.ledger.where(rows="training").with_tuning(job.privacy.delta)
            metrics |= {"privacy/epsilon_with_tuning": epsilon, "privacy/delta_with_tuning": delta}
        return metrics


def plan(job: Job, sizes: Sizes, streams: Streams) -> Plan:
    """The plan of a job for clients of these sizes. `streams` decides who joins when.

    `auto` follows the noise in the local steps, so a mechanism that has its noise there is
    calibrated first. Any other is calibrated last, since its cost may depend on the rate.
    """
    real_sizes, count = sizes.clients, int(np.count_nonzero(sizes.clients))
    job = replace(job, trust=job.trust.among(count))
    if job.calibration == "auto":
        noise_in_a_mean = job.trust.sharing(count).whole / sum(real_sizes)
        share = recalibration.budget_share(job.privacy, job.mechanism.neighbours, noise_in_a_mean)
        job = replace(job, calibration_share=share)

    if job.assembly.steps_together:
        planted = {0: sum(sizes.planted.values())}
        sizes = replace(sizes, clients=[sum(real_sizes)], planted=planted)
        joined = np.ones((1, job.rounds), bool)
        clients = [replace(_clients(job, sizes, joined)[0], members=count)]
    else:
        joined = attendance(job, real_sizes, streams)
        clients = _clients(job, sizes, joined)

    if job.assembly.clips:
        clients = _with_ledgers(job, sizes, clients)
        job = _with_automatic(job, sizes, clients, joined)
        clients = [replace(client, clip_norm=job.privacy.clip_norm) for client in clients]
    else:
        job = _with_automatic(job, sizes, clients, joined)
        clients = _with_ledgers(job, sizes, clients)

    entries = [entry for client in clients for entry in client.ledger.entries]
    if job.assembly.private and job.trust.trusts_server:
        seen: Any = {"purpose": "updates", "unit": job.assembly.unit, "seen_by": ("server",)}
        entries.append(Entry.unprotected(1.0, job.rounds, job.rounds, **seen))
    if job.assembly.private and job.decision.charged:
        entries += _entries_of_thresholds(job, clients)
    in_each_ledger = _schema_of_training_rows(job)
    ledger = Ledger((*entries, *(entry for entry in job.earlier if entry is not in_each_ledger)))
    return Plan(job, clients, ledger, sizes.weights, sizes.classes, real_sizes)


def attendance(job: Job, sizes: Sequence[int], streams: Streams) -> np.ndarray:
    """Whether each client joins each round, as (clients, rounds).

    Each round takes those who have joined least so far, so that no client's budget is spread over
    more rounds than it must be. This is drawn before training and taken to be public, so no
    amplification is claimed for it.
    """
    joined, with_rows = np.zeros((len(sizes), job.rounds), bool), np.flatnonzero(sizes)
    if job.algorithm.participation == 1:
        joined[with_rows] = True
        return joined
    count = max(round(job.algorithm.participation * len(with_rows)), 1)
    turns, generator = np.zeros(len(with_rows)), streams.generator("attendance")
    for number in range(job.rounds):
        chosen = np.argsort(turns + generator.random(len(with_rows)))[:count]
        joined[with_rows[chosen], number] = True
        turns[chosen] += 1
    return joined


def _clip_norm(job: Job) -> float:
    return job.privacy.clip_norm if job.assembly.clips else math.inf


def _clients(job: Job, sizes: Sizes, joined: np.ndarray) -> list[ClientPlan]:
    """Each client with its steps and its rounds, and with an empty ledger."""
    clients = []
    for index, (size, joins) in enumerate(zip(sizes.clients, joined, strict=True)):
        rows = size + sizes.planted.get(index, 0)
        training = job.training
        if job.assembly.steps_together:
            training = replace(training, batch_size=job.trust.batch_size(training, rows))
        steps = training.steps_of(rows) if joins.any() else Schedule(rows, 0.0, 0)
        absent = frozenset((np.flatnonzero(~joins) + 1).tolist() if size else ())
        clients.append(ClientPlan(index, size, steps, Ledger(), _clip_norm(job), absent))
    return clients


def _with_automatic(job: Job, sizes: Sizes, clients: list[ClientPlan], joined: np.ndarray) -> Job:
    """The job with a clip norm, an algorithm and a rate that suit its noise, where `auto`."""
    parts = job.assembly.parts
    if job.algorithm.aggregates:
        noise = NoiseProfile.of(clients, joined, parts.aggregator, sizes.weights)
    elif job.algorithm.communicates:  # the clients' models stay near their mean
        mean = WeightedMean(job.algorithm.weighting)
        noise = replace(NoiseProfile.of(clients, joined, mean, sizes.weights), evenness=1.0)
    else:
        noise = NoiseProfile.of_own_models(clients, job.rounds)
    clip_norm, lr = job.privacy.clip_norm, job.training.lr
    if CLIP_NORM in job.automatic:
        clip_norm = noise.clip_norm(parts.step)
    training_clients = int(joined.any(axis=1).sum())
    algorithm = job.algorithm.for_noise(noise.step_noise * clip_norm, training_clients)
    if algorithm is not job.algorithm:
        job = replace(job, algorithm=algorithm)
    if not job.automatic:
        return job
    if RATE in job.automatic:
        most = job.task.most_rate(sizes.squared_norm, job.model.linear)
        lr = noise.rate(clip_norm, job.assembly.parts, most)
    privacy = replace(job.privacy, clip_norm=clip_norm)
    return replace(job, training=replace(job.training, lr=lr), privacy=privacy)


def _with_ledgers(job: Job, sizes: Sizes, clients: list[ClientPlan]) -> list[ClientPlan]:
    """The clients, each with the entries that its own ε pays for."""

    @cache
    def job_at(epsilon: float) -> Job:
        if epsilon == job.privacy.epsilon:
            return job
        return replace(job, privacy=replace(job.privacy, epsilon=epsilon))

    @cache
    def calibrated(steps: Schedule, epsilon: float, rounds: int) -> Sequence[Entry]:
        return _calibrate_after_schema(job_at(epsilon), steps, sizes.classes, rounds)

    sharing = Sharing()
    if job.mechanism.sums_clients and (job.trust.shares_noise or job.mechanism.unit == "client"):
        sharing = job.trust.sharing(sum(client.members for client in clients if client.size))
    finetuning = job.assembly.parts.finetuning
    further_rounds = finetuning.rounds if finetuning and finetuning.noise else 0

    def ledger(client: ClientPlan) -> Ledger:
        about: Any = {"client": client.index, "unit": job.assembly.unit, "sharing": sharing}
        if not client.plain_steps.steps:
            schema = _schema_of_training_rows(job) if client.size else None
            unused = (Entry.unused(), schema) if schema else (Entry.unused(),)
            return Ledger(tuple(replace(entry, **about) for entry in unused))
        rounds: tuple[int, ...] = ()  # which stands for all of them
        if client.absent or further_rounds:
            rounds = tuple(filter(client.joins, range(1, job.rounds + further_rounds + 1)))
        epsilon = sizes.budgets.get(client.index, job.privacy.epsilon)
        entries = calibrated(client.plain_steps, epsilon, len(rounds) or job.rounds)
        return Ledger(tuple(replace(e, rounds=e.rounds or rounds, **about) for e in entries))

    return [replace(client, ledger=ledger(client)) for client in clients]


def _schema_of_training_rows(job: Job) -> Entry | None:
    return Ledger(job.earlier).where(rows="training", trial=None).find(SCHEMA)


def _calibrate_after_schema(
    job: Job, steps: Schedule, classes: int, rounds: int
) -> Sequence[Entry]:
    """A client's entries, with that of a schema which has read its rows.

    Where the two cannot be composed jointly, the schema's ε and δ come off the budget first.
    """
    schema = _schema_of_training_rows(job)
    entries = _calibrate(job, steps, classes, rounds, schema)
    if not schema:
        return entries
    if SCHEMA not in entries[0].covers:
        epsilon, delta = job.privacy.epsilon - schema.epsilon, job.privacy.delta - schema.delta
        rest = replace(job, privacy=replace(job.privacy, epsilon=epsilon, delta=delta))
        entries = _calibrate(rest, steps, classes, rounds, None)
    return *entries, schema


def _calibrate(
    job: Job, steps: Schedule, classes: int, rounds: int, schema: Entry | None
) -> Sequence[Entry]:
    """The entries of a client that takes these steps in so many rounds.

    Each is within its share of the budget. Where the accountant allows, they are composed jointly.
    """
    assembly = job.assembly
    view = replace(assembly.view, rounds=rounds)
    steps = replace(steps, clip_norm=_clip_norm(job))
    cost = Gaussian() if assembly.parts.estimator else job.mechanism.cost(view, steps, classes)
    training = cost.calibrate(view.budget, rounds)
    _check_cost(job, training)
    queries_share = assembly.statistics_share + assembly.calibration_share
    if schema and assembly.parts.estimator and rounds == 1 and not queries_share:
        return [entry_after(schema, view.budget.epsilon, view.budget.delta)]
    if not ((queries_share or schema) and assembly.private):
        return [training]

    privacy = view.privacy
    if "noise_multiplier" in assembly.reads:  # the budget is then what σ makes it
        privacy = replace(privacy, epsilon=max(training.epsilon, 1e-3) / (1 - queries_share))
    releases = {"statistics": rounds, recalibration.KEY: 1}
    shares = {
        "statistics": assembly.statistics_share,
        recalibration.KEY: assembly.calibration_share,
    }
    shares = {purpose: share for purpose, share in shares.items() if share}
    of_queries = {
        purpose: Gaussian().calibrate(privacy.share(share), releases[purpose])
        for purpose, share in shares.items()
    }
    if privacy.composes_jointly:
        from fl_dp.accounting.calibration import gaussian_rounds

        if joint := joint_entries_after(schema, privacy, queries_share, cost, training):
            covers = (*shares, SCHEMA) if schema else tuple(shares)
            training = replace(joint[0], details=training.details, covers=covers)
            for purpose, share in shares.items():  # they divide the precision, 1/σ², by shares
                factor = math.sqrt(queries_share / share * releases[purpose] / rounds)
                sigma = joint[1].noise_multiplier * factor
                of_queries[purpose] = gaussian_rounds(sigma, privacy.delta, releases[purpose])
    if after_training := of_queries.get(recalibration.KEY):
        of_queries[recalibration.KEY] = replace(after_training, rounds=(job.rounds,))
    return training, *(replace(entry, purpose=purpose) for purpose, entry in of_queries.items())


def _check_cost(job: Job, training: Entry) -> None:
    """Refuse a mechanism's cost if it is not that of the releases which the job would make."""
    assembly, name = job.assembly, f"{type(job.mechanism).__name__}.cost"
    samples_rows = training.sample_rate < 1 and assembly.unit != "client"
    if samples_rows and assembly.noise_is_in_postprocessors:
        raise FlDpError(
            f"{name} claims a sample of the rows, but its noise is added to models that were "
            "trained on all of them. Return Gaussian()."
        )
    if (
        assembly.clips
        and assembly.private
        and bool(training.cycle) != bool(assembly.parts.step_noise)
    ):
        raise FlDpError(
            f"{name} must be Correlated if the mechanism has a `correlation`, and only then."
        )
    of_replaced = any(term.relation == "REPLACE_ONE" for term in training.stated)
    if of_replaced and job.mechanism.neighbours != "replace":
        raise FlDpError(
            f"{name} has an event that holds only for replaced rows. State one for blanked rows. "
            'Or, if you state a replaced row\'s sensitivity yourself, set `neighbours = "replace"`.'
        )
    if training.cycle and assembly.private:
        require_no_dropouts(job)
        recurrence_of(training.cycle.correlation, training.cycle.steps)  # which may need too much


def _entries_of_thresholds(job: Job, clients: Sequence[ClientPlan]) -> list[Entry]:
    """One release of the validation rows' counts, which leaves with the model.

    It has the least ε of any client, since a validation row may belong to any of them. Each earlier
    round makes one like it for its own metrics, and those are handed to nobody. A schema that
    asked the training rows did so before these were set aside, so they pay for it too.
    """
    privacy, schema = job.privacy, _schema_of_training_rows(job)
    budgets = [client.ledger.epsilon() for client in clients if client.plain_steps.steps]
    if "epsilon" in job.assembly.reads:
        budgets += [privacy.epsilon, *privacy.budgets.values()]
    epsilon = max(min(budgets), 1e-9)
    last = replace(entry_after(schema, epsilon, privacy.delta), rounds=(job.rounds,))
    last = replace(last, purpose=THRESHOLDS, rows="validation", unit=job.assembly.unit)
    entries = [last, replace(schema, rows="validation")] if schema else [last]
    if job.rounds == 1:
        return entries
    spent = tuple(epsilon * done for done in range(1, job.rounds))
    earlier = replace(last, steps=len(spent), spent=spent, rounds=(), seen_by=(), covers=())
    return [*entries, replace(earlier, purpose=THRESHOLDS_ON_THE_WAY)]
