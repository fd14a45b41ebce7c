"""A module of one's own under losses other than classification's."""

import warnings
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.nn import functional

import fl_dp
from fl_dp.engines.select import Request
from fl_dp.errors import FlDpError
from fl_dp.models.custom import Custom
from fl_dp.models.losses import BinaryCrossEntropy
from tests.builders import synthetic
from tests.models.own import assert_steps_as_autograd, built, scored
from tests.tasks.quantity import SquaredError
from tests.tasks.test_task import quantity  # noqa: F401


def curved(in_features, out_features):
    return nn.Sequential(nn.Linear(in_features, 8), nn.GELU(), nn.Linear(8, out_features))


class Flat(nn.Module):
    def __init__(self, in_features):
        super().__init__()
        self.net = curved(in_features, 1)

    def forward(self, rows):
        return self.net(rows).squeeze()


class Branching(nn.Linear):
    def forward(self, rows):
        return super().forward(torch.stack([row if row[0] > 0 else row.cos() for row in rows]))


def bounded(in_features, out_features):
    return nn.Sequential(nn.Linear(in_features, out_features), nn.Sigmoid())


def halved_squares(scores, targets):
    return (scores - targets) ** 2 / 2


def against_the_rest(scores, targets):
    return functional.binary_cross_entropy_with_logits(scores, targets.float(), reduction="sum")


@dataclass(frozen=True)
class Weighted:
    """A row's targets are a value and a weight, however many scores it has."""

    def value(self, scores, targets):
        return (targets[..., 1:] ** 2 * halved_squares(scores, targets[..., :1])).sum(axis=-1)

    def slope(self, scores, targets):
        return targets[..., 1:] ** 2 * (scores - targets[..., :1])


@pytest.mark.parametrize(
    ("factory", "outputs", "loss", "by_hand", "engine"),
    [
        (curved, 1, SquaredError(), halved_squares, "modules"),
        (curved, 2, SquaredError(), halved_squares, "modules"),
        (Flat, 1, SquaredError(), halved_squares, "modules"),
        (bounded, 1, SquaredError(), halved_squares, "modules"),
        (Branching, 3, SquaredError(), halved_squares, "opacus"),
        (nn.Linear, 3, SquaredError(), halved_squares, "tensor"),
        (curved, 3, BinaryCrossEntropy(), against_the_rest, "modules"),
        (Flat, 1, Weighted(), Weighted().value, "modules"),
        (curved, 5, Weighted(), Weighted().value, "modules"),
    ],
)
def test_a_step_follows_each_rows_gradient_of_the_tasks_loss(
    factory, outputs, loss, by_hand, engine
):
    data = synthetic(rows=10, classes=3)
    if columns := {SquaredError(): outputs, Weighted(): 2}.get(loss):
        values = np.random.default_rng(1).normal(size=(10, columns)).astype(np.float32)
        data = replace(data, train=replace(data.train, values=values))
    model = Custom(factory, {}).build(6, outputs, loss)
    assert Request.of(model, "auto", "cpu", False).cpu_engine == engine and not model.ends_in
    plain = factory(6) if factory is Flat else factory(6, outputs)
    rows, targets = torch.tensor(data.train.features), torch.tensor(data.train.targets(outputs))

    def of_row(row):
        return by_hand(plain(rows[[row]]).reshape(1, -1), targets[[row]])

    for each in {engine, "opacus"}:
        assert_steps_as_autograd(each, data, model, plain, of_row)


@dataclass(frozen=True)
class OfLogits(SquaredError):
    takes_logits = True


def test_outputs_are_logits_only_where_the_loss_says_so():
    assert Custom(bounded, {}).build(6, 3, OfLogits()).ends_in == "sigmoid"
    with pytest.raises(FlDpError, match=r"2 output\(s\): it gives a row one score"):
        Custom(Flat, {}).build(6, 2, SquaredError())


def test_a_loss_of_ones_own_is_for_classes():
    with pytest.raises(FlDpError, match=r"training\.loss=HuberLoss.*task has its own"):
        Custom(Flat, {}, nn.HuberLoss()).build(6, 1, SquaredError())


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"model": "custom", "model._target_": f"{__name__}.curved", "engine": "tensor"},
        {"model": Flat, "engine": "opacus"},
        {"model": built(Flat, 2)},
    ],
    ids=["by name", "flat in opacus", "instance"],
)
def test_a_module_learns_a_quantity_loads_and_is_exported(quantity, settings):  # noqa: F811
    run = fl_dp.run(*quantity, settings, epsilon=20, config_dir="conf").iloc[0]
    rows = pd.read_csv("rows.csv")
    with warnings.catch_warnings(action="error"):  # that the module has changed
        predicted = fl_dp.load_model(run).predict(rows)
    assert abs(predicted - (rows[["a", "b"]] @ [8, -3] + 5)).mean() < 1
    out = fl_dp.export(run, "out", force=True)
    np.testing.assert_allclose(10 * scored(out, "rows.csv").iloc[:, 0], predicted, atol=1e-4)
