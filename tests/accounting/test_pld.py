"""The default accountant, held to a much finer grid and to Opacus's own numerical accountant."""

import math
from dataclasses import replace

import numpy as np
import pytest
from dp_accounting.pld import PLDAccountant
from hypothesis import given, settings
from hypothesis import strategies as st

import fl_dp
from fl_dp.accounting import calibration, pld, prv
from fl_dp.accounting.ledger import Ledger
from fl_dp.federated.run import Run
from fl_dp.gate.query import Public
from fl_dp.methods.fairfed import FairFed
from fl_dp.methods.output import Output
from tests.builders import budget, job, started, synthetic
from tests.stored import privacy_of


def tight(epsilon, **more):
    return budget(epsilon, accountant="pld", **more)


def finely(ledger, scale):
    spacing = scale * min(1e-3, 0.01 / math.sqrt(ledger.training.steps))
    accountant = PLDAccountant(value_discretization_interval=spacing)
    return accountant.compose(ledger.event()).get_epsilon(ledger.delta())


@pytest.mark.slow
@settings(max_examples=15)
@given(st.sampled_from([0.05, 0.3, 1, 10, 100]), st.integers(1, 20_000), st.integers(1, 30))
def test_every_client_spends_nearly_all_of_its_budget_and_no_more(epsilon, rows, rounds):
    rate, steps = min(1.0, 256 / rows), math.ceil(rows / 256)
    entry = calibration.sampled_entry(tight(epsilon), rate, steps, rounds)
    assert entry.accountant == "pld" and 0.99 * epsilon <= entry.spent[-1] <= epsilon
    assert 0.97 * epsilon <= finely(Ledger((entry,)), epsilon) <= entry.spent[-1]


@given(st.floats(1e-6, 1))
def test_a_shared_answer_is_for_a_slightly_higher_rate(rate):
    assert rate <= pld.rounded_up(rate) <= min(1.012 * rate, 1)


@pytest.mark.slow
def test_the_earlier_rounds_are_bounded_and_then_traced_tightly():
    entry = calibration.sampled_entry(tight(2), 0.05, 20, 10)
    truth = [prv.epsilon(entry.noise_multiplier, 0.05, 20 * done, 1e-5, 2e-3) for done in (1, 9)]
    traced = Ledger(tuple(replace(entry, client=i) for i in range(20))).by_round(10)
    assert traced[[0, 8]] / truth == pytest.approx([1.01, 1.01], abs=0.015)
    assert np.all(np.diff(traced) > 0) and np.all(traced <= entry.spent)


@pytest.mark.parametrize("beyond", [tight(1e4), tight(1, delta=1e-15)])
def test_beyond_its_reach_rdp_takes_over_and_is_recorded(beyond):
    assert calibration.sampled_entry(beyond, 0.1, 5, 2).accountant == "rdp"


def test_answers_come_from_the_disk_unless_their_file_is_damaged(empty_cache, monkeypatch):
    releases = pld.Composition(2.0, 0.1, 5, 2, None, 1e-5, 1.0)
    first = releases.epsilon()
    assert replace(releases, sigma=2.001).epsilon() < first
    with monkeypatch.context() as patch:
        patch.delattr(pld.Composition, "_distribution")
        assert releases.epsilon() == first
    for file in (empty_cache / "pld").iterdir():
        file.write_text(file.read_text()[:14])
    assert releases.epsilon() == first


@pytest.mark.parametrize("changes", [{}, {"mechanism": Output(1, 1, 0.1)}], ids=["dpsgd", "output"])
def test_training_and_counts_together_fill_the_budget_with_less_noise_in_each(changes):
    settings = {"rounds": 50, "algorithm": FairFed("size", 0.1, 0.1), **changes}
    apart, joint = (
        Run(job(privacy=privacy, **settings), synthetic()).clients[0]
        for privacy in (budget(1), tight(1))
    )
    assert 0.97 <= finely(joint.ledger, 1) <= joint.ledger.epsilon() <= 1
    assert joint.ledger.delta() == 1e-5
    assert (
        joint.ledger.find("statistics").noise_multiplier
        < apart.ledger.find("statistics").noise_multiplier / 4
    )
    sigma = joint.ledger.training.noise_multiplier
    assert sigma < apart.ledger.training.noise_multiplier
    assert joint.schedule.noise_multiplier == (0 if changes else sigma)
    assert joint.ledger.training.details == apart.ledger.training.details


def test_each_clients_counts_get_the_noise_of_its_own_budget():
    privacy = replace(tight(100), budgets={"1": 0.05})
    (run,) = started(synthetic(), job(privacy=privacy, algorithm=FairFed("size", 0.1, 0.1)))
    counts = run.clients.ask(run.parts.query, Public(1, run.state.weights)).values
    off = np.abs(counts.sum(axis=(1, 2, 3)) - 100)
    assert off[1] > 50 > 10 > max(off[0], off[2])


@pytest.mark.slow
def test_named_clients_get_their_own_budgets(small):
    by_site = *small, "partition=column", "partition.column=site", "epsilon=5"
    runs = fl_dp.sweep(*by_site, "privacy.budgets.South=0.5", "baselines=true", n_jobs=1)
    report = privacy_of(runs["run_id"][0])
    spent = [client["epsilon"] for client in report["clients"]]
    assert spent == pytest.approx([5, 0.5, 5], rel=0.01) and len(runs) == 7
    assert {client["accountant"] for client in report["clients"]} == {"pld"}
    assert (report["adjacency"], report["neighbours"]) == ("zero_out", "add_remove")
    for setting, message in {
        "privacy.budgets.soth=1": "no client 'soth'. Did you mean 'south'",
        "privacy.budgets.south=0": "positive, finite",
        "epsilon=inf": "need a finite epsilon",
        "mechanism=client_level": "share one noise",
    }.items():
        with pytest.raises(fl_dp.FlDpError, match=message):
            fl_dp.run(*by_site, "privacy.budgets.north=1", setting)
