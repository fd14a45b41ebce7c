"""`training.schedule` and `training.warmup`."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from fl_dp.arrays import fetch
from fl_dp.errors import FlDpError
from fl_dp.federated import rounds
from fl_dp.federated.run import Run
from fl_dp.federated.training import Training
from fl_dp.methods.personal import Finetune
from fl_dp.methods.scaffold import Scaffold
from tests.builders import job, started, synthetic, trained

DATA = synthetic()
LINEAR = Training(0.4, 16, 1, 0.0, schedule="linear")


@pytest.mark.parametrize("warmup", [0.0, 0.03, 0.35])
@pytest.mark.parametrize("schedule", ["constant", "linear", "cosine"])
def test_a_rounds_rate_is_the_mean_of_pytorchs_over_its_steps(schedule, warmup):
    schedulers, steps = torch.optim.lr_scheduler, 2000
    optimizer, rising = torch.optim.SGD([torch.zeros(1)], 1.0), round(warmup * steps)
    after = {
        "constant": lambda: schedulers.ConstantLR(optimizer, 1.0),
        "linear": lambda: schedulers.LinearLR(optimizer, 1.0, 0.0, steps - rising),
        "cosine": lambda: schedulers.CosineAnnealingLR(optimizer, steps - rising),
    }[schedule]()
    rates = list((np.arange(rising) + 0.5) / max(rising, 1))
    for _ in range(steps - rising):
        rates.append(after.get_last_lr()[0])
        optimizer.step(), after.step()
    training = replace(LINEAR, schedule=schedule, warmup=warmup)
    factors = [training.lr_factor(number, 8) for number in range(1, 9)]
    np.testing.assert_allclose(factors, np.reshape(rates, (8, -1)).mean(axis=1), atol=1e-3)


@pytest.mark.parametrize("engine", ["lanes", "tensor", "opacus"])
def test_the_logged_rate_is_the_one_used_after_a_resume_too_and_costs_nothing(engine):
    settings = job(rounds=4, training=LINEAR)
    (run,) = started(DATA, settings, on=(engine, "cpu"))
    states = [run.state, *(run.state for _ in rounds.train([run], run.engine))]
    for before, after, lr in zip(states, states[1:], [0.35, 0.25, 0.15, 0.05], strict=False):
        constant = Run(job(rounds=4, training=Training(lr, 16, 1, 0.0)), DATA, before)
        resumed = Run(settings, DATA, before)
        for other in (constant, resumed):
            next(rounds.train([other], run.engine))
        np.testing.assert_allclose(fetch(constant.state.weights), fetch(after.weights), atol=1e-6)
        np.testing.assert_array_equal(fetch(resumed.state.weights), fetch(after.weights))
        logged = after.history[-1]
        assert (logged["training/lr"], logged["training/peak_lr"]) == pytest.approx((lr, 0.4))
        assert logged["privacy/epsilon"] == constant.state.history[-1]["privacy/epsilon"]


def test_scaffold_divides_an_update_by_the_rate_of_its_round():
    variates = []
    for training in (LINEAR, Training(0.3, 16, 1, 0.0)):
        (run,) = started(DATA, job(algorithm=Scaffold("size"), training=training))
        next(rounds.train([run], run.engine))
        variates.append(run.state.memory["aggregator"]["variates"])
    np.testing.assert_allclose(*variates, atol=1e-6)


def test_finetuning_does_not_take_the_last_rounds_small_rate():
    algorithm = Finetune("size", rounds=1, lr=0.2, noise=False)
    run = trained(DATA, job(algorithm=algorithm, rounds=4, training=LINEAR))
    (constant,) = started(DATA, job(algorithm=algorithm, rounds=4, lr=0.4, l2=0.0))
    expected = constant.simulation.finetuned(run.state.weights, constant.broadcast().steering)
    np.testing.assert_allclose(run.state.memory["finetuning"]["models"], expected, atol=1e-6)


def test_a_schedule_that_could_not_take_effect_is_refused():
    with pytest.raises(FlDpError, match=r"rounds=1: training\.schedule"):
        job(rounds=1, training=LINEAR)
    with pytest.raises(FlDpError, match=r"training\.warmup=100: give the share"):
        replace(LINEAR, warmup=100)
