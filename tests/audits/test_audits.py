import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.special import logit
from scipy.stats import beta
from sklearn.metrics import roc_auc_score, roc_curve

import fl_dp
from benchmarks.canary import FAULTS, audited
from fl_dp.accounting import gaussian
from fl_dp.audits.bounds import gaussian_bound, generic_bound, lower_bound
from fl_dp.audits.canary import Canary
from fl_dp.audits.membership import Membership, separation
from fl_dp.data.partitions import Dirichlet
from fl_dp.errors import FlDpError
from fl_dp.federated.audit import verdict_in
from fl_dp.federated.mechanism import PrivacyMechanism
from fl_dp.methods.dpsgd import ClipOnly
from fl_dp.methods.fairfed import FairFed
from fl_dp.methods.fedprox import FedProx
from fl_dp.methods.local import Local
from fl_dp.models.dense import Mlp
from fl_dp.streams import Streams
from tests.builders import job, synthetic, trained
from tests.processes import command, command_here

DATA = synthetic(rows=3000)


def canary_job(epsilon, seed=0, **changes):
    settings = {"audit": Canary(4000), "model": Mlp((32,)), "rounds": 5, "batch_size": 256}
    return job(epsilon, seed=seed, **settings | changes)


@pytest.mark.parametrize("epsilon", [1.0, 10.0])
@pytest.mark.parametrize(
    ("fault", "gauge", "expected"),
    [
        ("no noise", "noise_ratio", 0),
        ("half the noise", "noise_ratio", 0.5),
        ("reused noise", "noise_ratio", math.sqrt((20 + 4 + 4) / 3)),  # the clients' steps
        ("no clipping", "pull_ratio", 1e6),
        ("twice the sampling rate", "pull_ratio", 2),
    ],
)
def test_each_fault_is_caught_by_the_gauge_that_should(epsilon, fault, gauge, expected):
    found = audited(canary_job(epsilon, l2=0), DATA, fault)
    assert found["verdict"] == "failed"
    assert found[gauge] == pytest.approx(expected, rel=0.15, abs=0.01)


@pytest.mark.parametrize("change", [{"round": 1}, {"client": 0}], ids=["rounds", "clients"])
def test_noise_that_is_shared_between_rounds_or_clients_is_caught(monkeypatch, change):
    monkeypatch.setattr(
        "fl_dp.gate.training.Streams", lambda *key: replace(Streams(*key), **change)
    )
    found = audited(canary_job(1.0), DATA, "honest")
    assert found["verdict"] == "failed" and found["noise_ratio"] > 1.2


@pytest.mark.slow
def test_honest_runs_of_every_kind_pass():
    kinds = [
        {},
        {"l2": 0.5, "algorithm": FedProx("size", 0.5), "class_weights": (1, 5)},
        {"algorithm": Local("size"), "partition": Dirichlet(0.1), "nodes": 8},
        {"algorithm": FairFed("size", 0.1, 0.1), "rounds": 1},
        {"batch_size": 10_000},
    ]
    found = pd.DataFrame(
        audited(canary_job(epsilon, seed, **kind), DATA, "honest")
        for epsilon in (1.0, 10.0)
        for kind in kinds
        for seed in range(6)
    )
    assert (found["verdict"] != "passed").mean() < 0.05
    assert found["noise_ratio"].between(0.96, 1.04).all()
    assert found["pull_ratio"].mean() == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize(
    "blind",
    [{"epsilon": 0.05}, {"epsilon": 1.0, "mechanism": ClipOnly()}],
    ids=["faint", "no claim"],
)
def test_an_audit_that_could_have_missed_a_fault_has_no_power(blind):
    assert verdict_in(trained(DATA, canary_job(**blind)).state.history[-1]) == "no power"


def test_the_gaussian_bound_refutes_the_default_budget_where_the_generic_one_cannot():
    every_guess_right = np.arange(4000) >= 2000
    assert generic_bound(every_guess_right, 1e-5) < 5 < 10 < gaussian_bound(every_guess_right, 1e-5)


@pytest.mark.parametrize("mu", [0.0, 0.3, 1.5])
def test_on_a_gaussian_mechanism_the_bound_is_seldom_too_high_and_beats_the_generic_one(mu):
    generator, bounds = np.random.default_rng(0), []
    for _ in range(60):
        coins = generator.random(2000) < 0.5
        ranked = coins[np.argsort(generator.normal(mu * coins))]
        bounds.append([gaussian_bound(ranked, 1e-5), generic_bound(ranked, 1e-5)])
    ours, generic = np.array(bounds).T
    assert np.mean(ours > (gaussian.epsilon(1 / mu, 1e-5) if mu else 0)) <= 0.05
    assert ours.mean() > generic.mean() or not mu


@pytest.mark.slow
def test_a_failed_audit_is_loud_in_the_terminal_the_status_and_the_report(small):
    Path("conf/mechanism").mkdir(parents=True)
    Path("conf/mechanism/quiet.yaml").write_text("_target_: tests.audits.faulty.HalfTheNoise")
    line = "--config-dir", "conf", *small, "audit=canary", "mechanism=dpsgd,quiet"
    for done in (command(*line), command_here(*line)):  # which trains, and which skips
        assert done.returncode == 4 and "AUDIT FAILED: mechanism=quiet" in done.stderr
    verdicts = fl_dp.load_results().set_index("mechanism")["audit.verdict"]
    assert verdicts.to_dict() == {"dpsgd": "passed", "quiet": "failed"}
    page = fl_dp.report(out="out", limits="epsilon<=10").page.read_text("utf-8")
    assert page.index("AUDIT FAILED") < page.index("What was run")
    assert pd.read_csv("out/best.csv")["mechanism"].tolist() == ["dpsgd"]


@pytest.mark.parametrize("right", [240, 330, 400])
def test_without_delta_the_bound_is_the_clopper_pearson_one(right):
    expected = logit(beta.ppf(0.05, right, 400 - right + 1))
    assert lower_bound(4000, 400, right, 0.0) == pytest.approx(expected)
    assert lower_bound(4000, 400, right, 1e-5) < expected


def test_canaries_need_a_mechanism_that_clips_gradients():
    with pytest.raises(FlDpError, match="audit=canary"):
        job(audit=Canary(4000), mechanism=PrivacyMechanism())


def test_membership_scores_are_those_of_scikit_learn():
    generator = np.random.default_rng(0)
    members, others = generator.normal(0, 1, 900).round(1), generator.normal(0.7, 1, 1100).round(1)
    truth, scores = np.arange(2000) < 900, -np.concatenate([members, others])
    false, true, _ = roc_curve(truth, scores, drop_intermediate=False)
    expected = {"auc": roc_auc_score(truth, scores), "tpr_at_1pct_fpr": true[false <= 0.01].max()}
    assert separation(members, others) == pytest.approx(expected)


def test_membership_finds_a_model_that_memorises_and_not_a_private_one():
    data = synthetic(rows=150, features=300, classes=5)
    plain = job(audit=Membership(), mechanism=PrivacyMechanism(), rounds=20, l2=0)
    private = replace(job(0.5), audit=Membership())
    leaky, safe = (done.state.history[-1] for done in trained(data, plain, private))
    assert min(leaky["audit/auc"], leaky["audit/auc/b"]) > 0.85
    assert safe["audit/auc"] == pytest.approx(0.5, abs=0.08)


@pytest.mark.parametrize("engine", ["lanes", "tensor", "opacus"])
def test_reference_models_find_more_members_than_the_loss_does(engine):
    data = synthetic(rows=200, features=150, classes=5)
    plain = job(audit=Membership(2), mechanism=PrivacyMechanism(), rounds=4, l2=0)
    found = trained(data, plain, on=(engine, "cpu")).state.history[-1]
    assert found["audit/reference_auc"] > found["audit/auc"]
    assert found["audit/reference_auc/b"] > 0.8 and verdict_in(found) == "no power"


def test_finding_more_members_than_epsilon_allows_fails_the_audit():
    data, settings = synthetic(150, 300, 5), job(0.5, audit=Membership(2), rounds=20, l2=0)
    honest = trained(data, settings).state.history[-1]
    with FAULTS["no noise"]():
        leaky = trained(data, settings).state.history[-1]
    assert (verdict_in(honest), verdict_in(leaky)) == ("no power", "failed")
    assert honest["audit/tpr_allowed"] == pytest.approx(0.01 * math.exp(0.5), rel=0.01)


@pytest.mark.slow
def test_on_location_reference_models_beat_the_loss_at_one_per_cent(small, real_data):
    path = real_data / "location" / "dataset_location.tgz"
    found = fl_dp.run(
        "dataset=location", {"dataset.path": path}, "mechanism=none", "audit=membership"
    )
    by_loss, by_reference = (found[f"audit/{a}tpr_at_1pct_fpr"].item() for a in ("", "reference_"))
    assert by_reference > 1.5 * by_loss
