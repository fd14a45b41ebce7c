import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import fl_dp
from fl_dp.data.sources.arrays import Arrays
from fl_dp.models.cnn import Cnn
from fl_dp.tracking.store import Store


def pictures(rows=240):
    """Synthetic: the upper or the lower half is the brighter."""
    generator = np.random.default_rng(0)
    upper, inputs = generator.random(rows) < 0.5, generator.normal(size=(rows, 16, 18))
    inputs[:, :8] += np.where(upper, 1, -1)[:, None, None]
    named = {
        "groups": generator.choice(["F", "M"], rows),
        "clients": generator.integers(7, 10, rows),
    }
    return {"inputs": inputs, "labels": np.where(upper, "up", "down"), **named}


class ByShape(nn.Module):
    def __init__(self, in_shape, classes):
        super().__init__()
        self.head = nn.Linear(in_shape[0], classes)

    def forward(self, rows):
        return self.head(rows.mean(dim=2))


@pytest.mark.slow
@pytest.mark.parametrize("model", ["cnn", "logistic", ByShape])
def test_arrays_train_predict_and_export_in_their_own_shape(small, model):
    arrays = pictures()
    run = fl_dp.run(data=arrays, model=model, epsilon=20, rounds=12, device="cpu")
    assert (run["nodes"].item(), run["partition.column"].item()) == (3, "clients")
    assert run["fairness/roc_auc/F"].item() > 0.9 and run["model"].item() in (model, "custom")
    stored = fl_dp.load_model(run, model=None if isinstance(model, str) else model)
    chances = stored.predict_proba(arrays["inputs"])
    assert np.mean(stored.predict(arrays) == arrays["labels"]) > 0.85
    with pytest.raises(fl_dp.FlDpError, match=r"takes an array of \(rows, 16, 18\)"):
        stored.predict(arrays["inputs"][0])
    if isinstance(model, str):
        fl_dp.export(run, "out", force=True)
        rows = torch.tensor(arrays["inputs"], dtype=torch.float32)
        shape = json.loads(Path("out/encoding.json").read_text())["input_shape"]
        scores = torch.export.load("out/model.pt2").module()(rows.reshape(-1, *shape))
        np.testing.assert_allclose(scores.softmax(1).detach(), chances, atol=1e-5)


@pytest.mark.slow
def test_thresholds_by_group_take_the_groups_beside_the_inputs(small):
    arrays = pictures(600)
    np.savez("own.npz", x=arrays["inputs"], y=arrays["labels"].astype("S"), sex=arrays["groups"])
    names = {"name": "arrays", "path": "own.npz", "inputs": "x", "target": "y", "protected": "sex"}
    run = fl_dp.run(dataset=names, model="logistic", decision="parity", nodes=2, device="cpu")
    stored = fl_dp.load_model(run)
    for rows, cause in (
        (arrays["inputs"], "needs the protected column 'sex'"),
        ({"inputs": arrays["inputs"], "sex": ["F"]}, "'sex', for every row"),
        ({"x": arrays["inputs"]}, 'under "inputs"'),
        ({"inputs": np.nan * arrays["inputs"], "sex": arrays["groups"]}, "NaN"),
    ):
        with pytest.raises(fl_dp.FlDpError, match=cause):
            stored.predict(rows)
    found = stored.predict({"inputs": arrays["inputs"], "sex": arrays["groups"]})
    assert np.mean(found == arrays["labels"]) > 0.85
    with Store.at(None, "fl_dp").artifact(run["run_id"].item(), "predictions.parquet") as file:
        assert len(pd.read_parquet(file)) == 120


def test_a_row_without_a_label_takes_its_inputs_with_it_and_the_inputs_make_the_fingerprint():
    numbers = np.arange(40.0)
    arrays = {"inputs": numbers[:, None], "labels": np.where(numbers % 5, numbers % 2, np.nan)}
    data = Arrays(frame=arrays, target="labels").load()
    for split in (data.train, data.test):
        np.testing.assert_array_equal(split.features[:, 0] % 2, split.labels)
    other = Arrays(frame=arrays | {"inputs": -numbers[:, None]}, target="labels").load()
    assert len(data.train) + len(data.test) == 32 and other.fingerprint != data.fingerprint


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"inputs": None}, "dataset.inputs: there is no array 'inputs'"),
        ({"labels": None}, "dataset.target: there is no array 'labels'"),
        ({"labels": np.eye(240, 2)}, r"'labels' has the shape \(240, 2\)"),
        ({"groups": np.zeros(239)}, r"'groups' has the shape \(239,\)"),
        ({"clients": np.zeros(3)}, r"'clients' has the shape \(3,\)"),
        ({"inputs": np.full((240, 2), "a")}, "a model takes numbers"),
        ({"inputs": np.zeros(240)}, r"give \(rows, \.\.\.\)"),
        ({"inputs": 1e39 * np.eye(240, 2, -5)}, r"2 row\(s\), such as row 5, hold NaN"),
        ({"labels": np.array([{}] * 240)}, "not Python objects"),
    ],
)
def test_arrays_that_do_not_fit_are_refused_by_name(change, cause):
    np.savez("own.npz", **{k: v for k, v in (pictures() | change).items() if v is not None})
    with pytest.raises(fl_dp.FlDpError, match=cause):
        Arrays(path="own.npz", target="labels", protected="groups").load()


@pytest.mark.slow
def test_names_match_in_any_case_and_an_unused_array_is_listed(small, capsys):
    arrays = {name.title(): array for name, array in pictures().items()}
    arrays |= {
        "Inputs": torch.tensor(arrays["Inputs"], requires_grad=True),
        "site": arrays["Clients"],
    }
    quick = {"data": arrays, "model": "logistic", "rounds": 1, "device": "cpu"}
    run = fl_dp.run(**quick)
    assert run["nodes"].item() == 3 and "fairness/gei" in run
    assert "left out site" in capsys.readouterr().out
    assert "fairness/gei" not in fl_dp.run("dataset.protected=null", **quick)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"data": {"inputs": [[1], [1, 2]]}}, "inputs cannot be read as an array"),
        ({"data": pd.DataFrame({"a": [1]}), "dataset": "arrays"}, "use dataset=table"),
        ({"data": pictures(), "dataset": "table"}, "use dataset=arrays"),
    ],
)
def test_data_of_the_wrong_kind_is_refused(settings, cause):
    with pytest.raises(fl_dp.FlDpError, match=cause):
        fl_dp.run(**settings)


def test_the_cnn_is_that_of_opacus_and_says_what_it_takes(small):
    assert sum(p.numel() for p in Cnn((1, 28, 28), 10, "relu").parameters()) == 26_010
    for side in range(16, 21):
        assert Cnn((3, side, 23), 4, "tanh")(torch.zeros(2, 3, side, 23)).shape == (2, 4)
    with pytest.raises(fl_dp.FlDpError, match=r"model=cnn cannot.*it takes images"):
        fl_dp.run(*small, "model=cnn")
