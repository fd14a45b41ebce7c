"""Modules that take ids."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import fl_dp
from fl_dp.engines.select import Request
from fl_dp.errors import FlDpError
from fl_dp.models.custom import Custom
from tests.builders import synthetic
from tests.engines.engines import slow
from tests.models.own import assert_steps_as_autograd, built, scored


class Tokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(12, 4, padding_idx=0), nn.Linear(4, 2)

    def forward(self, ids):
        return self.head(self.table(ids).sum(1))


class Cast(Tokens):
    def forward(self, ids):
        return super().forward(ids.long())


class Sparse(Tokens):
    def __init__(self):
        super().__init__()
        self.table.sparse = True


class Bag(Tokens):
    def __init__(self):
        super().__init__()
        self.table = nn.EmbeddingBag(12, 4, padding_idx=0)

    def forward(self, ids):
        return self.head(self.table(ids))


class OneHot(nn.Linear):
    def __init__(self):
        super().__init__(12, 2)

    def forward(self, ids):
        return super().forward(functional.one_hot(ids, 12).float().mean(1))


class Masked(Tokens):
    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, batch_first=True)

    def forward(self, ids):
        return self.head(self.layer(self.table(ids), src_key_padding_mask=ids == 0)[:, 0])


class Packed(Tokens):
    """It fails on a row of padding alone."""

    def __init__(self):
        super().__init__()
        self.rnn = nn.GRU(4, 4)

    def forward(self, ids):
        steps = nn.utils.rnn.pack_padded_sequence(self.table(ids), (ids > 0).sum(1), True, False)
        return self.head(self.rnn(steps)[1][0])


class WithFlag(Tokens):
    """Its last input has a table of only two entries."""

    def __init__(self):
        super().__init__()
        self.flag = nn.Embedding(2, 2)

    def forward(self, ids):
        return super().forward(ids[:, :-1]) + self.flag(ids[:, -1])


def sentences(count):
    """Ids with padding at the end. The label says whether a 3 or a 7 is among them."""
    ids = np.random.default_rng(0).integers(1, 12, (count, 6))
    ids[:, -1], ids[::2, -2:] = 1, 0
    return {"inputs": ids, "labels": 1 * np.isin(ids, (3, 7)).any(axis=1)}


@pytest.mark.parametrize(
    "kind", [Tokens, *slow(Cast, Sparse, Bag, OneHot, Masked, Packed, WithFlag)]
)
def test_each_row_of_ids_gets_autograds_gradient(kind):
    ids, labels = map(torch.tensor, sentences(10).values())
    data = synthetic(rows=10)
    data = replace(
        data, train=replace(data.train, features=ids.float().numpy(), labels=labels.numpy())
    )
    model, plain = Custom(kind, {}).build(6, 2), kind()
    chosen = Request.of(model, "auto", "cpu", False).cpu_engine
    assert chosen == "modules" or kind not in (Tokens, Cast, Sparse, WithFlag)

    def loss(row):
        return functional.cross_entropy(plain(ids[[row]]), labels[[row]])

    for engine in {chosen, "opacus"}:
        assert_steps_as_autograd(engine, data, model, plain, loss)


@pytest.mark.slow
@pytest.mark.parametrize("given", [Cast, built(Tokens)], ids=["class", "instance"])
def test_a_model_of_ids_learns_loads_and_is_exported(small, given):
    rows = sentences(600)
    settings = {"data": rows, "model": given, "nodes": 2, "rounds": 15, "epsilon": 50}
    run = fl_dp.run({"training.lr": 1, "training.batch_size": 60}, **settings).iloc[0]
    assert run["accuracy"] > 0.85
    model, ids = fl_dp.load_model(run), rows["inputs"][:50]
    (plain := Tokens()).load_state_dict(model.module().state_dict())
    expected = plain(torch.tensor(ids)).detach()
    np.testing.assert_allclose(model.predict_proba(ids), expected.softmax(1), atol=1e-5)
    torch.testing.assert_close(model.module()(torch.tensor(model.encode(ids))), expected)
    with pytest.raises(FlDpError, match="the value 12, "):
        model.predict(np.array([[1, 2, 12, 0, 0, 0]]))

    out = fl_dp.export(run, "out", {"dataset.categories": {"labels": [0, 1]}}, data=rows)
    np.save("ids.npy", ids)
    assert (scored(out, "ids.npy")["prediction"] == rows["labels"][:50]).mean() > 0.8


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "value"), [(Tokens, 12), (Tokens, 2.5), (Cast, -1), (Cast, 40), (Bag, 12)]
)
def test_a_value_that_is_no_id_is_named_before_training(small, kind, value):
    rows = sentences(200)
    rows["inputs"] = rows["inputs"].astype(float)
    rows["inputs"][117, 2] = value
    with pytest.raises(FlDpError, match=rf"inputs hold the value {value}, .*size \(12\)\.$"):
        fl_dp.run(data=rows, model=kind, nodes=2)


@pytest.mark.slow
def test_rows_that_would_no_longer_be_ids_are_refused(small):
    with pytest.raises(FlDpError, match=r"mechanism=input: .*takes ids"):
        fl_dp.run(data=sentences(200), model=Tokens, nodes=2, mechanism="input")
    with pytest.raises(FlDpError, match=r"centred and scaled.*dataset=arrays"):
        fl_dp.run(*small, model=Cast)
