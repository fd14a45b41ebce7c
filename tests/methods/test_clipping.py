"""Automatic and adaptive clipping, of rows' gradients and of clients' updates."""

import math
from dataclasses import replace

import numpy as np
import pytest

from fl_dp.accounting.entry import Entry
from fl_dp.accounting.ledger import Ledger
from fl_dp.accounting.schedule import Schedule
from fl_dp.federated.round import Round
from fl_dp.federated.run import Run
from fl_dp.gate.client import ClientPlan
from fl_dp.gate.gate import Gate
from fl_dp.methods.client_level import NoisyMean
from fl_dp.methods.dpsgd import ClipOnly
from tests.builders import budget, job, started, synthetic, trained
from tests.gate.stand_ins import next_lanes

DATA = synthetic(900)


@pytest.mark.parametrize("first", [0.05, 20.0])
def test_without_noise_the_clip_norm_finds_the_quantile_of_the_gradients(first):
    privacy = replace(budget(clip_norm=first), clipping="adaptive", clip_quantile=0.8)
    run = trained(DATA, job(mechanism=ClipOnly(), privacy=privacy, rounds=40, lr=0.05, l2=0.1))
    norms = run.engine.gradient_norms(run.state.weights, np.arange(900))
    curve = [metrics["training/clip_norm"] for metrics in run.state.history]
    assert curve[0] == first and curve[-1] == pytest.approx(np.quantile(norms, 0.8), rel=0.05)


def test_the_noise_follows_the_adapted_clip_norm_and_the_quantile_is_charged():
    run = trained(DATA, job(privacy=replace(budget(), clipping="adaptive"), rounds=3))
    schedule, client = next_lanes(run)[0].schedule, run.clients[0]
    assert schedule.clip_norm != 1
    assert schedule.noise_std == client.ledger.training.noise_multiplier * schedule.clip_norm
    assert client.ledger.find("statistics").spent[-1] == pytest.approx(0.05 * 5)
    assert 4.95 < run.plan.spent[-1] <= 5


def test_without_dp_nothing_is_clipped_whatever_the_setting():
    jobs = [job(privacy=replace(budget(math.inf), clipping=c)) for c in ("automatic", "adaptive")]
    plain, *others = trained(DATA, job(math.inf), *jobs)
    for run in others:
        np.testing.assert_array_equal(run.state.weights, plain.state.weights)
        assert "clipping" not in run.plan.assembly.reads


def test_automatic_clipping_reaches_the_lanes_with_a_clip_norm_of_one():
    automatic = frozenset({"privacy.clip_norm"})
    privacy = replace(budget(clip_norm=4.0), clipping="automatic")
    (run,) = started(DATA, job(1e4, privacy=privacy, automatic=automatic))
    lane = run.clients.lanes(run.broadcast())[0]
    assert lane.step.automatic_clipping and lane.schedule.clip_norm == 1
    assert not Run(job(), DATA).parts.step.automatic_clipping


def server_round(clipping, updates, sigma, number=1):
    ledger = Ledger((Entry(1.0, 1, sigma, 1e-5, "rdp", (1.0,), rounds=(number,)),))
    clients = [ClientPlan(i, 1, Schedule(1, 1.0, 1), ledger) for i in range(len(updates))]
    mean = NoisyMean(replace(budget(clip_norm=2.0), clipping=clipping, clip_quantile=0.5))
    noise_of = Gate(ledger, 0, "add_remove").private_sum
    round = Round(number, 1, 0, updates[0], clients, noise_of=noise_of)
    return mean.update(updates, round, mean.init(None))


def test_the_server_normalises_or_adapts_as_the_papers_do():
    updates = np.diag([0.5, 1.0, 1.5, 30.0])
    normalised = server_round("automatic", updates, 0.0)[0]
    np.testing.assert_allclose(normalised, 2 * np.diag(updates) / (np.diag(updates) + 0.01) / 4)
    clipped, memory = server_round("adaptive", updates, 0.0)
    np.testing.assert_allclose(clipped, np.array([0.5, 1.0, 1.5, 2.0]) / 4)
    assert memory["clip norm"] == pytest.approx(2 * math.exp(-0.2 * (0.75 - 0.5)))


def test_the_servers_sum_and_count_together_have_the_accounted_noise():
    found = [server_round("adaptive", np.zeros((50, 20)), 1.5, number) for number in range(1500)]
    of_sum = 50 * np.std([update for update, _ in found]) / 2.0
    of_count = 50 * np.std([np.log(memory["clip norm"]) / 0.2 for _, memory in found]) / 0.5
    assert (of_sum**-2 + of_count**-2) ** -0.5 == pytest.approx(1.5, rel=0.012)
    assert of_count == pytest.approx(1.5 / math.sqrt(0.05), rel=0.05)
