import copy
import math
from dataclasses import dataclass, replace

import numpy as np
import pytest
from fl_dp.engines.select import make_engine
from sklearn.metrics import accuracy_score
from sklearn.svm import LinearSVC

from fl_dp.data.partitions import Dirichlet
from fl_dp.federated import rounds
from fl_dp.federated.algorithm import FedAvg
from fl_dp.federated.mechanism import Mechanism
from fl_dp.federated.run import Federation
from fl_dp.methods.dpsgd import ClipOnly
from fl_dp.methods.fairfed import FairFed
from fl_dp.models.dense import Mlp, Svm
from tests.builders import budget, job, synthetic, trained

DATA = synthetic()


@pytest.mark.parametrize("weighting", ["size", "equal"])
def test_the_server_averages_the_local_models(weighting):
    settings = job(
        rounds=1, partition=Dirichlet(0.5), algorithm=FedAvg(weighting), local_metrics=True
    )
    fresh = Federation(settings, DATA)
    local = make_engine(fresh, "cpu").train(fresh.lanes())
    sizes = [len(lane.rows) for lane in fresh.lanes()]
    done = trained(DATA, settings)
    expected = np.average(local, axis=0, weights=sizes if weighting == "size" else None)
    np.testing.assert_allclose(done.state.weights, expected, atol=1e-6)
    guesses = [done.architecture.scores(w, DATA.test.features).argmax(axis=1) for w in local]
    accuracy = np.mean([accuracy_score(DATA.test.labels, guess) for guess in guesses])
    assert done.state.history[0]["local/accuracy_mean"] == pytest.approx(accuracy)


def test_a_job_does_not_depend_on_its_pack():
    jobs = [job(1), job(10), job(seed=1, rounds=3), job(nodes=7), job(mechanism=Mechanism())]
    for packed, each in zip(trained(DATA, *jobs), jobs, strict=True):
        np.testing.assert_array_equal(packed.state.weights, trained(DATA, each).state.weights)


def test_a_whole_job_is_the_same_through_opacus():
    settings = job(model=Mlp((8, 4)), partition=Dirichlet(0.3))
    fast, slow = (trained(DATA, replace(settings, engine=name)) for name in ("lanes", "opacus"))
    np.testing.assert_allclose(fast.state.weights, slow.state.weights, atol=1e-5)


def test_infinite_epsilon_neither_clips_nor_noises_and_clip_only_clips():
    tight = budget(math.inf, clip_norm=0.01)
    jobs = job(privacy=tight), job(mechanism=Mechanism()), job(privacy=tight, mechanism=ClipOnly())
    infinite, plain, clipped = trained(DATA, *jobs)
    np.testing.assert_array_equal(infinite.state.weights, plain.state.weights)
    assert np.linalg.norm(clipped.state.weights) < 0.1 * np.linalg.norm(plain.state.weights)
    assert clipped.state.history[-1]["privacy/epsilon"] == math.inf


def test_tiny_clients_train_and_empty_ones_sit_out():
    done = trained(DATA, job(nodes=200, partition=Dirichlet(0.05)))
    assert done.sizes.min() == 0 and 1 in done.sizes and not done.failure
    for size, plan in zip(done.sizes, done.plans, strict=True):
        assert (4.95 <= plan.ledger.spent[-1] <= 5) if size else plan.ledger.spent[-1] == 0


def test_a_job_resumed_from_its_state_ends_the_same():
    settings = job(rounds=4, seed=None, algorithm=FairFed("size", 0.5, 0.1))
    whole = Federation(settings, DATA)
    progress = rounds.train([whole], make_engine(whole, "cpu"))
    next(progress)
    resumed = Federation(settings, DATA, copy.deepcopy(whole.state))
    list(progress), list(rounds.train([resumed], make_engine(resumed, "cpu")))
    np.testing.assert_array_equal(resumed.state.weights, whole.state.weights)


def test_unseeded_jobs_share_no_noise():
    first, second = trained(DATA, job(seed=None, nodes=1), job(seed=None, nodes=1))
    assert not np.allclose(first.state.weights, second.state.weights, atol=1e-3)


@dataclass(frozen=True)
class Faulty(Mechanism):
    def participants(self, federation):
        raise KeyError("oops")


def test_failing_jobs_leave_their_pack_alone():
    good, diverged, faulty = trained(DATA, job(), job(lr=1e30, l2=1.0), job(mechanism=Faulty()))
    assert "round 1: the weights diverged" in diverged.failure
    assert "oops" in faulty.failure
    np.testing.assert_array_equal(good.state.weights, trained(DATA, job()).state.weights)


def test_the_svm_predicts_as_scikit_learn_does():
    done = trained(DATA, job(model=Svm(), mechanism=Mechanism(), rounds=30, lr=0.1, l2=1e-3))
    ours = done.architecture.scores(done.state.weights, DATA.test.features).argmax(axis=1)
    theirs = LinearSVC().fit(DATA.train.features, DATA.train.labels).predict(DATA.test.features)
    assert np.mean(ours == theirs) > 0.96
