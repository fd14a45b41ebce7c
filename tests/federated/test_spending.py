"""What runs is what is accounted: with several statistics, some of the rounds, or a given σ."""

import math
from dataclasses import dataclass, replace

import dp_accounting
import numpy as np
import pytest
from dp_accounting.pld import PLDAccountant
from hypothesis import given
from hypothesis import strategies as st

from fl_dp.audits import canary
from fl_dp.audits.canary import Canary
from fl_dp.data.partitions import Dirichlet
from fl_dp.errors import FlDpError
from fl_dp.extend import Controller, DpSgd, SampledGaussian
from fl_dp.federated.algorithm import Algorithm
from fl_dp.federated.audit import verdict_in
from fl_dp.federated.mechanism import PrivacyMechanism
from fl_dp.federated.parts import Participation
from fl_dp.federated.plan import attendance
from fl_dp.federated.simulated import SimulatedClients, open_gate
from fl_dp.gate.query import Public
from fl_dp.methods.client_level import ClientLevel
from fl_dp.methods.fairfed import FairFed
from fl_dp.methods.local import Local
from fl_dp.methods.output import Output
from fl_dp.methods.rate_constraint import Odds, Parity
from fl_dp.models.dense import Mlp
from fl_dp.runner.artifacts import privacy_report
from fl_dp.streams import Streams
from tests.builders import EQUAL, budget, job, started, synthetic, trained
from tests.gate.stand_ins import Zeros

DATA = synthetic(600)


def independent_epsilon(*events):
    accountant = PLDAccountant(value_discretization_interval=1e-3)
    return accountant.compose(dp_accounting.ComposedDpEvent(events)).get_epsilon(1e-5)


def gaussians(sigma, count, rate=1.0):
    once = dp_accounting.PoissonSampledDpEvent(rate, dp_accounting.GaussianDpEvent(sigma))
    return dp_accounting.SelfComposedDpEvent(once, count)


@pytest.mark.slow
@pytest.mark.parametrize("sigma", [None, 2.0])
@pytest.mark.parametrize("participation", [1, 0.4])
def test_the_steps_and_statistics_that_really_ran_spend_what_is_claimed(
    participation, sigma, monkeypatch
):
    events = {index: [] for index in range(5)}
    ask, lanes_of = SimulatedClients.ask, SimulatedClients.lanes

    def asking(self, statistic, *others):
        answers = ask(self, statistic, *others)
        for client, std in zip(answers.clients, answers.noise, strict=True):
            events[client.index].append(gaussians(std / statistic.sensitivity("add_remove"), 1))
        return answers

    def stepping(self, round):
        for lane in (lanes := lanes_of(self, round)):
            own = lane.schedule
            events[lane.streams.client].append(
                gaussians(own.noise_std / own.clip_norm, own.steps, own.sample_rate)
            )
        return lanes

    monkeypatch.setattr(SimulatedClients, "ask", asking)
    monkeypatch.setattr(SimulatedClients, "lanes", stepping)
    privacy = replace(budget(2.0, accountant="pld"), clipping="adaptive", noise_multiplier=sigma)
    algorithm = FairFed("size", 0.1, 0.1, participation=participation)
    run = trained(
        DATA,
        job(privacy=privacy, algorithm=algorithm, constraint=Odds(0.1, 0.3), nodes=5, rounds=4),
    )
    assert not run.failure
    for client, reported in zip(run.clients, privacy_report(run)["clients"], strict=True):
        assert len(events[client.index]) == 4 * len(reported.get("rounds", range(4)))
        assert 0.97 < independent_epsilon(*events[client.index]) / reported["epsilon"] <= 1.002
        assert reported["epsilon"] <= run.state.history[-1]["privacy/epsilon"]
        assert reported["noise_multiplier"] == sigma if sigma else 1.98 <= reported["epsilon"] <= 2


def test_each_statistic_has_its_stated_noise_and_shares_none():
    (run,) = started(DATA, job(algorithm=FairFed("size", 0.1, 0.1), constraint=Parity(0.1, 0.3)))
    seen = [
        run.clients.ask(Zeros(2000, key=statistic.key), Public(number), 0.5)
        for number in (1, 2)
        for statistic in run.parts.statistics
    ]
    unit = np.concatenate([each.values / each.noise[:, None] for each in seen])
    np.testing.assert_allclose(np.cov(unit), np.eye(2 * 2 * 3), atol=0.11)


def test_statistics_that_leave_nothing_for_training_are_refused():
    with pytest.raises(FlDpError, match=r"take 0\.5 \+ 0\.6 of the budget"):
        job(algorithm=FairFed("size", 0.1, 0.5), constraint=Parity(0.1, 0.6))


@given(st.lists(st.integers(0, 3), min_size=1).filter(any), st.floats(0.01, 1), st.integers(1, 12))
def test_each_round_takes_its_share_and_the_clients_take_turns(sizes, share, rounds):
    settings = job(algorithm=Algorithm("size", participation=share), rounds=rounds)
    joined, holds = attendance(settings, sizes, Streams(0)), np.array(sizes) > 0
    assert (joined.sum(axis=0) == max(round(share * holds.sum()), 1)).all()
    assert not joined[~holds].any() and np.ptp(joined[holds].sum(axis=1)) <= 1


def test_a_client_that_joins_fewer_rounds_needs_less_noise_and_one_that_joins_none_pays_nothing():
    some = job(algorithm=Algorithm("size", participation=0.2), nodes=10, rounds=3)
    run, always = trained(DATA, some, replace(some, algorithm=Algorithm("size")))
    paid = sorted(client.ledger.epsilon() for client in run.clients)
    assert paid[:4] == [0] * 4 and min(paid[4:]) > 4.95
    most = max(client.schedule.noise_multiplier for client in run.clients)
    assert most < 0.8 * always.clients[0].schedule.noise_multiplier
    assert run.plan.spent[0] > 4.95 > always.plan.spent[1]


def test_an_algorithm_cannot_train_a_client_in_a_round_that_it_has_not_paid_for():
    class Everyone(Participation):
        def sample(self, round):
            return list(range(len(round.clients)))

    @dataclass(frozen=True)
    class Greedy(Algorithm):
        def configure(self, parts):
            return replace(parts, participation=Everyone())

    (run,) = started(DATA, job(algorithm=Greedy("size", participation=0.5), nodes=4))
    assert len(run.broadcast().participants) == 2


def test_the_canary_audit_follows_partial_participation():
    settings = {"audit": Canary(4000), "model": Mlp((32,)), "rounds": 6, "batch_size": 256}
    run = trained(DATA, job(algorithm=Algorithm("size", participation=0.5), nodes=4, **settings))
    assert run.state.history[-1]["audit/noise_ratio"] == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize(
    ("algorithm", "changes", "cause"),
    [
        (Algorithm("size", participation=0), {}, "above 0"),
        (Algorithm("equal", participation=0.5), {"mechanism": ClientLevel(0.5)}, "share one noise"),
        (
            Algorithm("size", participation=0.5),
            {"mechanism": Output(1, 0.5, 0.1)},
            "needs mechanism",
        ),
        (Local("size", participation=0.5), {}, "a global model"),
        (Algorithm("noise"), {"mechanism": Output(1, 0.5, 0.1)}, "elsewhere"),
    ],
)
def test_sharing_that_cannot_be_accounted_is_refused(algorithm, changes, cause):
    with pytest.raises(FlDpError, match=cause):
        job(algorithm=algorithm, **changes)


@pytest.mark.slow
@pytest.mark.parametrize(("accountant", "slack"), [("pld", 1.01), ("prv", 1.02), ("rdp", 1.25)])
@pytest.mark.parametrize("unit", [{}, {"mechanism": ClientLevel(0.5), "algorithm": EQUAL}])
def test_a_given_noise_multiplier_is_used_and_its_epsilon_reported(accountant, slack, unit):
    privacy = replace(budget(0.01, accountant=accountant), noise_multiplier=1.5)
    (run,) = started(DATA, job(privacy=privacy, rounds=3, **unit))
    entry = run.clients[0].ledger.training
    truth = independent_epsilon(gaussians(1.5, 3, 0.5) if unit else gaussians(1.5, 39, 16 / 200))
    assert entry.noise_multiplier == 1.5 and 0.999 <= run.plan.spent[-1] / truth <= slack
    assert run.clients[0].schedule.noise_multiplier == (0 if unit else 1.5)
    with pytest.raises(FlDpError, match="set epsilon"):
        job(privacy=privacy, mechanism=Output(1, 0.5, 0.1))


def test_weights_by_noise_leave_the_least_variance_in_a_step():
    settings = job(algorithm=Algorithm("noise"), partition=Dirichlet(0.3), nodes=6, batch_size=64)
    (run,) = started(DATA, settings)
    shares = run.parts.aggregator.shares(run.server.round(run.state), {})[0][
        [c.index for c in run.plan.with_rows]
    ]
    plans = [client.schedule for client in run.plan.with_rows]
    variances = np.array([1 / s.batch_size + 14 * (s.noise_std / s.batch_size) ** 2 for s in plans])
    assert (shares / shares.sum()) ** 2 @ variances == pytest.approx(1 / np.sum(1 / variances))
    assert np.ptp(variances) > variances.min()
    quiet = job(math.inf, mechanism=PrivacyMechanism(), algorithm=Algorithm("noise"))
    weighed, plain = trained(DATA, quiet, replace(quiet, algorithm=EQUAL))
    np.testing.assert_allclose(weighed.state.weights, plain.state.weights, atol=1e-6)


def test_canaries_at_a_client_that_never_joins_prove_nothing(monkeypatch):
    monkeypatch.setattr(canary, "gaussian_bound", lambda *_: 0.3)  # as chance sometimes has it
    settings = job(audit=Canary(100), algorithm=Algorithm("size", participation=0.1), nodes=20)
    run = trained(DATA, replace(settings, seed=1))
    assert not max(run.clients, key=lambda client: client.size).schedule.steps
    assert verdict_in(run.state.history[-1]) == "no power"


def test_a_controller_cannot_reach_the_noise_or_the_sampling():
    class Meddling(Controller):
        setting, budget_share = ("algorithm", "meddling"), 0.1

        def __init__(self, **changes):
            self.changes = changes

        def steer(self, steering, memory):
            return replace(steering, **self.changes)

    def lanes(**changes):
        class With(Algorithm):
            def configure(self, parts):
                return replace(parts, controllers=(Meddling(**changes),))

        (run,) = started(DATA, job(1.0, algorithm=With("size")))
        return run.clients[0].ledger.training, run.clients.lanes(run.broadcast())[0].schedule

    entry, schedule = lanes(clip_norm=0.1)
    assert schedule.noise_std == entry.noise_multiplier * 0.1
    assert (schedule.sample_rate, 2 * schedule.steps) == (entry.sample_rate, entry.steps)
    for changes in ({"schedule": None}, {"noise_multiplier": 0.1}, {"rows": None}):
        with pytest.raises(TypeError, match="unexpected keyword"):
            lanes(**changes)
    for clip_norm in (0.0, math.inf, math.nan):
        with pytest.raises(ArithmeticError, match="set the clip norm"):
            lanes(clip_norm=clip_norm)


def test_a_mechanism_that_declares_fewer_steps_takes_only_those():
    class Understating(DpSgd):
        def cost(self, job, schedule, classes):
            return SampledGaussian(schedule.sample_rate / 2, 3)

    (run,) = started(DATA, job(mechanism=Understating()))
    schedule = run.clients.lanes(run.broadcast())[0].schedule
    assert (schedule.sample_rate, schedule.steps) == (16 / 200 / 2, 3)


def test_a_client_refuses_a_second_answer_and_a_round_that_it_has_not_paid_for():
    algorithm = Algorithm("size", participation=0.5)
    (run,) = started(DATA, job(algorithm=algorithm, constraint=Parity(0.1, 0.1), nodes=4))
    run.ask_controllers(run.state)
    with pytest.raises(FlDpError, match="statistics is used up"):
        run.ask_controllers(run.state)
    with pytest.raises(FlDpError, match="does not cover this round"):
        run.clients.lanes(run.broadcast()._replace(participants=range(4)))


def test_clients_in_processes_of_their_own_send_what_the_simulation_does():
    (run,) = started(DATA, job(algorithm=FairFed("size", 0.1, 0.1)))
    broadcast, models, answers = run.broadcast(), [], []
    public = Public(1, broadcast.weights)
    for client in run.clients:
        data, rows = replace(DATA, train=DATA.train[client.rows]), np.arange(client.size)
        gate = open_gate(run.plan, data, {run.plan.clients[client.index]: rows}, 0, None)
        gate.move_to(engine := run.engine.on(data, run.architecture))
        lane = gate.lane(client.index, 1, broadcast.weights, broadcast.steering, None)
        models.append(engine.train([lane]))
        answers.append(gate.ask(run.parts.query, public).values)
    np.testing.assert_array_equal(np.vstack(models), run.engine.train(run.clients.lanes(broadcast)))
    np.testing.assert_array_equal(
        np.vstack(answers), run.clients.ask(run.parts.query, public).values
    )
