"""A cost that a mechanism states for its whole run, as an event of `dp_accounting`."""

from dataclasses import replace

import dp_accounting as dp
import pytest

from fl_dp.accounting.costs import Gaussian, SampledGaussian, WholeRun, jointly
from fl_dp.errors import FlDpError
from tests.builders import budget

PLD = budget(1.0, accountant="pld")
ZERO_OUT = dp.NeighboringRelation.REPLACE_SPECIAL


def tree(sigma):
    return dp.SingleEpochTreeAggregationDpEvent(sigma, [50] * 4)


def sampled(sigma):
    return dp.SelfComposedDpEvent(dp.PoissonSampledDpEvent(0.05, dp.GaussianDpEvent(sigma)), 200)


def with_laplace(sigma):
    return dp.ComposedDpEvent([dp.LaplaceDpEvent(5.0), dp.GaussianDpEvent(sigma / 2)])


@pytest.mark.parametrize("with_statistics", [False, True])
@pytest.mark.parametrize(
    ("event", "accountant"),
    [
        (tree, lambda: dp.rdp.RdpAccountant(None, ZERO_OUT)),
        (sampled, dp.pld.PLDAccountant),
        (with_laplace, dp.pld.PLDAccountant),
    ],
)
def test_the_event_fills_the_budget_to_within_one_percent(event, accountant, with_statistics):
    cost, spent = WholeRun(event, SampledGaussian(0.05, 50)), accountant()
    entry = cost.calibrate(PLD, 4)
    if with_statistics:
        entry, statistics = jointly(cost, entry, PLD, 0.1)
        spent.compose(dp.GaussianDpEvent(statistics.noise_multiplier), 4)
    assert entry.event() == event(entry.noise_multiplier)
    assert 0.99 <= entry.epsilon <= 1
    assert spent.compose(entry.event()).get_epsilon(1e-5) == pytest.approx(entry.epsilon, rel=5e-3)
    assert entry.spent == (entry.epsilon,) * 4  # the event says nothing of fewer rounds
    assert (entry.sample_rate, entry.steps_in_a_round, entry.counts_releases) == (0.05, 50, True)


def test_a_fixed_noise_multiplier_and_an_infinite_budget_are_kept():
    entry = WholeRun(dp.GaussianDpEvent).calibrate(replace(PLD, noise_multiplier=2.0), 3)
    assert entry.noise_multiplier == 2.0
    assert entry.epsilon == pytest.approx(dp.get_epsilon_gaussian(2.0, 1e-5), rel=1e-3)
    assert WholeRun(tree, Gaussian()).calibrate(budget(float("inf")), 3).noise_multiplier == 0


@pytest.mark.parametrize(
    ("event", "privacy", "message"),
    [
        (lambda sigma: sigma, PLD, "must return a dp_accounting event"),
        (lambda sigma: dp.UnsupportedDpEvent(), PLD, "No accountant"),
        (lambda sigma: dp.GaussianDpEvent(1.0), PLD, "no noise multiplier"),
        (tree, replace(PLD, composition="basic"), "privacy.composition=basic"),
    ],
)
def test_an_event_that_cannot_be_calibrated_is_refused(event, privacy, message):
    with pytest.raises(FlDpError, match=message):
        WholeRun(event).calibrate(privacy, 2)
