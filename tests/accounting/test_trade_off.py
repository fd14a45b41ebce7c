import math

import pytest
from scipy.stats import norm

from fl_dp.accounting.budget import Privacy
from fl_dp.accounting.costs import Gaussian, SampledGaussian
from fl_dp.accounting.events import Term
from fl_dp.accounting.ledger import Ledger
from fl_dp.accounting.trade_off import most_found


def accounts_of(cost, epsilon, rounds):
    entry = cost.calibrate(Privacy(epsilon, 1e-5, 1.0, "pld", "tight"), rounds)
    return entry, Ledger((entry,)).accounts_as_json()


@pytest.mark.parametrize(("epsilon", "rounds"), [(0.1, 1), (1, 1), (1, 30), (8, 4), (20, 1)])
def test_gaussian_releases_give_the_closed_form_from_above(epsilon, rounds):
    entry, accounts = accounts_of(Gaussian(), epsilon, rounds)
    exact = norm.cdf(norm.ppf(0.01) + math.sqrt(rounds) / entry.noise_multiplier)
    assert exact <= most_found(accounts, 0.01) <= 1.005 * exact


def test_many_sampled_steps_come_near_their_central_limit():
    entry, accounts = accounts_of(SampledGaussian(0.01, 100), 1, 20)
    mu = entry.sample_rate * math.sqrt(entry.steps * math.expm1(entry.noise_multiplier**-2))
    assert most_found(accounts, 0.01) == pytest.approx(norm.cdf(norm.ppf(0.01) + mu), rel=0.03)


def test_the_worst_rows_count_and_a_proof_without_an_event_adds_its_budget():
    ((gaussian,),) = accounts_of(Gaussian(), 1, 1)[1]
    alone, proof = most_found([[gaussian]], 0.01), Term(None, 0.5, 1e-3).as_json()
    assert most_found([[proof]], 0.01) == pytest.approx(0.01 * math.exp(0.5) + 1e-3)
    assert most_found([[proof], [gaussian]], 0.01) == alone
    together = most_found([[gaussian, proof]], 0.01)
    assert alone * 1.4 < together < alone * math.exp(0.5) + 1e-3
    assert most_found([[Term(None, math.inf, 0).as_json()]], 0.01) == 1
