"""Correlated noise as the engines and the server add it, held to the strategy's dense matrix."""

from dataclasses import dataclass, replace
from itertools import pairwise

import dp_accounting as dp
import numpy as np
import pandas as pd
import pytest

import fl_dp
from fl_dp.accounting.banded import Banded
from fl_dp.accounting.correlation import Cycle
from fl_dp.arrays import fetch
from fl_dp.config.parsing.python import axes_from
from fl_dp.engines.augmentation import Augment
from fl_dp.engines.draws import batch_of
from fl_dp.errors import FlDpError
from fl_dp.extend import (
    Algorithm,
    ClientLevel,
    Correlated,
    Correlation,
    DpSgd,
    Finetune,
    Participation,
    PrivacyMechanism,
    SampledGaussian,
    SecureSum,
    WholeRun,
)
from fl_dp.federated import rounds
from fl_dp.federated.run import Run
from fl_dp.federated.server import State
from fl_dp.federated.training import Training
from fl_dp.methods.newton.algorithm import Newton
from fl_dp.network.settings import study_for_sites
from fl_dp.runner.checkpoint import Checkpoint
from fl_dp.streams import Streams
from tests.builders import EQUAL, budget, job, started, synthetic, trained
from tests.correlated import DpFtrl, Tree, banded_strategy, tree_strategy
from tests.network.sites import STUDY
from tests.stored import privacy_of

TENSOR = "tensor", "cpu"
DATA = synthetic(rows=290)
BLANK = synthetic(rows=96, features=10_000, density=0)  # so noise alone moves 20,000 weights
BANDS = DpSgd(bands=3)
FIXED = replace(budget(), noise_multiplier=2.0)
BY_CLIENTS = {"mechanism": ClientLevel(0.25, bands=3), "algorithm": EQUAL, "nodes": 24}


def steps_a_round(count):
    return Training(lr=1.0, batch_size=8, local_epochs=1, l2=0.0, local_steps=count)


def moves_by_round(settings, on=TENSOR):
    """Train, and return how far each round moved the weights that no row touches."""
    (run,) = started(BLANK, settings, on=on)
    weights = [fetch(run.state.weights)]
    for _ in rounds.train([run], run.engine):
        assert not run.failure
        weights.append(fetch(run.state.weights))
    moves = np.diff(weights, axis=0).reshape(settings.rounds, 2, -1)[..., :-1]
    return run, moves.reshape(settings.rounds, -1)


def strategy_of(entry):
    if isinstance(entry.cycle.correlation, Tree):
        return tree_strategy(entry.steps)
    return banded_strategy(entry.cycle)


def assert_white(noise):
    np.testing.assert_allclose(noise @ noise.T / noise.shape[1], np.eye(len(noise)), atol=0.045)


@pytest.mark.parametrize("mechanism", [BANDS, DpFtrl()])
@pytest.mark.parametrize(
    ("engine", "changes"),
    [
        ("tensor", {}),
        ("opacus", {}),
        ("tensor", {"seed": None}),
        ("tensor", {"nodes": 4, "trust": SecureSum(steps=None, colluders=1, dropouts=0)}),
        ("tensor", {"privacy": replace(budget(), clipping="adaptive")}),
    ],
)
def test_the_strategy_makes_the_engines_noise_independent(mechanism, engine, changes):
    settings = job(
        mechanism=mechanism, training=steps_a_round(1), rounds=11, **{"nodes": 1} | changes
    )
    run, moves = moves_by_round(settings, (engine, "cpu"))
    entry = run.clients[0].ledger.training
    clip_norms = np.array([[metrics["training/clip_norm"]] for metrics in run.state.history])
    std = entry.noise_multiplier * clip_norms / 8 * (4 / 3 if "trust" in changes else 1) ** 0.5
    assert_white(strategy_of(entry) @ (moves / std))


@pytest.mark.parametrize("mechanism", [BANDS, DpFtrl()])
def test_a_client_that_sits_out_rounds_goes_on_where_it_stopped(mechanism):
    algorithm = Algorithm("size", participation=0.5)
    settings = job(
        mechanism=mechanism, algorithm=algorithm, training=steps_a_round(5), rounds=8, nodes=2
    )
    run, moves = moves_by_round(settings)
    for client in run.clients:
        entry = client.ledger.training
        sums = np.kron(np.eye(4), np.ones(5)) @ np.linalg.inv(strategy_of(entry))
        unit_moves = moves[np.array(entry.rounds) - 1] * 8 / entry.noise_multiplier
        assert_white(np.linalg.solve(np.linalg.cholesky(sums @ sums.T), unit_moves))


@pytest.mark.parametrize("clipping", ["fixed", "adaptive"])
def test_the_strategy_makes_the_servers_noise_independent(clipping):
    privacy = replace(budget(), clipping=clipping)
    settings = job(training=steps_a_round(1), rounds=10, privacy=privacy, **BY_CLIENTS)
    run, moves = moves_by_round(settings, ("lanes", "cpu"))
    entry = run.clients[0].ledger.training
    clip_norms = np.array([[metrics["training/clip_norm"]] for metrics in run.state.history])
    share = 1.0 if clipping == "fixed" else 0.95
    std = entry.noise_multiplier * clip_norms / 6 * (24 / share) ** 0.5  # each client adds its own
    assert_white(banded_strategy(entry.cycle) @ (moves / std))


def batches_of(run, whose):
    """Mark the units in each of the first client's batches, as (steps, units)."""
    taken = []
    for number in range(1, run.job.rounds + 1):
        lane = run.clients.lanes(run.broadcast()._replace(number=number))[0]
        batches = (whose[batch_of(lane, step)] for step in range(lane.schedule.steps))
        taken += [np.bincount(batch, minlength=whose.max() + 1) for batch in batches]
    return np.array(taken)


def assert_cyclic_sample(taken, bands, rate):
    assert taken.mean() == pytest.approx(rate, rel=0.08)
    groups = [set(np.flatnonzero(steps) % bands) for steps in taken.T]
    assert max(map(len, groups)) == 1 and len(set().union(*groups)) == bands


@pytest.mark.parametrize("unit", ["row", "person"])
def test_each_row_or_person_keeps_to_its_own_steps(unit):
    whose = np.arange(600) // (3 if unit == "person" else 1)
    data = replace(synthetic(600), person="who", cells=pd.DataFrame({"who": whose}))
    settings = {"privacy": replace(budget(), unit=unit), "nodes": 1, "rounds": 8}
    banded, tree = (
        started(data, job(mechanism=m, **settings), on=TENSOR)[0] for m in (BANDS, DpFtrl())
    )
    assert_cyclic_sample(batches_of(banded, whose), 3, 16 / (whose.max() + 1))
    first, *later = np.split(batches_of(tree, whose), 8)
    assert (first.sum(axis=0) == 1).all() and all((epoch == first).all() for epoch in later)


def test_clients_keep_to_their_own_rounds():
    (run,) = started(DATA, job(rounds=90, **BY_CLIENTS))
    taken = [run.clients.gate.private_sum(-1, number).sample(24) for number in range(1, 91)]
    assert_cyclic_sample(np.array(taken), 3, 0.25)


def test_a_rows_group_is_its_own_coin():
    cycle = Cycle.of(Tree(), 0.1, 30)
    groups = cycle.groups_of(5000, Streams(0, 1, 1))
    np.testing.assert_array_equal(cycle.groups_of(5001, Streams(0, 1, 2))[:-1], groups)
    assert np.mean([a == b for a, b in pairwise(groups)]) == pytest.approx(0.1, abs=0.015)
    assert (cycle.groups_of(5000, Streams(0, 2, 1)) == groups).mean() < 0.12


JITTER = Augment(lambda row, uniform: row + uniform(row.shape))
AUGMENTED = {"mechanism": BANDS, "training": Training(0.3, 16, 1, 0.0, augment=JITTER)}


@pytest.mark.parametrize(
    "changes", [{"mechanism": BANDS}, {"mechanism": DpFtrl()}, BY_CLIENTS, AUGMENTED]
)
def test_a_run_resumes_exactly(changes, tmp_path):
    settings = job(rounds=5, **changes)
    (whole,) = started(DATA, settings, on=TENSOR)
    progress = rounds.train([whole], whole.engine)
    next(progress), next(progress)
    weights, memory = fetch([whole.state.weights, whole.whole_memory])
    state = State(0, weights, memory, whole.state.history, whole.state.times)
    Checkpoint("attempt", [], state).save(tmp_path / "saved.npz")
    list(progress)
    resumed = Run(settings, DATA, Checkpoint.load(tmp_path / "saved.npz").state)
    list(rounds.train([resumed], whole.engine))
    assert resumed.rounds_done == 5
    np.testing.assert_array_equal(resumed.state.weights, whole.state.weights)


def test_jobs_give_in_one_pack_what_the_reference_gives_for_each():
    tuned = Finetune("size", rounds=2, lr=0.1, noise=True)
    jobs = [job(mechanism=mechanism) for mechanism in (DpSgd(), BANDS, DpSgd(bands=5), DpFtrl())]
    jobs += [job(1.0, mechanism=BANDS), job(mechanism=BANDS, algorithm=tuned)]
    for run, settings in zip(trained(DATA, *jobs, on=TENSOR), jobs, strict=True):
        alone = trained(DATA, settings, on=("opacus", "cpu"))
        assert run.rounds_done == 2
        np.testing.assert_allclose(run.state.weights, alone.state.weights, atol=2e-5)
    assert run.clients[0].ledger.training.cycle.steps == 4 * 7


def test_a_job_keeps_its_own_turn_of_the_groups_beside_one_that_is_further_on():
    settings = {"mechanism": BANDS, "training": steps_a_round(4), "nodes": 2}
    every_round = job(rounds=3, **settings)
    every_other = job(rounds=6, algorithm=Algorithm("size", participation=0.5), **settings)
    _, packed = trained(DATA, every_round, every_other, on=TENSOR)
    alone = trained(DATA, every_other, on=TENSOR)
    np.testing.assert_allclose(packed.state.weights, alone.state.weights, atol=1e-6)


def test_the_server_divides_by_the_expected_size_of_a_group():
    class ByTree(ClientLevel):
        correlation = Tree()

    changes = BY_CLIENTS | {"mechanism": ByTree(0.3)}  # which makes four groups of 24 clients
    run, moves = moves_by_round(job(rounds=2, **changes), ("lanes", "cpu"))
    sigma = run.clients[0].ledger.training.noise_multiplier
    assert moves[0].std() == pytest.approx(sigma * 24**0.5 / 6, rel=0.02)


@pytest.mark.parametrize("mechanism", [BANDS, DpFtrl()])
def test_training_fills_what_the_statistics_leave(mechanism):
    settings = job(mechanism=mechanism, privacy=budget(1.0, accountant="pld"), calibration="auto")
    ledger = Run(settings, DATA).clients[0].ledger
    assert ledger.training.covers and 0.99 <= ledger.epsilon() <= 1


def test_one_band_is_the_plain_job_and_more_are_stored_with_their_ledger(small):
    settings = *small, "epsilon=2", "training.batch_size=16"
    plain = fl_dp.run(*settings)
    runs = fl_dp.sweep(*settings, "mechanism.bands=1,2", n_jobs=1)
    one, two = runs.sort_values("mechanism.bands").to_dict("records")
    assert one["run_id"] == plain["run_id"].item() != two["run_id"]
    assert (one["engine"], two["engine"]) == ("lanes", "tensor")
    client = privacy_of(two["run_id"])["clients"][0]
    assert client["groups"] == 2 and 0.9999 < client["sensitivity"] <= 1


def test_the_automatic_rate_and_clip_norm_follow_the_noise_that_stays():
    def noise_and_step(mechanism):
        automatic = frozenset({"training.lr", "privacy.clip_norm"})
        settings = job(0.5, mechanism=mechanism, automatic=automatic, nodes=1, rounds=10)
        run = Run(settings, synthetic(320))
        return run.clients[0].ledger.training, run.job.training.lr * run.job.privacy.clip_norm

    (plain, plain_step), (tree, tree_step) = map(noise_and_step, (DpSgd(), DpFtrl()))
    by_round = np.kron(np.eye(10), np.ones(20)) @ np.linalg.inv(tree_strategy(200))
    ratio = tree.noise_multiplier * np.linalg.norm(by_round) / (plain.noise_multiplier * 200**0.5)
    assert ratio > 2 and plain_step / tree_step == pytest.approx(ratio)


def test_real_sites_refuse_bands():
    with pytest.raises(FlDpError, match=r"mechanism\.bands=2"):
        study_for_sites(axes_from([STUDY | {"mechanism.bands": 2}], {}, sweeps=False))


def test_a_mechanism_of_ones_own_can_correlate_what_its_postprocessor_releases():
    class Updates(PrivacyMechanism):
        guarantee, reads = "proved", ("epsilon", "delta")

        def cost(self, job, schedule, classes):
            return Correlated(Tree())

        def protect(self, parts, job):
            return replace(parts, postprocessors=(self.send,))

        def send(self, models, round):  # in two halves, which must not share their noise
            private, nothing = round.private_sum(0), np.zeros(models.shape[1] // 2)
            halves = [private.release(nothing, 1.0, 0.5) for _ in range(2)]
            return round.weights + np.concatenate(halves)[None]

    run, moves = moves_by_round(job(mechanism=Updates(), nodes=1, rounds=7), ("lanes", "cpu"))
    unit = tree_strategy(7) @ moves / (run.clients[0].ledger.training.noise_multiplier * 2**0.5)
    assert_white(np.vstack(np.split(unit, 2, axis=1)))


class Half(Participation):
    def sample(self, round):
        return round.scheduled[::2]


class Choosy(Algorithm):
    def configure(self, parts):
        return replace(parts, participation=Half())


class Undeclared(DpSgd):
    def cost(self, job, schedule, classes):
        return Correlated(Banded(2), schedule.sample_rate, schedule.steps)


class Uncharged(DpFtrl):
    def cost(self, job, schedule, classes):
        return SampledGaussian(schedule.sample_rate, schedule.steps)


@dataclass(frozen=True)
class Distant(Correlation):
    def gaussians(self, step):
        return {step: 1.0} | ({step - 300: -0.5} if step >= 300 else {})


class OfReplaced(DpSgd):
    def cost(self, job, schedule, classes):
        def event(sigma):
            return dp.SampledWithoutReplacementDpEvent(100, 10, dp.GaussianDpEvent(sigma))

        return WholeRun(event, SampledGaussian(schedule.sample_rate, schedule.steps))


class ReplacedRows(OfReplaced):
    neighbours = "replace"


class ReplacedClients(ClientLevel):
    neighbours = "replace"


class StatedBands(ClientLevel):
    def cost(self, job, schedule, classes):
        return Correlated(Banded(2), self.sample_rate)


class Forgetless(DpSgd):
    correlation = Distant()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (lambda: {"mechanism": DpSgd(bands=0)}, "mechanism.bands=0"),
        (lambda: {"mechanism": ClientLevel(0.5, bands=3)}, "sample_rate to at most 1/3"),
        (lambda: {"mechanism": DpFtrl(bands=2)}, "in another way"),
        (lambda: {"algorithm": Choosy("size")}, "Half could leave out steps"),
        (lambda: {"trust": SecureSum(steps=9, colluders=1, dropouts=1)}, "trust.dropouts=1"),
        (lambda: {"privacy": budget(composition="basic")}, "privacy.composition=basic"),
        (lambda: {"algorithm": Newton("size"), "rounds": 1, "l2": 0}, "mechanism.bands=1"),
        (lambda: {"mechanism": Undeclared()}, "Undeclared.cost must be Correlated"),
        (lambda: {"mechanism": Uncharged()}, "Uncharged.cost must be Correlated"),
        (
            lambda: {"mechanism": OfReplaced(), "privacy": FIXED, "nodes": 1},
            "only for replaced rows",
        ),
        (lambda: {"mechanism": ReplacedRows(), "privacy": FIXED}, "twice as far"),
        (lambda: BY_CLIENTS | {"mechanism": ReplacedClients(0.5)}, "twice as far"),
        (
            lambda: (
                BY_CLIENTS
                | {"mechanism": StatedBands(0.5)}
                | {"trust": SecureSum(steps=9, colluders=1, dropouts=1)}
            ),
            "trust.dropouts=1",
        ),
        (lambda: {"mechanism": Forgetless(), "rounds": 100}, "300 earlier vectors"),
    ],
)
def test_what_would_break_the_guarantee_is_refused_before_training(changes, message):
    with pytest.raises(FlDpError, match=message):
        Run(job(**{"mechanism": BANDS} | changes()), DATA)
