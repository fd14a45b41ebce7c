"""A sweep says what it really did: the rate, the clip norm, and any addition to plain DP-SGD."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest

import fl_dp
from fl_dp.extend import Controller, DpSgd, PrivacyMechanism, SampledGaussian
from fl_dp.tracking.formats import upgraded_run
from fl_dp.tracking.runs import StoredRun
from tests.builders import job, synthetic, trained
from tests.federated.test_plugins import ROOT, NoisyUpdates

USED = ["training/lr", "training/clip_norm"]


class Halving(Controller):
    setting, budget_share = ("mechanism", "halved"), 0.1

    def init(self, clients, groups):
        return {"factor": np.array(1.0)}

    def answer(self, rows, memory):
        return np.zeros(1)

    def update(self, answers, memory):
        return {"factor": memory["factor"] / 2}

    def steer(self, steering, memory):
        step = replace(steering.step, lr=steering.step.lr * float(memory["factor"]))
        return replace(steering, step=step)


class Halved(DpSgd):
    def controllers(self, privacy):
        return (Halving(),)


@dataclass(frozen=True)
class OwnSteps(PrivacyMechanism):
    guarantee, reads = "proved", ("epsilon", "delta", "clip_norm", "accountant", "composition")

    def clips(self, epsilon):
        return True

    def cost(self, job, schedule, classes):
        return SampledGaussian(schedule.sample_rate, schedule.steps)


class OwnUpdates(NoisyUpdates):
    pass


def test_each_round_logs_the_rate_that_a_controller_gave_it():
    run = trained(synthetic(), job(mechanism=Halved(), lr=0.4, rounds=3))
    assert [metrics["training/lr"] for metrics in run.state.history] == [0.4, 0.2, 0.1]


@pytest.mark.slow
def test_a_users_noisy_steps_get_dpsgds_rule_and_other_noise_gets_a_warning(small, capsys):
    targets = {"mechanism._target_": [DpSgd, OwnSteps]}
    built_in, own = fl_dp.sweep(*small, "epsilon=1", targets, n_jobs=1)[USED].to_numpy()
    assert own == pytest.approx(built_in) and built_in[1] != 4
    assert "outside the local steps" not in capsys.readouterr().err

    row = fl_dp.run(*small, {"mechanism._target_": OwnUpdates}).iloc[0]
    assert row["training/clip_norm"] == 4 and row["training/lr"] > 0
    assert "its training.lr and privacy.clip_norm cannot follow" in capsys.readouterr().err


@pytest.mark.slow
def test_given_values_are_logged_too_and_unused_ones_are_not(small):
    given = fl_dp.run(*small, "training.lr=0.25", "privacy.clip_norm=2")
    assert given[USED].iloc[0].tolist() == [0.25, 2]
    without_dp = fl_dp.run(*small, "epsilon=inf")
    assert "training/clip_norm" not in without_dp and without_dp["privacy.clip_norm"].item() is None
    assert not set(USED) & set(fl_dp.run(*small, "mechanism=objective"))


@pytest.mark.parametrize(
    ("mechanism", "epsilon", "read"),
    [("dpsgd", "inf", "null"), ("dpsgd", "1", "4"), ("clip_only", "inf", "4")],
)
def test_an_earlier_releases_run_without_dp_reads_like_a_new_one(mechanism, epsilon, read):
    params = {"mechanism": mechanism, "epsilon": epsilon, "privacy.clip_norm": "4"}
    run = StoredRun("id", "name", "FINISHED", params, {"format": "1"}, {})
    assert upgraded_run(run).params["privacy.clip_norm"] == read


@pytest.mark.slow
def test_the_terminal_says_how_to_get_plain_dpsgd(small, capsys):
    fl_dp.sweep(*small, "epsilon=1,10", "rounds=8", n_jobs=1)
    (line,) = [line for line in capsys.readouterr().out.splitlines() if "DP-SGD" in line]
    assert "part of ε to recalibration and averages its last models" in line
    plain = fl_dp.run(*small, "rounds=8", *line.partition("add ")[2].split()).iloc[0]
    assert "DP-SGD" not in capsys.readouterr().out
    assert (plain["calibration"], plain["training.average"]) == ("none", 0)


@pytest.mark.slow
def test_the_documented_mechanism_finishes_with_the_default_model(capsys):
    page = (ROOT / "docs/reference/parts.md").read_text("utf-8")
    name, text = re.search(r"# (conf/mechanism/noisy_updates.yaml)\n(.*?)```", page, re.S).groups()
    Path(name).parent.mkdir(parents=True)
    Path(name).write_text(text.replace("noisy_updates.NoisyUpdates", f"{__name__}.OwnUpdates"))
    results = fl_dp.run("mechanism=noisy_updates", "device=cpu", config_dir="conf")
    assert results["loss"].item() < np.log(2) and "cannot follow" not in capsys.readouterr().err


@pytest.mark.parametrize(("nodes", "is_told"), [(3, True), (1, False)])
def test_a_job_with_secret_noise_says_that_its_clients_are_simulated(small, capsys, nodes, is_told):
    fl_dp.run(*small, "seed=null", nodes=nodes)
    assert (f"dealt to {nodes} simulated clients" in capsys.readouterr().out) == is_told
