"""A run stores what it trained. Loading finds its frozen base again, or says that it changed."""

from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import fl_dp
from fl_dp.errors import FlDpError
from fl_dp.models.custom import Custom, holding
from fl_dp.streams import Streams
from tests.builders import people

WIDTH = 600  # a square of it takes 1.4 MB


class Based(nn.Module):
    """A trained first and last layer, around a base of a frozen layer and a buffer."""

    def __init__(self, in_features, out_features, source="seed"):
        super().__init__()
        self.first, self.head = nn.Linear(in_features, WIDTH), nn.Linear(WIDTH, out_features)
        self.base = nn.Linear(WIDTH, WIDTH).requires_grad_(False)
        self.register_buffer("mixing", torch.randn(WIDTH, WIDTH) / WIDTH**0.5)
        if source == "file":
            self.base.load_state_dict(torch.load("base.pt"))
        elif source == "chance":  # which no seed repeats
            self.base.bias.copy_(torch.tensor(np.random.default_rng().normal(0, 0.1, WIDTH)))

    def forward(self, rows):
        return self.head(self.base(self.first(rows)).tanh() @ self.mixing)


def artifacts_of(run):
    return next(Path().rglob(f"{run['run_id']}/**/model.json")).parents[1]


def stored_bytes(run):
    return sum(file.stat().st_size for file in artifacts_of(run).rglob("*") if file.is_file())


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*has changed since")  # as one that is built by chance has
@pytest.mark.parametrize("source", ["seed", "file", "chance"])
def test_a_run_stores_no_base_that_can_be_built_again(small, source):
    torch.save(nn.Linear(WIDTH, WIDTH).state_dict(), "base.pt")
    run = fl_dp.run(*small, {"model.source": source}, model=Based, rounds=1, seed=3).iloc[0]
    assert stored_bytes(run) < 300_000
    folder = artifacts_of(run)
    with np.load(folder / "model" / "weights.npz") as arrays:
        untrained = {name for name in arrays if not name.startswith(("first", "head"))}
    assert untrained == ({"base.bias"} if source == "chance" else set())

    predicted = pd.read_parquet(folder / "predictions.parquet")
    rows = pd.read_csv("people.csv").iloc[predicted["row"]]
    chances = fl_dp.load_model(run).predict_proba(rows)[:, 1]
    np.testing.assert_allclose(chances, predicted["score"], atol=1e-5)
    served = mlflow.pyfunc.load_model(str(folder / "model"))
    by_mlflow = served.predict(rows, {"method": "predict_proba"})
    np.testing.assert_allclose(by_mlflow.iloc[:, 1], chances, atol=1e-6)


@pytest.mark.slow
def test_an_export_holds_the_base_and_a_changed_one_is_refused(small):
    torch.save(base := nn.Linear(WIDTH, WIDTH).state_dict(), "base.pt")
    run = fl_dp.run(*small, {"model.source": "file"}, model=Based, rounds=1).iloc[0]
    model, out = fl_dp.load_model(run), fl_dp.export(run, "out", force=True)
    inputs = torch.tensor(model.encode(people(9)))
    base["weight"][17, 400] += 0.001
    expected = model.module()(inputs)
    torch.save(base, "base.pt")
    torch.testing.assert_close(torch.export.load(out / "model.pt2").module()(inputs), expected)
    for use in (fl_dp.load_model, lambda run: fl_dp.export(run, "again", force=True)):
        with pytest.raises(FlDpError, match=r"another frozen base.*1 of its 3 .* base\.weight"):
            use(run)


@pytest.mark.slow
def test_a_module_that_came_built_keeps_its_base_in_its_pickle_alone(small, capsys):
    first = fl_dp.run(*small, rounds=1).iloc[0]
    net = Based(fl_dp.load_model(first).encode(people(1)).shape[1], 2)
    run = fl_dp.run(*small, model=net, rounds=1).iloc[0]
    assert "every run stores its frozen weights" in capsys.readouterr().out
    assert stored_bytes(run) < 1.2 * 2 * 4 * WIDTH**2
    assert fl_dp.load_model(run).module().mixing.equal(net.mixing)


@pytest.mark.parametrize(
    ("change", "noticed"),
    [
        (lambda weight: weight.copy_(weight.nextafter(torch.randn_like(weight))), False),
        (lambda weight: weight.copy_(weight.roll(1, 0)), True),
        (lambda weight: weight.copy_(weight.T.clone()), True),
        (lambda weight: weight[0, 0].add_(0.001), True),
        (lambda weight: weight[5, 5].fill_(np.nan), True),
    ],
    ids=["rounding", "moved rows", "transposed", "one number", "NaN"],
)
def test_only_rounding_passes_for_the_same_base(change, noticed):
    model = Custom(Based, {}).build(5, 2)
    description, state = model.export(model.initial(Streams(0)))
    change((module := model.module()).mixing)
    if noticed:
        with pytest.raises(FlDpError, match="such as mixing"):
            holding(module, state, "It", description["base"])
    else:
        assert holding(module, state, "It", description["base"]) is module


def test_a_model_that_was_stored_with_its_base_takes_that_base():
    model = Custom(Based, {}).build(5, 2)
    state = {name: tensor.numpy() for name, tensor in Based(5, 2).state_dict().items()}
    assert np.array_equal(holding(model.module(), state, "It").mixing, state["mixing"])
