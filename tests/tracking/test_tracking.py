import json
import math
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from mlflow.utils.validation import _validate_metric_name
from sklearn.metrics import f1_score, roc_auc_score

import fl_dp
from fl_dp.accounting import prv
from fl_dp.reporting.runs.study import Study
from fl_dp.tracking.keys import metric_key
from fl_dp.tracking.store import Store, hide_passwords
from tests.builders import people

NAMES = [">50", "<=50", "São Paulo", "=1+1", "<b>", "a/../b"]


def artifacts(result):
    return Path("mlartifacts") / result["run_id"].item() / "artifacts"


def test_a_run_keeps_its_params_tags_metrics_and_artifacts(small):
    result = fl_dp.run(
        *small, "epsilon=2", "local_metrics=true", "partition=dirichlet", calibration="none"
    )
    (run,) = Store.at(None).open().runs()
    assert (
        run.params.items()
        >= {
            **{"dataset": "table", "partition": "dirichlet", "mechanism": "dpsgd", "epsilon": "2"},
            **{"nodes": "3", "rounds": "3", "seed": "0", "training.lr": "auto"},
        }.items()
    )
    assert (
        run.tags.items()
        >= {
            **{"version": fl_dp.__version__, "device": "cpu", "engine": "lanes", "format": "1"},
            **{
                "privacy.unit": "record",
                "privacy.guarantee": "simulated",
                "privacy.noise": "seeded",
            },
        }.items()
    )
    assert run.tags["commit"] and run.tags["data.fingerprint"]
    rates = "eor", "tpr", "fpr", "selection_rate", "accuracy", "roc_auc"
    by_group = [f"{rate}/{g}" for rate in rates for g in "FM"]
    overall = ["dfba", "gei", "equalized_odds_difference", "demographic_parity_difference"]
    assert {name for name in run.metrics if not name.startswith("clients/")} == {
        *("communication/bytes", "communication/exchanges"),
        *("accuracy", "f1", "precision", "recall", "loss", "classes_predicted"),
        *("roc_auc", "average_precision", "balanced_accuracy"),
        *("local/accuracy_mean", "privacy/epsilon", "training/lr", "training/clip_norm"),
        *(f"fairness/{name}" for name in by_group + overall),
        *("brier", "calibration/slope", *(f"calibration/mean_error{g}" for g in ("", "/F", "/M"))),
    }
    rounds = fl_dp.load_results(by_round=True)
    assert list(rounds["round"]) == [1, 2, 3] and rounds["privacy/epsilon"].is_monotonic_increasing

    folder = artifacts(result)
    assert {file.name for file in folder.iterdir()} == {
        "client_metrics.parquet",
        *("config.yaml", "model", "origin.json", "predictions.parquet", "privacy.json"),
    }
    assert yaml.safe_load((folder / "config.yaml").read_text())["privacy"]["delta"] == 1e-5
    table = pd.read_parquet(folder / "predictions.parquet")
    assert f1_score(table["label"], table["prediction"]) == pytest.approx(run.metrics["f1"])
    assert roc_auc_score(table["label"], table["score"]) == pytest.approx(
        run.metrics["roc_auc"], 1e-9
    )
    assert set(table["group"]) == {"F", "M"}
    clients = json.loads((folder / "privacy.json").read_text())["clients"]
    assert sum(client["rows"] for client in clients) == 320
    for client in clients:
        sigma, rate, steps = (client[key] for key in ("noise_multiplier", "sample_rate", "steps"))
        assert 1.94 <= prv.epsilon(sigma, rate, steps, client["delta"], 1e-3) <= 2
    assert max(client["epsilon"] for client in clients) == run.metrics["privacy/epsilon"]


@pytest.mark.slow
def test_no_privacy_no_groups_and_no_seed_are_logged_as_such(small, capsys):
    plain = fl_dp.run(*small, "mechanism=none", "dataset.protected=null", "dataset.log_counts=true")
    assert plain[["epsilon", "privacy/epsilon"]].to_numpy().tolist() == [[math.inf, math.inf]]
    assert plain["privacy.guarantee"].item() == "none" and plain.filter(like="fairness").empty
    assert pd.read_parquet(artifacts(plain) / "clients.parquet")["rows"].sum() == 320
    fresh = fl_dp.run(*small, "seed=null", "privacy.delta=0.01", "dataset.schema=held_out")
    assert (fresh["seed"].item(), fresh["privacy.noise"].item()) == (None, "fresh")
    assert not list(Path("multirun").rglob("*.npz"))
    assert "privacy.delta=0.01 is not below" in capsys.readouterr().err


@pytest.mark.slow
def test_output_paper_is_nominal_and_warns_once(small, capsys):
    results = fl_dp.sweep(*small, "mechanism=output_paper", "epsilon=1,10", n_jobs=1)
    assert set(results["privacy.guarantee"]) == {"nominal"}
    assert capsys.readouterr().err.count("does not give its stated ε") == 1


@pytest.mark.slow
def test_any_group_name_is_logged_and_comes_back(small):
    people(600).assign(sex=NAMES * 100).to_csv("people.csv", index=False)
    result = fl_dp.run(*small, "audit=membership")
    table = pd.read_parquet(artifacts(result) / "predictions.parquet")
    for name, rate in table.groupby("group")["prediction"].mean().items():
        assert result[f"fairness/selection_rate/{name}"].item() == pytest.approx(rate)
    assert {f"audit/auc/{name}" for name in NAMES} <= set(result)


@pytest.mark.slow
@given(st.sets(st.text(min_size=1, max_size=300) | st.sampled_from(NAMES), min_size=2, max_size=4))
def test_group_keys_are_valid_and_distinct(names):
    keys = {metric_key(f"fairness/selection_rate/{name}") for name in names}
    assert len(keys) == len(names)
    for key in keys:
        _validate_metric_name(key)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        ["model=mlp", "audit=canary"],
        ["model=svm", "mechanism=output"],
        ["mechanism=input", "epsilon=1e3"],
        ["decision=f1", "mechanism=output"],
        ["decision=f1", "audit=canary"],
    ],
)
def test_the_stored_model_repeats_the_runs_predictions_from_raw_rows(small, settings):
    from fl_dp.data.sources.table import Table

    result = fl_dp.run(*small, *settings, "rounds=30", "training.lr=0.5")
    held_out = people().drop(Table(path="people.csv", target="hired").load().cells.index)
    model = fl_dp.load_model(result["run_id"].item())
    stored = pd.read_parquet(artifacts(result) / "predictions.parquet")["prediction"]
    assert stored.nunique() == 2
    np.testing.assert_array_equal(model.predict(held_out), np.array(model.classes)[stored])
    with pytest.raises(fl_dp.FlDpError, match="columns: 'age'"):
        model.predict(held_out.drop(columns="age"))


def test_passwords_are_not_shown():
    assert hide_passwords("postgresql://me:p@ss@127.0.0.1/db") == "postgresql://me:***@127.0.0.1/db"


@pytest.mark.slow
@pytest.mark.parametrize("cut_by_mlflow", [(), (0,), (0, 1)], ids=["new", "mixed", "earlier"])
def test_jobs_that_differ_only_at_the_end_of_a_long_setting_stay_apart(small, cut_by_mlflow):
    table = people().assign(**{f"{letter}{'x' * 2100}": range(400) for letter in "abc"})
    table.to_csv("people.csv", index=False)
    bounds = {name: [0, 400] for name in table.columns[-3:]}
    for seed, most in product((0, 1), (400, 4000)):
        with pytest.MonkeyPatch.context() as patch:
            if seed in cut_by_mlflow:  # as up to 8306eec
                patch.setattr("fl_dp.tracking.runlog.abridged", str, raising=False)
            own = bounds | {table.columns[-1]: [0, most]}
            fl_dp.run(*small, {"dataset.bounds": own}, seed=seed)
    study = Study.load(Store.at(None))
    assert study.axes == ["dataset.bounds"]
    assert [len(cell.runs) for cell in study.cells] == [2, 2]
