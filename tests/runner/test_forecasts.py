import pytest

import fl_dp
from fl_dp.tracking.store import Store
from tests.builders import clinic

STUDY = {"dataset.target": "event", "nodes": 2, "rounds": 2}


def forecasts():
    return [run for run in Store.at(None).open().runs() if run.is_forecast]


def test_a_study_of_a_table_has_the_score_of_the_same_job_with_a_private_schema(capsys):
    table = clinic(4000)
    results = fl_dp.sweep(STUDY, data=table, epsilon=[2, "inf"], n_jobs=1).set_index("epsilon")
    printed = capsys.readouterr().out
    as_a_release = "dataset.schema=private", "dataset.schema_rows=all"
    asked_for = fl_dp.run(STUDY, *as_a_release, data=table, epsilon=2)

    foretold = results.loc[2, "release/roc_auc"]
    assert foretold == pytest.approx(asked_for["roc_auc"].item(), abs=1e-6)
    assert foretold != results.loc[2, "roc_auc"]
    assert results["release/roc_auc"].isna().tolist() == [False, True]
    assert "release AUC" in printed and f"{foretold:.3f}" in printed
    assert "Jobs: 2 finished." in printed
    (forecast,) = forecasts()
    assert forecast.tags["mlflow.parentRunId"] == results.loc[2, "run_id"]
    assert forecast.id != asked_for["run_id"].item()


def test_a_finished_study_gets_its_forecast_without_being_trained_again():
    table = clinic(4000)
    first = fl_dp.run(STUDY, data=table, epsilon=2, forecast=False)
    assert not forecasts()
    second = fl_dp.run(STUDY, data=table, epsilon=2)
    third = fl_dp.run(STUDY, data=table, epsilon=2)
    assert first["run_id"].item() == second["run_id"].item()
    assert second["release/roc_auc"].item() == third["release/roc_auc"].item()
    assert len(forecasts()) == 1


def test_a_study_goes_on_and_says_so_where_its_release_would_be_refused(capsys):
    results = fl_dp.run(STUDY, data=clinic(300), epsilon=0.05)
    assert results["status"].item() == "FINISHED"
    assert results["release.forecast"].item() == "refused"
    assert "At ε = 0.05, a release would be refused" in capsys.readouterr().err
    assert not forecasts()


def test_a_tuned_job_is_foretold_with_the_values_that_won():
    tuning = "tune=grid", "tune.space.training.lr=[1e-5,0.3]"
    results = fl_dp.run(STUDY, *tuning, data=clinic(4000), epsilon=2)
    (forecast,) = forecasts()
    assert float(forecast.params["training.lr"]) == results["training.lr"].item() == 0.3


def test_a_public_dataset_is_foretold_only_on_request():
    study = {"dataset.train_rows": 3000, "model": "logistic", "nodes": 2, "rounds": 1}
    assert "release/roc_auc" not in fl_dp.run(study)
    assert fl_dp.run(study, forecast=True)["release/roc_auc"].item() > 0.5


def test_a_study_names_the_column_whose_rare_values_a_release_would_merge(capsys):
    table = clinic(4000).assign(ward=[f"ward {row % 200 // 4}" for row in range(4000)])
    fl_dp.run(STUDY, data=table, epsilon=0.5)
    assert "merge their rare values, unless you declare them: ward." in capsys.readouterr().err
