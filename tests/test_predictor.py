import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import fl_dp
from fl_dp import FlDpError
from tests.builders import people
from tests.stored import artifact

pytestmark = pytest.mark.slow


def test_unknown_cells_warn_with_their_column_and_count_and_missing_columns_are_all_named(small):
    model, rows = fl_dp.load_model(fl_dp.run(*small)), people(50)
    odd = rows.assign(sex=["Male"] * 4 + ["F"] * 46, age=["40 yrs"] * 3 + ["40"] * 47)
    with pytest.warns(UserWarning, match=r"sex: 4 cell.*'Male'.*age: 3 unreadable") as given:
        model.predict(odd)
    assert given[0].filename == __file__
    with pytest.raises(FlDpError, match=r"age: 50 of 50 cells, such as '40 yrs', cannot be read"):
        model.predict(rows.assign(age="40 yrs"))
    with pytest.raises(FlDpError, match="3 of the model's columns: 'age', 'sex', 'site'"):
        model.predict(rows.drop(columns=["age", "site", "sex"]))


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_downloaded_folder_is_a_whole_model(small):
    run = fl_dp.run(*small, "epsilon=2").iloc[0]
    rows = people(20).assign(site=[None, "north"] * 10)
    expected = fl_dp.load_model(run).predict_proba(rows)
    shutil.copytree(artifact(run["run_id"], "model"), "downloaded")
    Path("mlflow.db").unlink()
    model = fl_dp.load_model("downloaded")
    np.testing.assert_array_equal(model.predict_proba(rows), expected)
    assert model.columns == ("age", "joined", "score", "sex", "site")
    assert model.epsilon == run["privacy/epsilon"] and model.privacy["delta"] == 1e-5
    assert (
        repr(model) == f"<Predictor: 5 columns to no or yes, ε = {model.epsilon:.3g} (simulated)>"
    )
    scores = model.module()(torch.from_numpy(model.encode(rows)))
    np.testing.assert_allclose(scores.softmax(1).detach(), expected, atol=1e-6)
    with pytest.raises(FlDpError, match="holds no model"):
        fl_dp.load_model(Path("mlartifacts"))


def test_a_model_without_dp_says_so(small):
    model = fl_dp.load_model(fl_dp.run(*small, "mechanism=none"))
    assert model.epsilon == math.inf and repr(model).endswith("no DP>")
