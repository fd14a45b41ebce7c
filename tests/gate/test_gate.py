"""Whatever a query or a mechanism does, what leaves the gate is what its ledger was charged for."""

import math
from dataclasses import dataclass, replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from fl_dp.accounting.ledger import Ledger
from fl_dp.arrays import namespace
from fl_dp.errors import FallbackWarning, FlDpError
from fl_dp.extend import (
    Algorithm,
    Controller,
    DpSgd,
    Entry,
    Gaussian,
    Histogram,
    Input,
    Output,
    PrivacyMechanism,
    PrivateSum,
    Query,
    WeightedMean,
)
from fl_dp.federated.run import Run
from fl_dp.federated.thresholds import CountsAroundCuts
from fl_dp.gate.client import SERVER
from fl_dp.gate.gate import Gate
from fl_dp.gate.query import Public
from fl_dp.gate.rows import FixedRows
from fl_dp.methods.shared_noise import TrustedServer
from fl_dp.streams import LastingSecret, Streams
from tests.builders import job, started, synthetic, trained
from tests.gate.stand_ins import Zeros, scored

SIGMA = 2.0
ENTRY = Entry(1.0, 2, SIGMA, 1e-5, "gaussian", (1.0, 2.0), purpose="statistics")


def gate_of(rows, blank=None, seed=0, neighbours="add_remove", private=True):
    gate = Gate(Ledger((ENTRY,)), seed, neighbours, private)
    gate.hold("training", FixedRows(0, rows, blank))
    return gate


class Scores(Query):
    """It claims a sensitivity of 1, whatever the scores are."""

    def answer(self, rows):
        return rows.scores.sum(axis=0)


class Centred(Query):
    """It would let one row move every other row's part."""

    def contributions(self, rows, public):
        return rows.scores - rows.scores[:1] * (len(rows) > 64)


@pytest.mark.parametrize("query", [Scores(), Centred()])
@given(
    scores=arrays(np.float32, (70, 3), elements=st.floats(width=32)),
    row=st.sampled_from([0, 1, 69]),
)
def test_blanking_one_row_moves_an_answer_by_at_most_the_bound(query, scores, row):
    def answer(blank):
        return gate_of(scored(scores=scores), blank).ask(query, Public(1)).total

    whole, without = answer(None), answer(np.arange(70) == row)
    assert np.isfinite(whole).all() and np.linalg.norm(whole - without) <= 1 + 1e-9


@pytest.mark.parametrize("rows", [100, 6000], ids=["in a loop", "under vmap"])
def test_a_users_rows_are_clipped_one_by_one_and_those_that_are_not_finite_add_zero(rows):
    scores = np.random.default_rng(0).normal(size=(rows, 3)).astype(np.float32)
    expected = (scores / np.linalg.norm(scores, axis=1, keepdims=True).clip(min=1))[:-3].sum(0)
    scores[-3:-1, 0] = np.nan, np.inf
    gate = gate_of(scored(scores=scores), np.arange(rows) == rows - 1, private=False)
    np.testing.assert_allclose(gate.ask(Scores(), Public(1)).total, expected, atol=1e-3)


def test_code_that_vmap_cannot_follow_runs_in_a_loop_and_says_so():
    class InNumpy(Query):
        def answer(self, rows):
            return np.bincount(rows.labels, minlength=2)

    gate = gate_of(scored(labels=np.arange(6000) % 3 // 2), private=False)
    with pytest.warns(FallbackWarning, match="InNumpy.answer"):
        assert gate.ask(InNumpy(), Public(1)).total.tolist() == [4000, 2000]


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (lambda rows: rows.labels.mean()[None], "must be a sum over the rows"),
        (lambda rows: rows.labels.max()[None], "must be a sum over the rows"),
        (lambda rows: np.bincount(rows.labels), "of one shape"),
    ],
)
def test_an_answer_that_is_no_sum_of_one_shape_is_refused(answer, cause):
    query = type("Mine", (Query,), {"answer": staticmethod(answer)})()
    with pytest.raises(FlDpError, match=cause):
        gate_of(scored(labels=np.zeros(9, int))).ask(query, Public(1))  # which would not show it


@pytest.mark.parametrize("rows", [9, 6000], ids=["in a loop", "under vmap"])
def test_a_row_for_which_a_users_code_fails_adds_zero(rows):
    class ByGroup(Query):
        def answer(self, rows):
            return namespace(rows.groups).eye(2)[rows.groups].sum(axis=0)

    groups = np.array([7, *np.arange(rows - 1) % 2])
    gate = gate_of(scored(2, groups=groups, labels=0 * groups), private=False)
    with pytest.warns(FallbackWarning, match="fails for some rows"):
        assert gate.ask(ByGroup(), Public(1)).total.tolist() == [rows // 2, (rows - 1) // 2]


def test_vmap_is_not_used_where_pytorch_means_something_else_than_numpy():
    class Variances(Query):
        def answer(self, rows):
            return rows.scores.var(axis=1).sum()[None]

    scores = np.random.default_rng(0).random((6000, 2), np.float32)
    with pytest.warns(FallbackWarning, match="other numbers"):
        total = gate_of(scored(scores=scores), private=False).ask(Variances(), Public(1)).total
    assert total == pytest.approx(scores.var(axis=1).sum())


def test_a_built_in_histogram_with_a_users_bound_is_clipped_to_it():
    class Understated(CountsAroundCuts):
        def sensitivity(self, neighbours):
            return 1e-3

    rows = scored(groups=np.zeros(100, int), scores=np.ones((100, 2), np.float32))
    answers = gate_of(rows, private=False).ask(Understated(np.zeros(1), False), Public(1))
    assert answers.total.sum() == pytest.approx(0.1)


@pytest.mark.parametrize(
    "contributions",
    [lambda scores: scores > scores.mean(axis=0), lambda scores: scores.sum(axis=0)],
)
def test_a_query_inside_fl_dp_that_mixes_its_rows_is_refused(contributions):
    def method(self, rows, public):
        return contributions(rows.scores)

    method.__module__ = "fl_dp.methods.mine"
    query = type("Mine", (Query,), {"contributions": method})()
    with pytest.raises(FlDpError, match="Mine must give one part for each row"):
        gate_of(scored(scores=np.ones((9, 2), np.float32))).ask(query, Public(1))


def test_a_query_inside_fl_dp_whose_parts_are_zero_but_for_rounding_is_answered():
    def method(self, rows, public):
        return np.full((len(rows), 1), 0.0 if len(rows) > 1 else 6e-18)

    method.__module__ = "fl_dp.methods.mine"
    query = type("Mine", (Query,), {"contributions": method})()
    gate = gate_of(scored(scores=np.ones((9, 2), np.float32)), private=False)
    assert gate.ask(query, Public(1)).total == 0


def test_an_unexpected_error_in_a_part_names_its_line():
    class Mistaken(AtTheServer):
        def update(self, updates, round, memory):
            return memory["absent"]

    run = trained(synthetic(), job(mechanism=Mistaken("size"), trust=TrustedServer(steps=None)))
    assert "KeyError('absent'), in update at test_gate.py:" in run.failure


def test_two_purposes_that_name_one_stream_have_different_noise():
    gate = Gate(Ledger((ENTRY, replace(ENTRY, purpose="calibration"))), 0, "add_remove")
    gate.hold("training", FixedRows(0, scored(labels=np.zeros(3))))
    first, second = (gate.ask(Zeros(4, p), Public(1)).total for p in ("statistics", "calibration"))
    assert not set(first) & set(second)


def test_where_rows_may_be_replaced_a_user_cannot_understate_the_noise():
    class Understated(Histogram):
        def answer(self, rows):
            return (2.0 * rows.labels - 1).sum()[None]

    gate = gate_of(scored(labels=np.arange(9) % 2), neighbours="replace")
    assert gate.ask(Understated(), Public(1)).pooled_noise == 2 * SIGMA


@given(st.lists(st.tuples(st.integers(0, 3), st.floats(-0.5, 1.5)), max_size=12))
def test_no_order_of_queries_gets_more_precision_than_the_entry_has(asked):
    gate, precision, noises = gate_of(scored(labels=np.zeros(3))), {}, []
    for round, share in asked:
        try:
            answers = gate.ask(Zeros(4), Public(round), share)
        except FlDpError:
            continue
        precision[round] = precision.get(round, 0) + answers.pooled_noise**-2
        noises.append(answers.total[0] / answers.pooled_noise)
    assert set(precision) <= {1, 2} and max(precision.values(), default=0) <= 1.0001 / SIGMA**2
    assert len(set(np.round(noises, 9))) == len(noises)


def test_a_closed_round_cannot_be_drawn_again():
    gate = gate_of(scored(labels=np.zeros(3)))
    gate.ask(Zeros(1), Public(1))
    gate.close(1)
    with pytest.raises(FlDpError, match="does not cover statistics in round 1"):
        gate.ask(Zeros(1), Public(1))


def test_under_a_lasting_secret_only_the_very_same_release_has_the_same_noise():
    def noise(scores):
        rows = scored(scores=np.array([scores]))
        return gate_of(rows, seed=LastingSecret(5)).ask(Scores(), Public(1)).total - scores

    np.testing.assert_array_equal(noise([0.5, 0.5]), noise([0.5, 0.5]))
    for other in ([0.5, 0.25], [0.5, 0.5, 0.0]):
        assert abs(noise(other)[0] - noise([0.5, 0.5])[0]) > 1e-3


def test_a_client_gives_a_rounds_steps_once_and_a_part_cannot_make_its_own_noise():
    (run,) = started(synthetic(), job())
    run.clients.lanes(run.broadcast())
    with pytest.raises(FlDpError, match="training is used up"):
        run.clients.lanes(run.broadcast())
    with pytest.raises(FlDpError, match=r"client\.private_sum"):
        PrivateSum(run.clients[0].ledger.training, Streams(0, 0, 2))


@dataclass(frozen=True)
class OwnSteps(DpSgd):
    """A solver in place of DP-SGD, which draws `share` of its steps' noise."""

    share: float
    samples: bool = True

    def protect(self, parts, job):
        return replace(parts, solver=self.solve)

    def solve(self, rows, start, client, streams):
        for _ in range(round(self.share * client.schedule.steps)):
            if self.samples:
                client.private_sum.sample(len(rows))
            start = start + client.private_sum.release(0 * start, 1.0) / 100
        return start


@dataclass(frozen=True)
class AtTheServer(PrivacyMechanism, WeightedMean):
    draws: tuple = (SERVER,)

    guarantee, reads = "proved", ("epsilon", "delta")

    def cost(self, job, schedule, classes):
        return Gaussian()

    def protect(self, parts, job):
        return replace(parts, aggregator=self)

    def update(self, updates, round, memory):
        mean = updates.mean(axis=0)
        for account in self.draws:
            mean = round.private_sum(account).release(mean, 0.01)
        return mean, memory


class RowsAsTheyAre(Input):
    def protect(self, parts, job):
        return replace(parts, row_release=lambda data, clients, seed: data)


@pytest.mark.parametrize(
    ("mechanism", "failure"),
    [
        (OwnSteps(1), ""),
        (OwnSteps(0), "charges for 7 noisy release(s) in this round, and the mechanism drew 0"),
        (OwnSteps(0.5), "drew 4"),
        (OwnSteps(2), "used up"),
        (OwnSteps(1, samples=False), "a new Poisson sample for each release"),
        (RowsAsTheyAre(1, 0.2), "drew 0"),
        (AtTheServer("size"), ""),
        (AtTheServer("size", draws=()), "drew 0"),
        (AtTheServer("size", draws=(0,)), "drew 0"),
        (AtTheServer("size", draws=(0, SERVER)), "and not for both"),
    ],
)
def test_a_job_fails_unless_it_draws_just_what_its_ledger_charges(mechanism, failure):
    trust = {"trust": TrustedServer(steps=None)} if isinstance(mechanism, AtTheServer) else {}
    run = trained(synthetic(), job(mechanism=mechanism, **trust))
    assert failure in run.failure and bool(failure) == bool(run.failure)
    assert run.rounds_done == (0 if failure else 2)


def test_the_server_cannot_draw_one_noise_for_clients_with_different_budgets():
    entries = replace(ENTRY, client=0), replace(ENTRY, client=1, noise_multiplier=50.0)
    gate = Gate(Ledger(entries), 0, "add_remove")
    assert gate.private_sum(1, 1, "statistics").std(1.0) == 50
    with pytest.raises(FlDpError, match=r"privacy\.budgets"):
        gate.private_sum(SERVER, 1, "statistics")


def with_first_row(data, features=None, blank=False):
    changed = data.train.features.copy()
    changed[0] = changed[0] if features is None else features
    blanks = (np.arange(len(changed)) == 0) & blank
    return replace(data, train=replace(data.train, features=changed, blank=blanks))


@pytest.mark.parametrize("mechanism", [DpSgd(), Output(1, 0.5, 0.1), Input(1, 0.2)])
def test_a_row_that_is_not_finite_counts_as_a_blank_one(mechanism):
    data, settings = synthetic(), job(mechanism=mechanism, calibration="auto")
    blank, infinite = (
        trained(with_first_row(data, **change), settings)
        for change in ({"blank": True}, {"features": math.inf})
    )
    assert not infinite.failure and repr(infinite.state.history) == repr(blank.state.history)
    np.testing.assert_array_equal(infinite.state.weights, blank.state.weights)


def test_blank_rows_stay_in_a_clients_steps():
    (run,) = started(with_first_row(synthetic(), blank=True), job(nodes=1))
    assert sorted(run.clients.lanes(run.broadcast())[0].rows) == list(range(300))


def test_input_perturbation_releases_blank_rows_like_any_other():
    data = synthetic(4000)
    data = replace(data, train=replace(data.train, blank=np.arange(4000) < 3000))
    run = Run(job(20, mechanism=Input(1, 0.5), nodes=1), data)
    released, entry = run.data.train, run.clients[0].ledger.training
    std = 2 * entry.noise_multiplier
    assert released.blank is None and released.labels[:3000].mean() == pytest.approx(0.5, abs=0.03)
    assert (released.labels[:3000] == data.train.labels[:3000]).mean() < 0.53
    assert released.features[:3000].std() == pytest.approx(std / (1 + 6 * std**2), rel=0.02)


def test_a_controller_that_understates_its_sensitivity_is_held_to_it():
    class Loud(Controller):
        setting, budget_share = ("algorithm", "loud"), 0.1

        def answer(self, rows, memory):
            return 1000.0 * rows.labels.sum()[None]

    class Asking(Algorithm):
        def configure(self, parts):
            return replace(parts, controllers=(Loud(),))

    data = synthetic()
    (run,) = started(data, job(1000, algorithm=Asking("size")))
    (answers,) = run.ask_controllers(run.state)
    assert answers.total[0] == pytest.approx(data.train.labels.sum(), abs=4 * answers.pooled_noise)
