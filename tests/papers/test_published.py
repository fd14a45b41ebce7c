import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from opacus.accountants import PRVAccountant
from opacus.accountants.utils import get_noise_multiplier
from scipy.special import expit

import fl_dp
from fl_dp.config.composing.composer import Composer
from fl_dp.config.parsing.overrides import parse
from fl_dp.config.sweeps.sweep import plan_sweep
from fl_dp.federated.training import Training
from fl_dp.methods.dpsgd_flamby import DpSgdFlamby
from fl_dp.models.custom import Custom
from fl_dp.streams import Streams
from tests import figures
from tests.builders import budget, job, lane, started, synthetic
from tests.engines.engines import OnHost


def planned(*overrides):
    return plan_sweep(Composer.standalone(), parse(["experiment=published", *overrides]))


@pytest.mark.slow
def test_a_presets_parts_replace_its_main_grid_and_an_override_narrows_them():
    counts = pd.Series([setup.names["dataset"] for setup in planned("seed=0,1")]).value_counts()
    assert counts.to_dict() == {"heart": 12, "school": 30, "adult": 10, "mnist": 2}
    (mnist,) = planned("dataset=mnist", "seed=4", "device=cpu")
    assert (mnist.job.rounds, mnist.job.privacy.noise_multiplier, mnist.job.seed) == (15, 1.3, 4)
    with pytest.raises(fl_dp.FlDpError, match="no part of it"):
        planned("dataset=census")


@pytest.mark.parametrize(("rows", "counted"), [(199, 750), (30, 120)])
def test_flambys_noise_is_for_fewer_steps_than_it_takes_and_all_are_charged(rows, counted):
    settings = job(
        mechanism=DpSgdFlamby(),
        privacy=budget(1.0, 1e-4, 1.1, "pld"),
        training=Training(0.001, 4, 1, 0.0, local_steps=100),
        rounds=15,
    )
    (run,) = started(synthetic(rows), replace(settings, nodes=1))
    (entry,), schedule = run.plan.ledger.entries, run.clients.lanes(run.broadcast())[0].schedule
    theirs = get_noise_multiplier(
        target_epsilon=1, target_delta=1e-4, sample_rate=15 / counted, steps=counted
    )
    assert schedule.noise_multiplier == pytest.approx(theirs, rel=0.015)
    assert (schedule.steps, entry.steps, run.plan.assembly.guarantee) == (100, 1500, "nominal")
    taken = PRVAccountant()
    taken.history = [(schedule.noise_multiplier, 4 / rows, 1500)]
    assert 1.3 < entry.spent[-1] == pytest.approx(taken.get_epsilon(1e-4), rel=0.015)


def test_one_output_takes_the_steps_of_a_sigmoid_with_binary_cross_entropy():
    data, model = synthetic(rows=20), Custom(torch.nn.Linear, {"out_features": 1}).build(6, 2)
    start, rows = model.initial(Streams(0)), np.column_stack([data.train.features, np.ones(20)])
    gradients = (expit(rows @ start) - data.train.labels)[:, None] * rows
    clipped = np.minimum(1, 1.1 / np.linalg.norm(gradients, axis=1)) @ gradients
    step = lane(start, range(20), rate=1.0, steps=1, clip=1.1, lr=20.0)
    found = OnHost("modules cpu", data, model).train([step])[0]
    np.testing.assert_allclose(start - found, clipped, atol=1e-4)


@pytest.mark.slow
def test_the_report_puts_each_result_beside_its_source(small, real_data, unrendered):
    for name, more in (("heart", "epsilon=1"), ("adult", "dataset.train_rows=3000")):
        given = f"dataset={name}", f"dataset.path={real_data / name}", more, "seed=0,1"
        runs = fl_dp.sweep("experiment=published", *given, device="cpu", n_jobs=1)
        if name == "heart":
            theirs = runs.query("mechanism == 'dpsgd_flamby'")
    assert figures.spoilt(fl_dp.report("published", figures="fermi_curve")) == {}
    table = pd.read_csv("reports/published/published.csv").set_index("setting")
    first_screen = (
        Path("reports/published/index.html").read_text().partition("What was run</h2>")[0]
    )
    agreeing = (table["verdict"] == "agrees").sum()
    assert f"Ours agree with {agreeing} of 1 published figure." in first_screen
    row = table.loc["its ε = 1"]
    assert row["ours"].startswith(f"{theirs['clients/accuracy_mean'].mean():.3f}")
    assert row["published"] == 0.6853 and len(table) == 3
    assert max(json.loads(f"[{row['ε spent']}]")) == round(theirs["privacy/epsilon"].max(), 2)
    fermi = pd.read_csv("reports/published/fermi.csv")
    assert fermi["our slack"].tolist() == ["no constraint", "0.142", "0.098", "0.046", "0.01"]
