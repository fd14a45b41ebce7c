"""The server's optimisers against PyTorch's, whose gradient is minus the mean update."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import fl_dp
from fl_dp.federated import rounds
from fl_dp.methods.fedadam import FedAdam
from fl_dp.methods.fedavgm import FedAvgM
from fl_dp.methods.fedprox import FedProx
from tests.builders import job, people, started, synthetic, trained
from tests.gate.stand_ins import next_lanes

DATA = synthetic()


def with_momentum(weights):
    return torch.optim.SGD([weights], lr=0.7, momentum=0.6)


def adam_without_bias_correction(weights):
    optimizer = torch.optim.Adam([weights], lr=0.05, betas=(0.8, 0.9), eps=0.01)
    moments = {"exp_avg": torch.zeros_like(weights), "exp_avg_sq": torch.full_like(weights, 1e-4)}
    optimizer.state[weights] = {"step": torch.tensor(1e6), **moments}
    return optimizer


@pytest.mark.parametrize(
    ("algorithm", "oracle"),
    [
        (FedAvgM("equal", 0.7, 0.6), with_momentum),
        (FedAdam("equal", 0.05, 0.8, 0.9, 0.01), adam_without_bias_correction),
    ],
)
def test_the_server_steps_as_pytorch_does_at_no_cost_in_privacy(algorithm, oracle):
    (run,) = started(DATA, job(algorithm=algorithm, rounds=5))
    weights = torch.tensor(run.state.weights, dtype=torch.float64)
    optimizer, progress = oracle(weights), rounds.train([run], run.engine)
    for _ in range(5):
        local = run.engine.train(next_lanes(run))
        weights.grad = weights - torch.tensor(local.mean(axis=0))
        optimizer.step()
        next(progress)
        np.testing.assert_allclose(run.state.weights, weights, atol=1e-5)
    assert run.clients[0].ledger == started(DATA, job(rounds=5))[0].clients[0].ledger


@pytest.mark.parametrize(("share", "count"), [(0, 1), (0.01, 1), (0.3, 3), (0.35, 4), (1, 10)])
@pytest.mark.parametrize("algorithm", [FedProx("size", 0.1), FedAvgM("size", 1, 0.5)])
def test_the_model_is_the_mean_of_the_last_rounds_and_training_is_unchanged(
    algorithm, share, count
):
    settings = job(algorithm=algorithm, rounds=10)
    (plain,) = started(DATA, settings)
    models = [plain.state.weights for _ in rounds.train([plain], plain.engine)]
    done = trained(DATA, replace(settings, training=replace(settings.training, average=share)))
    mean = np.mean(models[-count:], axis=0)
    np.testing.assert_array_equal(done.state.weights, plain.state.weights)
    np.testing.assert_allclose(done.server.model(done.state, 10), mean, atol=1e-6)
    same = [a == b for a, b in zip(done.state.history, plain.state.history, strict=True)]
    assert same == [True] * (11 - count) + [False] * (count - 1)


@pytest.mark.slow
def test_the_stored_model_is_the_averaged_one(small):
    def log_odds(*settings):
        run = fl_dp.run(*small, "mechanism=none", "calibration=none", *settings)
        return np.diff(np.log(fl_dp.load_model(run).predict_proba(people(20))))

    expected = (log_odds("rounds=3") + log_odds("rounds=4")) / 2
    np.testing.assert_allclose(log_odds("rounds=4", "training.average=0.5"), expected, atol=1e-5)
