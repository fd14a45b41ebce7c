import math
import tracemalloc
from dataclasses import dataclass, replace

import numpy as np
import pytest
from sklearn.metrics import accuracy_score
from sklearn.svm import LinearSVC

from fl_dp.arrays import fetch
from fl_dp.audits.canary import Canary
from fl_dp.audits.membership import Membership
from fl_dp.data.partitions import Dirichlet
from fl_dp.engines import chunks
from fl_dp.engines.cpu.engine import CpuLanes
from fl_dp.errors import FallbackWarning
from fl_dp.extend import Participation
from fl_dp.federated import rounds
from fl_dp.federated.algorithm import Algorithm
from fl_dp.federated.mechanism import PrivacyMechanism
from fl_dp.federated.run import Run
from fl_dp.methods.client_level import ClientLevel
from fl_dp.methods.dpsgd import ClipOnly
from fl_dp.methods.fairfed import FairFed
from fl_dp.methods.fedadam import FedAdam
from fl_dp.methods.fedavgm import FedAvgM
from fl_dp.methods.group_thresholds import OddsThresholds
from fl_dp.methods.rate_constraint import Odds
from fl_dp.methods.reweigh import Reweigh
from fl_dp.methods.scaffold import Scaffold
from fl_dp.models.dense import Mlp, Svm
from fl_dp.runner.checkpoint import Checkpoint
from tests.builders import budget, job, started, synthetic, trained

DATA = synthetic()


@pytest.mark.parametrize("weighting", ["size", "equal"])
def test_the_server_averages_the_local_models(weighting):
    settings = job(
        rounds=1, partition=Dirichlet(0.5), algorithm=Algorithm(weighting), local_metrics=True
    )
    (fresh,) = started(DATA, settings)
    lanes = fresh.clients.lanes(fresh.broadcast())
    local, sizes = fresh.engine.train(lanes), [len(lane.rows) for lane in lanes]
    done = trained(DATA, settings)
    expected = np.average(local, axis=0, weights=sizes if weighting == "size" else None)
    np.testing.assert_allclose(done.state.weights, expected, atol=1e-6)
    guesses = [done.architecture.scores(w, DATA.test.features).argmax(axis=1) for w in local]
    accuracy = np.mean([accuracy_score(DATA.test.labels, guess) for guess in guesses])
    assert done.state.history[0]["local/accuracy_mean"] == pytest.approx(accuracy)


def test_a_pack_trains_in_one_call_a_round_and_no_job_depends_on_it(monkeypatch):
    jobs = [job(1), job(10), job(seed=1, rounds=3), job(nodes=7), job(mechanism=PrivacyMechanism())]
    alone = [trained(DATA, each).state.weights for each in jobs]
    train, calls = CpuLanes.train, []
    monkeypatch.setattr(CpuLanes, "train", lambda self, x: calls.append(len(x)) or train(self, x))
    np.testing.assert_array_equal([run.state.weights for run in trained(DATA, *jobs)], alone)
    assert calls == [19, 19, 3]


def in_chunks_of_two(monkeypatch, *jobs, engine="lanes"):
    """The runs with room for all lanes and for two, and the lanes of each call in the second."""
    whole = [trained(DATA, each, on=(engine, "cpu")) for each in jobs]
    kind, calls = type(whole[0].engine), []
    train = kind.train
    monkeypatch.setattr(kind, "train", lambda self, x: calls.append(len(x)) or train(self, x))
    monkeypatch.setattr(chunks, "_MOST_WEIGHTS", 2 * whole[0].architecture.size)
    pack = started(DATA, *jobs, on=(engine, "cpu"))
    list(rounds.train(pack, pack[0].engine))
    for run, expected in zip(pack, whole, strict=True):
        assert not run.failure
        np.testing.assert_allclose(*fetch([run.state.weights, expected.state.weights]), atol=1e-6)
        assert run.state.history[-1] == pytest.approx(expected.state.history[-1], 1e-4, nan_ok=True)
    return calls


EQUAL = Algorithm("equal")
ADAPTIVE = replace(budget(), clipping="adaptive")


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["lanes", "tensor"])
@pytest.mark.parametrize(
    "method",
    [
        {},
        {"algorithm": FairFed("size", 1.0, 0.1)},
        {"audit": Membership(2)},
        {"mechanism": ClientLevel(0.7), "algorithm": EQUAL},
        {"mechanism": ClientLevel(0.01), "algorithm": EQUAL},
        {"mechanism": ClientLevel(1), "algorithm": EQUAL, "privacy": ADAPTIVE},
        {"mechanism": ClientLevel(1), "algorithm": EQUAL, "privacy": budget(math.inf)},
    ],
)
def test_many_clients_train_in_chunks_with_the_same_results(monkeypatch, method, engine):
    jobs = job(nodes=7, partition=Dirichlet(1), **method), job(nodes=2)
    assert max(in_chunks_of_two(monkeypatch, *jobs, engine=engine)) == 2


def test_a_part_that_needs_every_model_gets_them_all_and_its_job_shares_no_call(monkeypatch):
    jobs = job(algorithm=Scaffold("size")), job(local_metrics=True)
    jobs += (job(algorithm=Centring("size")),)
    assert in_chunks_of_two(monkeypatch, *jobs) == [3] * 6


def test_an_audit_that_watches_the_models_gets_them_all(monkeypatch):
    assert in_chunks_of_two(monkeypatch, job(audit=Canary(100))) == [3] * 2


@pytest.mark.slow
def test_a_round_holds_a_few_chunks_and_not_every_clients_model(monkeypatch):
    settings = job(nodes=200, model=Mlp((128, 128)), mechanism=PrivacyMechanism(), rounds=1)
    size = trained(DATA, settings).architecture.size
    monkeypatch.setattr(chunks, "_MOST_WEIGHTS", 4 * size)
    tracemalloc.start()
    try:
        assert trained(DATA, settings).rounds_done == 1
        assert tracemalloc.get_traced_memory()[1] < 200 * size * 4 / 2
    finally:
        tracemalloc.stop()


class Centring(Algorithm):
    def configure(self, parts):
        return replace(parts, postprocessors=(lambda models, _: models - models.mean(),))


@dataclass(frozen=True)
class Counting(Algorithm, Participation):
    calls: list

    def configure(self, parts):
        return replace(parts, participation=self)

    def sample(self, round):
        self.calls.append(round.number)
        return round.scheduled


def test_a_packed_call_that_fails_is_reported_and_calls_no_part_twice(monkeypatch):
    train = CpuLanes.train

    def fussy(self, lanes):
        if any(lane.step.lr == 0.7 for lane in lanes):
            raise MemoryError("too much")
        return train(self, lanes)

    monkeypatch.setattr(CpuLanes, "train", fussy)
    with pytest.warns(FallbackWarning, match="MemoryError: too much"):
        counted, at_fault = trained(DATA, job(algorithm=Counting("size", [])), job(lr=0.7))
    assert at_fault.failure.startswith("round 1: MemoryError('too much')")
    assert counted.rounds_done == 2 and counted.job.algorithm.calls == [1, 2]


@pytest.mark.slow
def test_a_whole_job_is_the_same_through_opacus():
    settings = job(model=Mlp((8, 4)), partition=Dirichlet(0.3))
    fast, slow = (trained(DATA, settings, on=(name, "cpu")) for name in ("lanes", "opacus"))
    np.testing.assert_allclose(fast.state.weights, slow.state.weights, atol=1e-5)


def test_infinite_epsilon_neither_clips_nor_noises_and_clip_only_clips():
    tight = budget(math.inf, clip_norm=0.01)
    jobs = (
        job(privacy=tight),
        job(mechanism=PrivacyMechanism()),
        job(privacy=tight, mechanism=ClipOnly()),
    )
    infinite, plain, clipped = trained(DATA, *jobs)
    np.testing.assert_array_equal(infinite.state.weights, plain.state.weights)
    assert np.linalg.norm(clipped.state.weights) < 0.1 * np.linalg.norm(plain.state.weights)
    assert clipped.state.history[-1]["privacy/epsilon"] == math.inf


def test_tiny_clients_train_and_empty_ones_sit_out():
    done = trained(DATA, job(nodes=200, partition=Dirichlet(0.05)))
    assert {0, 1} <= {client.size for client in done.clients} and not done.failure
    for client in done.clients:
        spent = client.ledger.epsilon()
        assert (4.95 <= spent <= 5) if client.size else spent == 0


@pytest.mark.parametrize(
    "method",
    [
        {"algorithm": FairFed("size", 0.5, 0.1)},
        {"algorithm": FedAvgM("size", 1, 0.5)},
        {"algorithm": FedAdam("size", 0.1, 0.9, 0.99, 1e-3)},
        {"algorithm": Scaffold("noise", participation=0.6)},
        {"algorithm": Reweigh("size", 0.1), "constraint": Odds(0.01, 0.3)},
        {"privacy": replace(budget(), clipping="adaptive"), "decision": OddsThresholds(0.1, True)},
    ],
)
def test_a_job_resumed_from_its_checkpoint_ends_the_same(method, tmp_path):
    data = replace(DATA, validation_rows=100)
    training = replace(job().training, average=1)
    settings = job(rounds=4, seed=None, training=training, audit=Canary(100), **method)
    (whole,) = started(data, settings, on=("tensor", "cpu"))
    progress = rounds.train([whole], whole.engine)
    next(progress), next(progress)
    weights, memory = fetch([whole.state.weights, whole.state.memory])
    Checkpoint("", [], replace(whole.state, weights=weights, memory=memory)).save(
        tmp_path / "saved"
    )
    resumed = Run(settings, data, Checkpoint.load(tmp_path / "saved").state)
    list(progress), list(rounds.train([resumed], whole.engine))
    np.testing.assert_equal(fetch(resumed.state.memory), fetch(whole.state.memory))
    np.testing.assert_equal(resumed.state.history, whole.state.history)


def test_unseeded_jobs_share_no_noise():
    first, second = trained(DATA, *[job(seed=None, nodes=1)] * 2, on=("tensor", "cpu"))
    assert not np.allclose(first.state.weights, second.state.weights, atol=1e-3)


@dataclass(frozen=True)
class Faulty(Algorithm, Participation):
    def configure(self, parts):
        return replace(parts, participation=self)

    def sample(self, round):
        raise KeyError("oops")


def test_failing_jobs_leave_their_pack_alone():
    good, diverged, faulty = trained(
        DATA, job(), job(lr=1e30, l2=1.0), job(algorithm=Faulty("size"))
    )
    assert "round 1: the weights diverged" in diverged.failure
    assert "oops" in faulty.failure
    np.testing.assert_array_equal(good.state.weights, trained(DATA, job()).state.weights)


def test_the_svm_predicts_as_scikit_learn_does():
    done = trained(DATA, job(model=Svm(), mechanism=PrivacyMechanism(), rounds=30, lr=0.1, l2=1e-3))
    ours = done.architecture.scores(done.state.weights, DATA.test.features).argmax(axis=1)
    theirs = LinearSVC().fit(DATA.train.features, DATA.train.labels).predict(DATA.test.features)
    assert np.mean(ours == theirs) > 0.96
