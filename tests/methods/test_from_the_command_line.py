"""The methods as a user meets them: settings, warnings, baselines, tuning and reports."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fl_dp
from fl_dp.config.composing.composer import Composer
from fl_dp.config.parsing.overrides import parse
from fl_dp.config.sweeps.sweep import plan_sweep
from fl_dp.config.sweeps.trials import searches
from fl_dp.errors import FlDpError
from fl_dp.methods.rate_constraint import Parity
from tests import figures
from tests.builders import people

pytestmark = pytest.mark.slow


def sweep(*settings):
    return fl_dp.sweep(*settings, n_jobs=1)


def said(capsys):
    return " ".join("".join(capsys.readouterr()).split())


@pytest.mark.parametrize(
    ("method", "setting"),
    [
        ("algorithm=fairfed", "algorithm.statistics_share"),
        ("algorithm=reweigh", "algorithm.statistics_share"),
        ("constraint=odds", "constraint.statistics_share"),
        ("privacy.clipping=adaptive", "privacy.clipping=fixed"),
    ],
)
def test_statistics_that_are_mostly_noise_draw_a_warning_that_names_a_setting(
    small, capsys, method, setting
):
    sweep(*small, method, "epsilon=100")
    assert "mostly noise" not in said(capsys)
    for _ in ("when it is run", "and when it is skipped"):
        sweep(*small, method, "epsilon=0.3")
        warning = said(capsys).partition(f"{method} acts on statistics that are mostly noise")[2]
        assert setting in warning


def test_thresholds_from_too_few_rows_draw_a_warning(small, capsys):
    sweep(*small, "decision=odds")
    assert "Raise dataset.validation_fraction" in said(capsys)
    people(4000).to_csv("people.csv", index=False)
    sweep(*small, "decision=odds")
    assert "mostly noise" not in said(capsys)


def test_fairfed_logs_each_clients_share_in_each_round(small):
    sweep(*small, "algorithm=fairfed", "algorithm.beta=0.5")
    shares = fl_dp.load_results(by_round=True).filter(like="algorithm/share/")
    assert shares.shape == (3, 3) and shares.nunique().min() == 3
    np.testing.assert_allclose(shares.sum(axis=1), 1)


def test_a_sweep_over_the_noise_multiplier_reads_epsilon_off_and_is_reported(small, capsys):
    runs = sweep(
        *small,
        "privacy.noise_multiplier=1,2",
        "epsilon=3,4",
        "baselines=true",
        "audit=canary",
        "audit.canaries=100",
    )
    assert "epsilon is ignored" in said(capsys)
    own = runs.query("nodes == 3 and algorithm == 'fedavg' and mechanism == 'dpsgd'")
    assert own["epsilon"].isna().all() and list(own["privacy.noise_multiplier"]) == [1, 2]
    assert own["privacy/epsilon"].iloc[0] > 2 * own["privacy/epsilon"].iloc[1]
    fl_dp.report(out="out", limits="epsilon<=100", figures="frontier")
    assert len(pd.read_csv("out/cost_of_privacy.csv")) == 6
    with pytest.raises(FlDpError, match="needs a budget"):
        sweep(*small, "privacy.noise_multiplier=1", "dataset.schema=private")


def test_each_client_alone_goes_without_what_needs_a_global_model(small):
    methods = "constraint=parity", "algorithm.participation=0.5", "privacy.clipping=adaptive"
    runs = sweep(*small, *methods, "baselines=true").set_index("algorithm")
    assert set(runs["status"]) == {"FINISHED"} and len(runs) == 7
    assert set(runs["constraint"]["local"]) == {"none"}
    runs = runs[runs["model"] != "trees"]
    assert set(runs["constraint"]["fedavg"]) == {"parity"}


def test_neither_adam_nor_secret_noise_forces_a_slower_engine(small, capsys):
    fast = sweep(*small, "training.optimizer=adam", "privacy.clipping=automatic")
    assert "slower" not in said(capsys) and fast["engine"].item() == "lanes"
    assert sweep(*small, "seed=null", "dataset.schema=held_out")["engine"].item() == "lanes"
    assert "slower" not in said(capsys)


def test_a_trial_cannot_win_by_ignoring_the_constraint(small, monkeypatch):
    table = people(6000)
    table["hired"] = np.where(table["score"] > np.where(table["sex"] == "M", 1500, 2500), "y", "n")
    table.to_csv("people.csv", index=False)
    line = *small, "constraint=parity", "rounds=4", "tune=grid", "tune.metric=accuracy"
    line += ("tune.space.training.average=[0,1]",)
    kept = sweep(*line)["validation/fairness/demographic_parity_difference"].item()
    monkeypatch.setattr(Parity, "violation", lambda *_: 0.0)
    assert kept < sweep(*line)["validation/fairness/demographic_parity_difference"].item()


def test_the_presets_report_pairs_each_method_with_fedavg(small):
    narrow = "partition=iid", "epsilon=10", "seed=0,1", "tune=none", "algorithm=fedavg,scaffold"
    line = "dataset.train_rows=500", "dataset.test_rows=500", "rounds=2", "dataset=census"
    runs = sweep(*line, *narrow, "constraint=none,parity", "tracking.experiment=remedies")
    assert figures.spoilt(fl_dp.report("remedies", out="out", figures="trade_offs")) == {}
    found = pd.read_csv("out/differences.csv").set_index("method")["roc_auc"]
    means = runs.groupby(["algorithm", "constraint"])["roc_auc"].mean()
    expected = means["fedavg", "parity"] - means["fedavg", "none"]
    assert len(found) == 3 and found["constraint=parity slack=0.02"] == pytest.approx(expected)
    assert Path("out/trade_offs_1.pdf").exists()


def test_the_preset_gives_every_method_as_many_trials():
    found = searches(planned("experiment=remedies", "dataset=census", "seed=0", "epsilon=1"))
    counts = [
        len(search.trials) for setup, search in found.items() if setup.assembly.guarantee != "none"
    ]
    assert set(counts) == {6} and len(counts) > 40


def planned(*settings):
    return plan_sweep(Composer.standalone(), parse(settings))


@pytest.mark.parametrize("space", ["constraint=[none,parity]", "privacy.clipping=[fixed,adaptive]"])
def test_a_client_alone_is_not_tuned_over_what_needs_a_global_model(space):
    found = searches(planned("tune=grid", "baselines=true", f"tune.space.{space}"))
    trials = {
        (s.names["algorithm"], len(x.trials))
        for s, x in found.items()
        if s.assembly.guarantee != "none"
    }
    assert trials == {("fedavg", 2), ("local", 1)}


def test_tuning_leaves_out_a_setting_that_the_job_ignores():
    (search,) = searches(
        planned("tune=grid", "tune.space.privacy.clip_quantile=[0.5,0.9]")
    ).values()
    assert not search.axes
