"""At its defaults, a table's model is right for rare levels and for sharp bends."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

import fl_dp
from fl_dp.config.composing.composer import Composer
from fl_dp.config.parsing.python import axes_from
from fl_dp.config.sweeps.sweep import plan_sweep

TABLE = {"dataset": "table", "dataset.path": "rows.csv", "dataset.target": "y", "device": "cpu"}
TABLE |= {"forecast": False}
AS_A_RELEASE = {"dataset.schema": "private", "dataset.schema_rows": "all"}


@pytest.fixture
def patients():
    """A table in which one patient in 70 is in a coma, and three quarters of those die."""
    generator, rows = np.random.default_rng(1), 19_000
    table = pd.DataFrame({"age": generator.normal(70, 10, rows).round()})
    table["state"] = generator.choice(["alert", "drowsy", "coma"], rows, p=[0.786, 0.2, 0.014])
    for sign in range(6):
        table[f"sign_{sign}"] = generator.choice(["no", "yes", "unsure"], rows, p=[0.6, 0.38, 0.02])
    odds = table["state"].map({"alert": -2, "drowsy": -1, "coma": 1.1}) + (table["age"] - 70) / 20
    table["y"] = 1 * (odds + 0.5 * (table["sign_0"] == "yes") + generator.logistic(size=rows) > 0)
    table.to_csv("rows.csv", index=False)
    return table


def errors_by_level(table, run):
    """The stored model's mean risk less a pooled logistic fit's, for each level's rows."""
    held_out = pd.read_parquet(f"mlartifacts/{run['run_id']}/artifacts/predictions.parquet")
    model, training = fl_dp.load_model(run), table.drop(index=held_out["row"])
    scores = model.predict_proba(table.iloc[held_out["row"]])[:, 1]
    np.testing.assert_allclose(scores, held_out["score"], atol=1e-5)
    inputs = pd.get_dummies(training.drop(columns="y").assign(age=lambda t: (t["age"] - 70) / 10))
    pooled = LogisticRegression(C=1e6, tol=1e-8, max_iter=1000).fit(inputs, training["y"])
    errors = model.predict_proba(training)[:, 1] - pooled.predict_proba(inputs)[:, 1]
    return pd.Series({level: errors[inputs[level]].mean() for level in inputs.columns[1:]})


@pytest.mark.parametrize("nodes", [4, 15])
def test_without_dp_every_level_has_the_risk_of_a_pooled_fit(patients, nodes):
    run = fl_dp.run(TABLE, "epsilon=inf", nodes=nodes).iloc[0]
    assert errors_by_level(patients, run).abs().max() < 0.02


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*none of the model's categories")
@pytest.mark.parametrize("schema", [{}, AS_A_RELEASE], ids=["study", "release"])
def test_at_epsilon_1_balance_takes_most_of_the_error_off_a_rare_grave_level(patients, schema):
    def error(balance):
        settings = "epsilon=1", "nodes=4", "trust=secure_sum", "seed=range(3)"
        runs = fl_dp.sweep(TABLE, schema, *settings, {"model.balance": balance}, n_jobs=1)
        errors = [errors_by_level(patients, run)["state_coma"] for _, run in runs.iterrows()]
        return np.abs(errors).mean()

    assert error(True) < error(False) / 2


def test_a_level_that_is_one_small_clients_own_does_not_make_it_diverge():
    generator, rows = np.random.default_rng(1), 30_000
    site = generator.choice(["a", "b", "c", "d", "e"], rows, p=[0.3, 0.3, 0.2, 0.185, 0.015])
    table = pd.DataFrame({"site": site, "x": generator.normal(size=rows).round(2)})
    for device in ("scanner", "scales", "cuff", "assay", "probe", "pump"):
        table[device] = np.where(site == "e", "old", "new")
    table["y"] = table["x"] + 2 * (site == "e") + generator.normal(size=rows)
    table.to_csv("rows.csv", index=False)
    by_site = "partition=column", "partition.column=site", "dataset.task=regression"
    run = fl_dp.run(TABLE, *by_site, "epsilon=inf")
    assert run["mse"].item() == pytest.approx(1, abs=0.1)


def test_under_noise_a_curve_keeps_a_sharp_bend_over_small_whole_numbers():
    generator, rows = np.random.default_rng(1), 12_000
    late = generator.choice(5, rows, p=[0.15, 0.2, 0.4, 0.13, 0.12])
    odds = np.array([-1.5, -1.0, -2.2, -0.7, 0.8])
    table = pd.DataFrame({"late": late, "y": 1 * (odds[late] + generator.logistic(size=rows) > 0)})
    table.to_csv("rows.csv", index=False)
    model = fl_dp.load_model(fl_dp.run(TABLE, "epsilon=0.5", "nodes=10"))
    risks = model.predict_proba(pd.DataFrame({"late": range(5)}))[:, 1]
    dip = expit(odds[1]) - expit(odds[2])
    assert risks[1] - risks[2] == pytest.approx(dip, rel=0.3)


@pytest.mark.parametrize(
    ("line", "epochs"),
    [
        ("epsilon=inf", 4),
        ("epsilon=inf rounds=40", 2),
        ("epsilon=inf training.lr=0.1", 1),
        ("epsilon=inf training.local_steps=3", 1),
        ("epsilon=inf model=mlp", 1),
        ("mechanism=clip_only", 1),
        ("mechanism=client_level", 1),
        ("epsilon=1", 1),
    ],
)
def test_only_plain_training_at_the_default_rate_takes_further_epochs(line, epochs):
    (setup,) = plan_sweep(Composer.standalone(), axes_from((TABLE, *line.split()), {}, sweeps=True))
    assert setup.job.training.local_epochs == epochs


@pytest.mark.parametrize("method", ["algorithm=local", "training.local_epochs=4 rounds=4"])
def test_a_client_whose_rows_all_have_an_extreme_value_does_not_diverge(method):
    generator = np.random.default_rng(0)
    site = np.repeat(np.arange(20), 100)
    inputs = generator.normal(size=(2000, 3)) + 30 * (site == 0)[:, None]
    table = pd.DataFrame(inputs, columns=["a", "b", "c"]).assign(site=site.astype(str))
    table["y"] = generator.normal(size=2000)
    study = "dataset.target=y dataset.task=regression partition=column partition.column=site"
    study += f" dataset.differs=[a,b,c] model=logistic epsilon=inf {method}"
    results = fl_dp.run(*study.split(), data=table)
    assert results["mse"].item() < 1.5  # the outcome's variance is 1
