"""Modules that Opacus's hooks got wrong, or could not follow."""

from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from fl_dp.config.stored_model import module_of
from fl_dp.data.encoding.features import Block, Encoding
from fl_dp.errors import FlDpError
from fl_dp.models import rows_apart
from fl_dp.models.custom import Custom, trainable
from fl_dp.streams import Streams
from tests.builders import lane, synthetic
from tests.engines.engines import OnHost

DATA = synthetic(rows=12)


class CellByCell(nn.Module):
    def __init__(self, features, classes):
        super().__init__()
        self.net = nn.Linear(1, classes)

    def forward(self, rows):
        return self.net(rows.reshape(-1, 1)).unflatten(0, rows.shape).sum(dim=1)


class WeightUsedTwice(nn.Module):
    def __init__(self, features, classes):
        super().__init__()
        self.encode, self.head = nn.Linear(features, 5), nn.Linear(features, classes)
        self.spare = nn.Linear(2, 2)

    def forward(self, rows):
        return self.head(self.encode(rows).sin() @ self.encode.weight)


class SharedLookup(nn.Module):
    def __init__(self, features, classes):
        super().__init__()
        self.table = nn.Embedding(features, classes)

    def forward(self, rows):
        return rows @ self.table(torch.arange(rows.shape[1]))


class Branching(nn.Linear):
    def forward(self, rows):
        return super().forward(torch.stack([row if row[0] > 0 else row.cos() for row in rows]))


class CentredInTraining(nn.Linear):
    def forward(self, rows):
        return super().forward(rows - self.training * rows.mean(dim=0))


class Remembering(nn.Linear):
    last = 0.0

    def forward(self, rows):
        before, self.last = self.last, rows.detach().sum() * self.training
        return super().forward(rows + before)


class Jittered(nn.Linear):
    def forward(self, rows):
        return super().forward(rows + self.training * np.random.normal()).squeeze()


def clipped_sum(model, rows, clip_norm):
    """From one step of the engine that takes all the rows."""
    start = model.initial(Streams(0))
    work = lane(start, rows, rate=1.0, steps=1, clip=clip_norm, lr=float(len(rows)))
    return start - OnHost("opacus cpu", DATA, model).train([work])[0]


@pytest.mark.parametrize("kind", [CellByCell, WeightUsedTwice, SharedLookup, Branching])
def test_each_row_gives_autograds_gradient_clipped_by_itself(kind):
    model = Custom(kind, {}).build(6, 2)
    module, gradients = model.holding(torch.tensor(model.initial(Streams(0)))), []
    for row, label in zip(
        *map(torch.tensor, (DATA.train.features, DATA.train.labels)), strict=True
    ):
        loss = nn.functional.cross_entropy(module(row[None]), label[None])
        parts = torch.autograd.grad(loss, trainable(module), materialize_grads=True)
        gradients.append(nn.utils.parameters_to_vector(parts).detach().numpy())
    norms = np.linalg.norm(gradients, axis=1)
    clip_norm = float(np.median(norms))
    expected = np.minimum(1, clip_norm / norms) @ gradients
    np.testing.assert_allclose(clipped_sum(model, range(12), clip_norm), expected, atol=1e-4)
    together = model.scores(model.initial(Streams(0)), DATA.train.features)
    apart = OnHost("opacus cpu", DATA, model).scores(model.initial(Streams(0))[None], False)
    np.testing.assert_allclose(apart[0], together, atol=1e-5)


@pytest.mark.parametrize(
    ("kind", "cause"), [(CentredInTraining, "other rows"), (Remembering, "earlier batches")]
)
def test_a_module_that_mixes_rows_is_refused_and_could_do_no_harm(monkeypatch, kind, cause):
    with pytest.raises(FlDpError, match=f"in training mode.*{cause}"):
        Custom(kind, {}).build(6, 2)
    monkeypatch.setattr(rows_apart, "_refuse_unsuitable", lambda *_: None)
    model = Custom(kind, {}).build(6, 2)
    apart = sum(clipped_sum(model, [row], 0.1) for row in range(12))
    np.testing.assert_allclose(clipped_sum(model, range(12), 0.1), apart, atol=1e-5)


def test_other_generators_and_a_squeezed_output_are_no_cause_for_refusal():
    step = clipped_sum(Custom(Jittered, {}).build(6, 2), [0], 0.01)
    assert np.linalg.norm(step) == pytest.approx(0.01, rel=1e-3)


class Sequences(nn.Module):
    def __init__(self, layer, batch_first=False, ending="last", silent=False):
        super().__init__()
        self.layer, self.ending = layer(4, 4, batch_first=batch_first), ending
        self.head = nn.Linear(4, 2)
        if silent:
            nn.init.zeros_(self.head.weight)

    def forward(self, steps):
        if self.ending == "turned":
            return self.head(self.layer(steps.transpose(0, 1))[0][-1])
        if self.ending == "state":
            return self.head(self.layer(steps)[1][0])
        found = self.layer(steps)
        return self.head((found[0] if isinstance(found, tuple) else found)[:, -1])


@pytest.mark.parametrize(
    "arguments",
    [
        {"layer": nn.LSTM},
        {"layer": nn.GRU, "ending": "state"},
        {"layer": nn.RNN, "silent": True},
        {"layer": partial(nn.TransformerEncoderLayer, dim_feedforward=8)},
    ],
)
def test_a_layer_that_takes_the_rows_for_steps_is_refused_with_advice_that_works(arguments):
    with pytest.raises(FlDpError, match=r"The layer 'layer.*batch_first=True"):
        Custom(Sequences, arguments).build((5, 4), 2)
    Custom(Sequences, arguments | {"batch_first": True}).build((5, 4), 2)


def test_a_layer_that_is_given_its_steps_first_is_accepted():
    Custom(Sequences, {"layer": nn.LSTM, "ending": "turned"}).build((5, 4), 2)


def preceded_by(step):
    class Module(nn.Linear):
        def forward(self, rows):
            return super().forward(step(self, rows))

    return Module


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (lambda s, x: x.cumsum(0) if s.training else x, "training mode.*other rows"),
        (lambda s, x: x.flip(0).cumsum(0).flip(0), "other rows"),
        (lambda s, x: x + torch.arange(len(x))[:, None], "its place in the batch"),
        (lambda s, x: nn.functional.dropout(x, 0.1), "random numbers.*training=self.training"),
        (lambda s, x: x + np.random.normal(), "random numbers in evaluation"),
        (lambda s, x: x / 0, "NaN or infinity"),
    ],
)
def test_a_prediction_must_follow_from_its_row_alone(step, cause):
    with pytest.raises(FlDpError, match=cause):
        Custom(preceded_by(step), {}).build(6, 2)


@pytest.mark.parametrize(
    "step",
    [
        lambda s, x: nn.functional.dropout(x, 0.1, training=s.training),
        lambda s, x: x + 0 * torch.rand(()),
    ],
)
def test_a_draw_that_changes_no_prediction_is_accepted(step):
    Custom(preceded_by(step), {}).build(6, 2)


def test_a_stored_model_opens_though_it_would_now_be_refused():
    stored = {"model": {"target": "", "arguments": {}}, "classes": ["no", "yes"]}
    stored["encoding"] = Encoding(block=Block((6,), 0.0, 1.0)).to_json()
    state = {"weight": np.ones((2, 6), np.float32), "bias": np.zeros(2, np.float32)}
    module = module_of(stored, state, preceded_by(lambda s, x: x.cumsum(0)))
    assert module(torch.ones(1, 6)).tolist() == [[6, 6]]
