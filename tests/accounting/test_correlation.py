"""Correlated noise's sensitivity, against dense matrices and every way in which a row can join."""

import itertools
import math
from dataclasses import dataclass, replace

import dp_accounting
import numpy as np
import pytest
from scipy.linalg import toeplitz

from fl_dp.accounting.banded import Banded, best_column
from fl_dp.accounting.correlation import Correlation, Cycle
from fl_dp.accounting.costs import Correlated, SampledGaussian, jointly
from fl_dp.engines.recurrence import correlate, recurrence_of
from fl_dp.errors import FlDpError
from tests.builders import budget
from tests.correlated import Tree, banded_strategy, tree_strategy


@dataclass(frozen=True)
class Signed(Correlation):
    """Its strategy has entries of both signs."""

    def gaussians(self, step):
        return {step: 1.0} | ({step - 1: 0.5} if step else {})

    def earlier_noise(self, step):
        return {step - 3: 0.25} if step >= 3 else {}


def signed_strategy(steps):
    one = np.eye(steps)
    return np.linalg.solve(one + 0.5 * np.eye(steps, k=-1), one - 0.25 * np.eye(steps, k=-3))


def worst_move(strategy, groups, most_turns=None):
    """The longest `strategy @ x`, for an x of -1, 0 or 1 in the steps of any one group."""
    steps, worst = strategy.shape[1], 0.0
    for group in range(groups):
        columns = strategy[:, group::groups]
        for signs in itertools.product((-1, 0, 1), repeat=columns.shape[1]):
            if np.count_nonzero(signs) <= (most_turns or steps):
                worst = max(worst, np.linalg.norm(columns @ signs))
    return worst


@pytest.mark.parametrize(("steps", "groups"), [(16, 16), (21, 7), (20, 4), (13, 5), (6, 1), (3, 8)])
def test_a_trees_sensitivity_is_the_worst_rows_after_every_step(steps, groups):
    cycle, strategy = Cycle.of(Tree(), 1 / groups, steps), tree_strategy(steps)
    assert (cycle.groups, cycle.rate_in_group) == (groups, 1)
    for done in range(1, steps + 1):
        assert cycle.sensitivity(done) == pytest.approx(worst_move(strategy[:done, :done], groups))


def test_a_strategy_with_both_signs_is_never_understated():
    sensitivity = Cycle.of(Signed(), 1 / 3, 18).sensitivity(18)
    assert 1 <= sensitivity / worst_move(signed_strategy(18), 3) < 1.3


@pytest.mark.parametrize(("bands", "steps"), [(2, 12), (4, 22), (7, 30)])
def test_a_banded_strategy_moves_by_one_for_each_of_a_rows_turns(bands, steps):
    cycle = Cycle.of(Banded(bands), 0.1, steps)
    strategy = banded_strategy(cycle)
    assert 0.9999 < np.linalg.norm(strategy, axis=0).max() <= 1
    assert (cycle.groups, cycle.sample_rate) == (bands, pytest.approx(0.1))
    sigma, rate, turns = cycle.releases(1.0, steps)
    assert (rate, turns) == (pytest.approx(0.1 * bands), math.ceil(steps / bands))
    assert 1 / sigma == pytest.approx(worst_move(strategy, bands, most_turns=1))
    assert worst_move(strategy, bands) <= math.sqrt(turns) / sigma * (1 + 1e-7)

    unsampled = Cycle.of(Banded(bands), 1 / bands, steps)
    assert unsampled.sensitivity(steps) == pytest.approx(worst_move(strategy, bands))


def test_a_client_has_no_more_bands_than_whole_batches():
    cycle = Cycle.of(Banded(8), 0.3, 40)
    assert (cycle.groups, cycle.rate_in_group) == (3, pytest.approx(0.9))


def test_no_nearby_column_puts_less_noise_into_the_running_sums():
    def error(column):
        strategy = np.tril(toeplitz(np.pad(column, (0, 60 - len(column)))))
        return (np.linalg.inv(strategy).cumsum(axis=0) ** 2).sum() * (column @ column)

    best = np.array(best_column(5, 60))
    nearby = best + np.random.default_rng(0).normal(0, 0.02, (20, 5))
    assert error(best) < min(map(error, nearby))
    assert error(best) < error(np.ones(1)) / 3


@pytest.mark.parametrize(
    ("correlation", "strategy_of", "slots"),
    [
        (Tree(), lambda cycle: tree_strategy(cycle.steps), 5),
        (Banded(4), banded_strategy, 3),
        (Signed(), lambda cycle: signed_strategy(cycle.steps), 4),
    ],
)
def test_the_recurrence_inverts_the_strategy_in_few_slots(correlation, strategy_of, slots):
    cycle = Cycle.of(correlation, 0.1, 37)
    assert recurrence_of(cycle.correlation, 37).slots == slots
    kept, fresh = np.zeros((1, slots, 37)), np.eye(37)
    noise = np.vstack([correlate(fresh[[step]], kept, [(cycle, step)]) for step in range(37)])
    np.testing.assert_allclose(strategy_of(cycle) @ noise, fresh, atol=1e-6)
    np.testing.assert_allclose(cycle.covariance(fresh), noise @ noise.T, atol=1e-6)


def test_one_epoch_of_a_tree_costs_what_the_librarys_event_for_it_does():
    entry = Correlated(Tree(), 1 / 100, 100).calibrate(budget(1.0, accountant="rdp"), 1)
    relation = dp_accounting.NeighboringRelation.REPLACE_SPECIAL
    event = dp_accounting.SingleEpochTreeAggregationDpEvent(entry.noise_multiplier, 100)
    spent = dp_accounting.rdp.RdpAccountant(None, relation).compose(event).get_epsilon(1e-5)
    assert 0.99 <= spent <= 1
    assert entry.epsilon == pytest.approx(spent, rel=1e-3)


@pytest.mark.parametrize("with_statistics", [False, True])
@pytest.mark.parametrize("correlation", [Tree(), Banded(4)])
def test_each_rounds_epsilon_bounds_that_of_the_run_so_far(correlation, with_statistics):
    privacy, cost = budget(2.0, accountant="pld"), Correlated(correlation, 0.1, 10)
    entry, statistics = cost.calibrate(privacy, 3), None
    if with_statistics:
        entry, statistics = jointly(cost, entry, privacy, 0.2)
    for done, logged in enumerate(entry.spent, 1):
        if correlation == Tree():
            moved = worst_move(tree_strategy(10 * done), 10)
            event, count = dp_accounting.GaussianDpEvent(entry.noise_multiplier / moved), 1
        else:
            once = dp_accounting.GaussianDpEvent(entry.noise_multiplier)
            event, count = dp_accounting.PoissonSampledDpEvent(0.4, once), math.ceil(2.5 * done)
        accountant = dp_accounting.pld.PLDAccountant(value_discretization_interval=1e-3)
        accountant.compose(event, count)
        if statistics:
            accountant.compose(dp_accounting.GaussianDpEvent(statistics.noise_multiplier), done)
        assert 0.85 < accountant.get_epsilon(1e-5) / logged < 1.0001
    assert 0.99 <= entry.epsilon / 2 <= 1


def test_a_fixed_noise_multiplier_is_that_of_each_steps_own_gaussian():
    fixed = replace(budget(), noise_multiplier=9.0)
    entry = Correlated(Tree(), 1 / 8, 8).calibrate(fixed, 1)
    once = SampledGaussian(1.0, 1).calibrate(replace(fixed, noise_multiplier=9.0 / 2), 1)
    assert (entry.noise_multiplier, entry.epsilon) == (9.0, pytest.approx(once.epsilon))


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({"gaussians": lambda self, step: {0: 1.0}}, r"gaussians\(1\) must give that step's own"),
        ({"gaussians": lambda self, step: {step: 1, step + 1: 1}}, r"gaussians\(0\) returned"),
        ({"gaussians": lambda self, step: {step: 1, step - 1: -1}}, "steps from 0"),
        ({"gaussians": lambda self, step: {step: math.nan}}, "finite"),
        ({"earlier_noise": lambda self, step: {step: 0.5}}, r"earlier_noise\(0\) returned"),
        ({"batching": lambda self, rate: (2.5, 1.0)}, "whole number of groups"),
        ({"batching": lambda self, rate: (8, 0.5), "gaussians": Tree.gaussians}, "a rate of 1"),
        ({"gaussians": lambda self, step: {max(step - 1, 0): -3, step: 1}}, "no σ can hide"),
    ],
)
def test_an_unsound_correlation_is_refused_by_name(methods, message):
    with pytest.raises(FlDpError, match=f"Faulty.*{message}"):
        Correlated(type("Faulty", (Correlation,), methods)(), 0.1, 50).calibrate(budget(), 2)
