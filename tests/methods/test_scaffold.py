from dataclasses import replace

import numpy as np
import pytest
from scipy.special import softmax

from fl_dp.data.partitions import Dirichlet
from fl_dp.errors import FlDpError
from fl_dp.federated.algorithm import Algorithm
from fl_dp.federated.mechanism import PrivacyMechanism
from fl_dp.federated.training import Training
from fl_dp.methods.client_level import ClientLevel
from fl_dp.methods.output import Output
from fl_dp.methods.scaffold import Scaffold
from tests.builders import job, synthetic, trained

DATA = synthetic(240, 4)
LR, L2, STEPS = 0.3, 0.1, 10


def whole_batches(algorithm, rounds):
    settings = {"mechanism": PrivacyMechanism(), "partition": Dirichlet(0.3), "nodes": 4, "seed": 1}
    training = Training(LR, 1000, STEPS, L2)
    return job(algorithm=algorithm, training=training, rounds=rounds, **settings)


def gradient(weights, rows):
    inputs = np.pad(DATA.train.features[rows], ((0, 0), (0, 1)), constant_values=1)
    errors = softmax(inputs @ weights.reshape(2, -1).T, axis=1) - np.eye(2)[DATA.train.labels[rows]]
    return (errors.T @ inputs).ravel() / len(rows) + L2 * weights


@pytest.mark.parametrize("participation", [1, 0.5])
def test_it_is_algorithm_one_of_the_paper_with_option_two(participation):
    run = trained(DATA, whole_batches(Scaffold("equal", participation=participation), 5))
    x, c, own = np.zeros(10), np.zeros(10), {c: np.zeros(10) for c in run.clients if c.size}
    for number in range(1, 6):
        moves, changes = [], []
        for client in (client for client in own if client.joins(number)):
            y = x
            for _ in range(STEPS):
                y = y - LR * (gradient(y, client.rows) - own[client] + c)
            new = own[client] - c + (x - y) / (STEPS * LR)
            moves.append(y - x), changes.append(new - own[client])
            own[client] = new
        x, c = x + np.mean(moves, axis=0), c + np.sum(changes, axis=0) / len(own)
    np.testing.assert_allclose(run.state.weights, x, atol=1e-5)


def test_it_reaches_the_pooled_optimum_from_which_fedavg_drifts():
    runs = trained(DATA, *(whole_batches(kind("size"), 60) for kind in (Scaffold, Algorithm)))
    corrected, plain = (np.linalg.norm(gradient(r.state.weights, np.arange(240))) for r in runs)
    assert corrected < 1e-4 < 1e-2 < plain


def test_it_costs_no_privacy_and_slows_the_automatic_rate_only_for_unequal_clients():
    def both(**changes):
        automatic = job(automatic=frozenset({"training.lr"}), **changes)
        return trained(DATA, replace(automatic, algorithm=Scaffold("size")), automatic)

    corrected, plain = both(partition=Dirichlet(0.1), nodes=6)
    assert [c.ledger for c in corrected.clients] == [c.ledger for c in plain.clients]
    assert corrected.job.training.lr < 0.8 * plain.job.training.lr
    corrected, plain = both()
    assert corrected.job.training.lr == pytest.approx(plain.job.training.lr)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"mechanism": ClientLevel(0.5)}, "weights all clients equally"),
        ({"mechanism": Output(1, 0.5, 0.01)}, "takes none"),
        ({"training": Training(0.1, 8, 1, 0, momentum=0.5)}, "plain SGD"),
    ],
)
def test_it_is_refused_where_it_would_leak_or_do_nothing(changes, cause):
    with pytest.raises(FlDpError, match=cause):
        job(algorithm=Scaffold("equal"), **changes)
