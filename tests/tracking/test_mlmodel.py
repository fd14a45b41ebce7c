"""MLflow's own functions and commands on a run's model."""

import json
import sys
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import pytest
import torch

import fl_dp
from fl_dp.tracking.store import Store
from tests.builders import clinic, people


@pytest.fixture(autouse=True)
def _mlflow_reads_the_tests_store(monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", Store.at(None).uri)
    monkeypatch.setattr(sys, "path", list(sys.path))


def loaded(results, **more):
    return mlflow.pyfunc.load_model(f"runs:/{results['run_id'].item()}/model", **more)


def stored_predictions(results):
    with Store.at(None).artifact(results["run_id"].item(), "predictions.parquet") as file:
        return pd.read_parquet(file)


def test_mlflow_gives_a_runs_own_predictions_for_raw_rows_of_any_type(small):
    results = fl_dp.run(*small)
    model, stored = loaded(results), stored_predictions(results)
    rows = pd.read_csv("people.csv").iloc[stored["row"]]
    assert rows["score"].isna().any() and stored["prediction"].nunique() == 2
    as_text = pd.read_csv("people.csv", dtype=str).iloc[stored["row"]]
    typed = rows.astype({"age": "Int16", "site": "category", "joined": "datetime64[s]"})
    for spelling in (rows, as_text, typed):
        assert list(model.predict(spelling)) == [("no", "yes")[n] for n in stored["prediction"]]
        chances = model.predict(spelling, params={"method": "predict_proba"})
        assert chances.index.equals(rows.index)
        np.testing.assert_allclose(chances["yes"], stored["score"], atol=1e-5)

    signature = model.metadata.signature
    assert sorted(signature.inputs.input_names()) == ["age", "joined", "score", "sex", "site"]
    assert [kind.name for kind in signature.outputs.input_types()] == ["string"]
    with pytest.raises(mlflow.MlflowException, match=r"missing inputs \['age'\]"):
        model.predict(rows.drop(columns="age"))
    with pytest.raises(fl_dp.FlDpError, match="method=encode: choose from predict, "):
        model.predict(rows, params={"method": "encode"})


def test_thresholds_by_group_get_their_column_and_their_seed(small):
    results = fl_dp.run(*small, "decision=odds", "dataset.features=[age,score]")
    model, rows = loaded(results), people(2000, seed=1)
    assert "sex" in model.metadata.signature.inputs.input_names()
    for seed in (0, 1):
        expected = fl_dp.load_model(results).predict(rows, seed)
        assert list(model.predict(rows, params={"seed": seed})) == list(expected)


def test_a_quantity_and_a_time_are_predicted_as_numbers(small):
    rows = clinic()
    job = {"data": rows, "model": "logistic", "nodes": 2, "rounds": 2, "device": "cpu"}
    results = fl_dp.run(job, "dataset.target=bmi", "dataset.task=regression")
    model, stored = loaded(results), stored_predictions(results)
    assert [kind.name for kind in model.metadata.signature.outputs.input_types()] == ["double"]
    np.testing.assert_allclose(model.predict(rows.iloc[stored["row"]]), stored["prediction"], 1e-5)

    times = "dataset.target=egfr", "dataset.event=event", "dataset.horizons=[60]"
    results = fl_dp.run(job, *times)
    stored = stored_predictions(results)
    risks = loaded(results).predict(rows.iloc[stored["row"]], params={"method": "predict_risk"})
    np.testing.assert_allclose(risks[60], stored["risk at 60"], atol=1e-5)


@pytest.mark.parametrize("decision", ["argmax", "odds"])
def test_a_model_of_arrays_has_a_tensors_signature(small, decision):
    generator = np.random.default_rng(0)
    inputs = generator.normal(size=(600, 2, 3)).astype(np.float32)
    rows = {"inputs": inputs, "groups": generator.integers(0, 2, 600)}
    data = rows | {"labels": 1 * (inputs[:, 0, 0] > 0)}
    results = fl_dp.run(data=data, model="logistic", nodes=2, rounds=2, decision=decision)
    model = loaded(results)
    assert model.metadata.signature.inputs.inputs[0].shape == (-1, 2, 3)
    predicted = model.predict(inputs if decision == "argmax" else rows, params={"seed": 3})
    assert list(predicted) == list(fl_dp.load_model(results).predict(rows, 3))


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        (["seed=0"], "It is a simulation"),
        (["mechanism=none"], "without differential privacy"),
        (["mechanism=output_paper"], "does not give the stated epsilon"),
        (["seed=null", "algorithm=finetune", "algorithm.noise=false"], "the clients' own models"),
        (["seed=null"], None),
    ],
)
def test_only_a_proved_models_metadata_calls_it_private(small, settings, reason):
    declared = "dataset.categories.hired=[no,yes]", "dataset.categories.sex=[F,M]"
    features = "dataset.features=[age]", "dataset.bounds.age=[18,70]"
    results = fl_dp.run(*small, *declared, *features, *settings)
    metadata = loaded(results).metadata.metadata
    assert metadata["private"] is (reason is None)
    assert metadata["note"].startswith("NOT PRIVATE.") is (reason is not None)
    assert (reason or "secret") in metadata["note"]
    if "mechanism=none" not in settings:
        assert metadata["epsilon"] == pytest.approx(10, rel=0.01) and metadata["delta"] == 1e-5


def test_a_pickled_module_is_loaded_only_when_that_is_asked_for(small):
    table = {"dataset": {"target": "event", "features": ["age", "crp"]}, "data": clinic()}
    results = fl_dp.run(table, model=torch.nn.Linear(2, 2), nodes=2, rounds=1, device="cpu")
    with pytest.raises(fl_dp.FlDpError, match=r"is a pickle.*stored_code"):
        loaded(results)
    model, stored = loaded(results, model_config={"stored_code": True}), stored_predictions(results)
    chances = model.predict(clinic().iloc[stored["row"]], params={"method": "predict_proba"})
    np.testing.assert_allclose(chances["1"], stored["score"], atol=1e-5)


def test_the_mlmodel_file_names_no_path_no_run_and_no_fingerprint(small):
    results = fl_dp.run(*small)
    with Store.at(None).artifact(results["run_id"].item(), "model/MLmodel") as file:
        text = file.read_text()
    hidden = "people.csv", str(Path.cwd()), *results[["run_id", "data.fingerprint"]].iloc[0]
    assert not [word for word in hidden if word in text or json.dumps(word) in text]
