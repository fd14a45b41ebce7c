"""The datasets of hospitals, schools and people, against their published sizes and results."""

import numpy as np
import pandas as pd
import pytest
from scipy.io import savemat
from sklearn.metrics import roc_auc_score
from sksurv.linear_model import CoxPHSurvivalAnalysis
from sksurv.util import Surv

import fl_dp
from fl_dp.tracking.store import Store
from tests.data.sources.test_public import source
from tests.tasks.test_outcomes import predictions_of

pytestmark = pytest.mark.slow


@pytest.fixture
def on(small, real_data):
    def settings(name):
        return {"dataset": name, "dataset.path": str(real_data / name), "model": "logistic"}

    return settings


def test_diabetes130_has_its_people_and_keeps_each_on_one_side(on):
    rows = source("diabetes130", on("diabetes130")["dataset.path"]).read()
    assert (len(rows), rows["patient_nbr"].nunique()) == (101_766, 71_518)
    result = fl_dp.run(on("diabetes130"), epsilon=1, rounds=2).iloc[0]
    held_out = rows.index.isin(predictions_of(result)["row"])
    assert not set(rows["patient_nbr"][held_out]) & set(rows["patient_nbr"][~held_out])
    assert result["roc_auc"] > 0.6 and fl_dp.load_model(result).privacy["unit"] == "person"


def test_the_stroke_trials_risks_are_right_by_country_and_in_its_release(on):
    result = fl_dp.run(on("stroke"), epsilon=1).iloc[0]
    assert result["nodes"] == 36 and predictions_of(result)["label"].mean() == pytest.approx(
        0.22, abs=1e-3
    )
    assert abs(result["calibration/mean_error"]) < 0.02 and 0.8 < result["calibration/slope"] < 1.25
    assert result["brier"] < 0.139
    fl_dp.export(result, "out")
    released = Store.at(None, "fl_dp releases").open().runs_so_far()[0].id
    rows = source("stroke", on("stroke")["dataset.path"]).read().dropna(subset="DEAD6M")
    model = fl_dp.load_model(released)
    with pytest.warns(UserWarning, match="none of the model's categories"):
        risks = model.predict_proba(rows)[:, 1]
    assert model.privacy["guarantee"] == "proved" and abs(risks.mean() - 0.22) < 0.03
    assert roc_auc_score(rows["DEAD6M"], risks) > 0.775


def test_the_stroke_trials_time_to_death_is_ranked_as_by_a_pooled_cox_model(on):
    timed = {"dataset.target": "TD", "dataset.event": "DIED", "dataset.horizons": 180}
    result = fl_dp.run(on("stroke"), timed, epsilon=1).iloc[0]
    rows = source("stroke", on("stroke")["dataset.path"]).read().dropna(subset="TD")
    inputs, outcome = (
        fl_dp.load_model(result).encode(rows),
        Surv.from_arrays(rows["DIED"] == 1, rows["TD"]),
    )
    held_out = rows.index.isin(predictions_of(result)["row"])
    cox = CoxPHSurvivalAnalysis(alpha=1).fit(inputs[~held_out], outcome[~held_out])
    assert result["c_index"] > cox.score(inputs[held_out], outcome[held_out]) - 0.02


def test_school_reads_alike_from_matlabs_file_and_beats_the_published_fedavg(on):
    rows = source("school", on("school")["dataset.path"]).read()
    each = [own for _, own in rows.assign(x27=1).groupby("school")]
    cells = np.empty((2, 139), object)
    for place, own in enumerate(each):
        cells[0, place], cells[1, place] = (
            own.filter(like="x").to_numpy(),
            own[["score"]].to_numpy(),
        )
    savemat("school.mat", {"X": cells[:1], "Y": cells[1:]})
    pd.testing.assert_frame_equal(source("school", "school.mat").read(), rows, check_dtype=False)
    result = fl_dp.run(on("school"), epsilon=6).iloc[0]
    assert result["nodes"] == 139 and result["mse"] / 69**2 < 0.02564


def test_tcga_brca_has_flambys_split_and_can_be_released(on):
    result = fl_dp.run(on("tcga_brca"), epsilon=np.inf).iloc[0]
    assert result["nodes"] == 6 and predictions_of(result)["label"].sum() == 32
    assert result["c_index"] > 0.735  # FLamby's FedAvg
    fl_dp.export(result, "out", epsilon=3)
    assert "the event from time 0 to" in pd.read_csv("out/coefficients.csv").columns[3]
