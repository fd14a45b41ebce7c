import math

import mpmath
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from opacus.accountants import PRVAccountant, RDPAccountant

from fl_dp.accounting import gaussian, rdp
from fl_dp.accounting.calibration import gaussian_entry, sampled_entry
from tests.builders import budget

pytestmark = pytest.mark.filterwarnings("ignore:Optimal order", "ignore::RuntimeWarning")


def powers(low, high):
    return st.floats(low, high).map(lambda exponent: 10**exponent)


def by_opacus(sigma, rate, steps, delta):
    accountant = RDPAccountant()
    accountant.history = [(sigma, rate, steps)]
    # Opacus's binomials overflow beyond order 1024, unless nothing is sampled.
    return accountant.get_epsilon(
        delta, alphas=list(rdp.ORDERS[(rdp.ORDERS <= 1024) | (rate == 1)])
    )


@pytest.mark.slow
@settings(max_examples=12)
@given(powers(-1.2, 4), st.just(1.0) | powers(-3, -0.3), st.integers(1, 500), st.integers(1, 30))
def test_opacus_agrees_that_the_budget_is_spent_and_not_exceeded(epsilon, rate, steps, rounds):
    entry = sampled_entry(budget(epsilon), rate, steps, rounds)
    spent = by_opacus(entry.noise_multiplier, rate, steps * rounds, 1e-5)
    assert 0.99 * epsilon <= spent <= epsilon
    assert entry.spent[-1] == pytest.approx(spent, rel=1e-6)


@pytest.mark.slow
@given(powers(-2, 4), powers(-4, 0), st.integers(1, 10**5), st.integers(1, 100), st.booleans())
def test_any_budget_is_met_within_one_per_cent(epsilon, rate, steps, rounds, basic):
    wanted = budget(epsilon, composition="basic" if basic else "tight")
    entry = sampled_entry(wanted, rate, steps, rounds)
    assert 0.99 * epsilon <= entry.spent[-1] <= epsilon
    assert (entry.steps, len(entry.spent)) == (steps * rounds, rounds)
    assert entry.delta == pytest.approx(1e-5)
    assert list(entry.spent) == sorted(entry.spent)


@pytest.mark.parametrize(("rate", "sigma", "order"), [(0.02, 900, 65536.0), (0.3, 0.7, 1.03)])
def test_moments_match_their_defining_integral(rate, sigma, order):
    def density(z):
        ratio = 1 - rate + rate * mpmath.exp((2 * z * sigma - 1) / (2 * sigma**2))
        return mpmath.npdf(z) * ratio**order

    expected = float(mpmath.log(mpmath.quad(density, np.arange(-20, 21, 2).tolist())))
    assert rdp._log_moment(rate, sigma, order) == pytest.approx(expected, rel=1e-6)


def test_basic_composition_splits_both_epsilon_and_delta():
    basic = sampled_entry(budget(5, composition="basic"), 0.05, 20, 5)
    assert 0.99 <= by_opacus(basic.noise_multiplier, 0.05, 20, 2e-6) <= 1
    assert basic.noise_multiplier > sampled_entry(budget(5), 0.05, 20, 5).noise_multiplier


@pytest.mark.slow
@pytest.mark.parametrize("epsilon", [0.01, 1, 100])
def test_prv_needs_less_noise_and_keeps_the_budget(epsilon):
    entry = sampled_entry(budget(epsilon, accountant="prv"), 0.1, 5, 2)
    assert entry.accountant == "prv"
    assert 0.99 * epsilon <= entry.spent[-1] <= epsilon and entry.spent[0] < entry.spent[1]
    assert entry.noise_multiplier < sampled_entry(budget(epsilon), 0.1, 5, 2).noise_multiplier
    accountant = PRVAccountant()
    accountant.history = [(entry.noise_multiplier, 0.1, 10)]
    assert accountant.get_epsilon(1e-5, eps_error=epsilon / 250) <= epsilon


def test_prv_falls_back_to_rdp_for_large_budgets_and_says_so():
    assert sampled_entry(budget(1e4, accountant="prv"), 0.1, 5, 2).accountant == "rdp"


def exact_delta(epsilon, sigma):
    with mpmath.workdps(60):
        half, shift = 1 / (2 * mpmath.mpf(sigma)), mpmath.mpf(epsilon) * sigma
        return float(mpmath.ncdf(half - shift) - mpmath.exp(epsilon) * mpmath.ncdf(-half - shift))


@given(powers(-4, 4), powers(-10, -3))
def test_the_gaussian_multiplier_is_the_least_that_gives_delta(epsilon, delta):
    sigma = gaussian.multiplier(epsilon, delta)
    assert exact_delta(epsilon, sigma) <= delta < exact_delta(epsilon, sigma * 0.9999)
    assert gaussian.epsilon(sigma, delta) == pytest.approx(epsilon, rel=1e-5)


def test_gaussian_rounds_need_the_root_of_their_number_times_the_noise():
    once, nine = gaussian_entry(budget(3), 1), gaussian_entry(budget(3), 9)
    assert nine.noise_multiplier == pytest.approx(3 * once.noise_multiplier)
    assert 2.999 < nine.spent[-1] <= 3


def test_the_classical_formula_gives_300_where_it_claims_100():
    assert gaussian.epsilon(math.sqrt(2 * math.log(1.25e5)) / 100, 1e-5) == pytest.approx(
        300, abs=1
    )
