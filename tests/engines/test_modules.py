"""Users' modules in the tensor engine and in the fused kernels, against the reference."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import fl_dp
from benchmarks.networks import Plain, Residual
from fl_dp.engines.select import Request
from fl_dp.engines.tensor import modules, per_example
from fl_dp.errors import FlDpError
from fl_dp.models import rows_apart
from fl_dp.models.custom import Custom
from fl_dp.streams import Secret, Streams
from tests.builders import lane, synthetic
from tests.engines.engines import NEEDS_GPU, OnHost, slow
from tests.models.test_rows_apart import (
    Branching,
    CellByCell,
    CentredInTraining,
    Remembering,
    SharedLookup,
    WeightUsedTwice,
)
from tests.simulated_gpu import SimulatedGpu

DATA = synthetic(rows=60, features=12, classes=3)


def request(model):
    return Request.of(model, "auto", "cpu", False)


def between(*layers):
    return lambda i, o: nn.Sequential(*layers, nn.Flatten(), nn.LazyLinear(o))


def residual(i, o):
    module = Residual(i, o, 8)
    for block in module.blocks:
        block[3].p = 0.0
    return module


class Recurrent(nn.Module):
    """One wide layer twice, a layer at every place, a derived bias, and a tied pair."""

    def __init__(self, i, o):
        super().__init__()
        self.lift, self.cell = nn.Linear(4, 40, bias=False), nn.Linear(40, 40)
        self.one, self.other, self.head = nn.Linear(40, 5), nn.Linear(40, 5), nn.Linear(5, o)
        self.other.weight, self.places = self.one.weight, nn.Linear(3, 40)

    def forward(self, rows):
        state = self.lift(rows.view(-1, 3, 4)) + self.places(torch.eye(3, device=rows.device))
        state = self.cell(self.cell(state).tanh()).mean(1)
        state = self.one(state) * self.other(state.sin())
        return functional.linear(state, weight=self.head.weight, bias=2 * self.head.bias)


class Attending(nn.Module):
    def __init__(self, i, o):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, batch_first=True)
        self.head = nn.Linear(4, o)

    def forward(self, rows):
        return self.head(self.layer(rows.view(-1, 3, 4)).mean(1))


def images(i, o):
    first = nn.Conv2d(2, 3, (2, 3), stride=(1, 2), padding=(2, 1), dilation=(2, 1))
    last = nn.Conv2d(3, 3, 3, padding="same"), nn.Conv2d(3, 3, 1, groups=3)
    middle = nn.ReLU(), nn.MaxPool2d(2, 1), nn.Conv2d(3, 3, 2, padding=1, padding_mode="circular")
    return between(nn.Unflatten(1, (2, 2, 3)), first, *middle, *last)(i, o)


def partly_frozen(i, o):
    first, last = nn.Linear(i, 5), nn.Linear(5, o)
    first.weight.requires_grad_(False), last.bias.requires_grad_(False)
    return nn.Sequential(first, nn.GELU(), last)


def normalised_images(i, o):
    return between(nn.Unflatten(1, (2, 2, 3)), nn.Conv2d(2, 4, 2), nn.GroupNorm(2, 4))(i, o)


class Viewing(nn.Module):
    def __init__(self, i, o):
        super().__init__()
        self.conv, self.head = nn.Conv2d(1, 2, 2), nn.Linear(12, o)

    def forward(self, rows):
        return self.head(self.conv(rows.view(-1, 1, 3, 4)).relu().view(len(rows), -1))


class Tokens(nn.Module):
    def __init__(self, i, o, most=4):
        super().__init__()
        self.table, self.most = nn.Embedding(5, o, padding_idx=-2), most

    def forward(self, rows):
        return self.table(rows.abs().mul(2).long().clamp(max=self.most)).mean(1)


class Constrained(nn.Linear):
    def forward(self, rows):
        with torch.no_grad():
            self.weight.clamp_(-0.1, 0.1)
        return super().forward(rows)


KINDS = [Tokens, Recurrent, images]
KINDS += slow(normalised_images, Viewing, residual, Attending, partly_frozen)
KINDS += slow(CellByCell, WeightUsedTwice, SharedLookup)


def some_lanes(model, sigma=0.7):
    starts = [model.initial(Streams(seed)) for seed in range(2)]
    weighted = {"class_weights": (1, 0.5, 0.2), "group_weights": ((-0.5, 3), (1, 1), (2, 0))}
    return [
        lane(starts[0], range(40), clip=0.5, sigma=sigma, steps=3, **weighted),
        lane(starts[1], range(40), clip=2.0, sigma=sigma / 2, steps=3, momentum=0.5),
        lane(starts[0], range(40, 43), clip=1.0, sigma=sigma, streams=Streams(Secret(1)), l2=0.1),
        replace(lane(starts[1], range(20, 60), steps=2, streams=Streams(2)), drift=starts[0]),
    ]


def assert_as_the_reference(name, model, lanes):
    engine, reference = OnHost(name, DATA, model), OnHost("opacus cpu", DATA, model)
    expected = reference.train(lanes)
    assert np.abs(expected - [each.start for each in lanes]).max(axis=1).min() > 1e-3
    np.testing.assert_allclose(engine.train(lanes), expected, atol=2e-5)
    for held_out in (True, False):
        found, wanted = (each.scores(expected, held_out) for each in (engine, reference))
        np.testing.assert_allclose(found, wanted, atol=2e-5)
    found, wanted = (
        torch.as_tensor(e.gradient_norms(e.put(expected[0]), np.arange(9))).tolist()
        for e in (engine.engine, reference.engine)
    )
    np.testing.assert_allclose(found, wanted, rtol=1e-3)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=NEEDS_GPU)])
@pytest.mark.parametrize("kind", KINDS)
def test_any_module_gets_the_references_weights(kind, device):
    model = Custom(kind, {}).build(12, 3)
    assert Request.of(model, "auto", "cpu", False).cpu_engine == "modules"
    assert_as_the_reference(f"modules {device}", model, some_lanes(model))


def test_a_module_trains_on_a_device_without_waiting_for_it(monkeypatch):
    model = Custom(Residual, {"width": 8}).build(12, 3)
    expected = OnHost("modules cpu", DATA, model).train(some_lanes(model))
    with SimulatedGpu().install(monkeypatch) as gpu:
        engine = OnHost("modules meta", DATA, model)
        before = gpu.syncs
        np.testing.assert_allclose(engine.train(some_lanes(model)), expected, atol=1e-5)
        assert gpu.syncs == before + 1  # for the result


def test_only_weights_that_are_never_used_otherwise_count_as_linear_layers(monkeypatch):
    forms, choose = {}, per_example.of_layer

    def noted(inputs, deltas):
        forms[inputs.shape[2], deltas.shape[-1]] = type(found := choose(inputs, deltas)).__name__
        return found

    monkeypatch.setattr(per_example, "of_layer", noted)
    model = Custom(Recurrent, {}).build(12, 3)
    OnHost("modules cpu", DATA, model).train(some_lanes(model))
    assert {name.removesuffix(".weight") for name in model.trace.linear_layers} == {
        *("lift", "places", "cell", "head")
    }
    assert forms == {(3, 40): "Materialised", (6, 40): "Ghost", (1, 3): "Ghost"}
    assert list(Custom(WeightUsedTwice, {}).build(12, 3).trace.linear_layers) == ["head.weight"]


class Noisy(nn.Linear):
    def forward(self, rows):
        return super().forward(rows + self.training * torch.randn_like(rows))


@pytest.mark.parametrize(("kind", "arguments"), [(Residual, {"width": 8}), (Noisy, {})])
def test_neither_packing_nor_splitting_changes_a_random_module(monkeypatch, kind, arguments):
    model = Custom(kind, arguments).build(12, 3)
    assert request(model).cpu_engine == "modules"
    lanes = some_lanes(model)
    together = OnHost("modules cpu", DATA, model).train(lanes)
    seen, gradients = [], per_example.PerExample.gradients
    if kind is Residual:
        monkeypatch.setattr(modules, "_CPU_BYTES", 3 * 4 * model.trace.floats_per_row)
    monkeypatch.setattr(
        per_example.PerExample,
        "gradients",
        lambda s, *a: seen.append(a[1].shape[:2].numel()) or gradients(s, *a),
    )
    alone = [OnHost("modules cpu", DATA, model).train([each])[0] for each in lanes]
    np.testing.assert_allclose(alone, together, atol=1e-5)
    assert max(seen) == 3 or kind is Noisy


def test_dropout_keeps_its_share_and_is_fresh_for_each_row_step_and_client():
    """With inputs of 1 and a fixed slope, a weight moves by the mean of its input's factors."""
    data = synthetic(rows=50, features=4000)
    data.train.features[:], data.train.labels[:] = 1, 0
    model = Custom(lambda i, o: nn.Sequential(nn.Dropout(0.3), nn.Linear(i, o)), {}).build(4000, 2)
    cases = (1, 1, 0), (1, 2, 0), (1, 1, 1), (50, 1, 0)
    lanes = [
        lane(np.zeros(8002, "f4"), range(n), rate=1.0, steps=steps, lr=2e-9, streams=Streams(0, c))
        for n, steps, c in cases
    ]
    factors = OnHost("modules cpu", data, model).train(lanes)[:, :4000] * 1e9
    factors[1] -= factors[0]
    assert set(factors[0].round(3)) == {0, np.float32(1.429)}
    np.testing.assert_allclose(factors.mean(axis=1), 1, atol=0.04)
    np.testing.assert_allclose(np.corrcoef(factors[:3]), np.eye(3), atol=0.06)
    assert factors[3].var() == pytest.approx(0.3 / 0.7 / 50, rel=0.1)


@pytest.mark.parametrize("kind", [CentredInTraining, Remembering])
def test_a_module_that_mixes_rows_could_do_no_harm(monkeypatch, kind):
    monkeypatch.setattr(rows_apart, "_refuse_unsuitable", lambda *_: None)
    model = Custom(kind, {}).build(12, 3)
    start, engine = model.initial(Streams(0)), OnHost("modules cpu", DATA, model)
    each = [[row] for row in range(9)]
    lanes = [lane(start, r, rate=1.0, steps=1, clip=0.1, lr=len(r)) for r in (range(9), *each)]
    together, *apart = engine.train(lanes) - start
    np.testing.assert_allclose(together, np.sum(apart, axis=0), atol=1e-5)


def test_an_id_out_of_range_is_an_error_and_reaches_no_other_rows_table():
    model, data = Custom(Tokens, {}).build(12, 3), synthetic(rows=9, features=12, classes=3)
    data.train.features[:] = 0
    data.train.features[0], model._module.most = 3, 6
    with pytest.raises(IndexError):
        OnHost("modules cpu", data, model).train(
            [lane(model.initial(Streams(0)), range(9), rate=1)]
        )


def test_a_module_that_changes_its_weights_is_left_to_the_reference_and_could_do_no_harm():
    model = Custom(Constrained, {}).build(12, 3)
    assert request(model).cpu_engine == "opacus"
    one_row = lane(np.ones(model.size, "f4"), [0], rate=1.0, steps=1, clip=0.01, lr=1.0)
    moved = OnHost("modules cpu", DATA, model).train([one_row]) - one_row.start
    assert np.linalg.norm(moved) == pytest.approx(0.01, rel=1e-3)


class Hooked(Plain):
    def __init__(self, i, o, between):
        super().__init__(i, o)
        self.between = between()

    def forward(self, rows):
        if (hidden := self.first(rows)).requires_grad:
            hidden.register_hook(torch.neg)
        return self.head(self.between(self.second(hidden.relu()).relu()))


@pytest.mark.parametrize("between", [nn.Identity, nn.Dropout, nn.AlphaDropout])
def test_a_module_whose_gradient_would_differ_is_left_to_the_reference(between):
    assert request(Custom(Hooked, {"between": between}).build(12, 3)).cpu_engine == "opacus"


class Reversal(torch.autograd.Function):
    generate_vmap_rule = True
    forward = staticmethod(lambda x: x.view(x.shape))
    setup_context = staticmethod(lambda *_: None)
    backward = staticmethod(lambda _, gradient: -gradient)


class Normalising(nn.Linear):
    def forward(self, rows):
        return super().forward(rows / rows.norm(dim=1, keepdim=True).add(1e-30).log().exp())


def test_padding_reads_no_other_clients_row():
    data = synthetic(rows=60, features=12, classes=3)
    data.train.features[0] = np.nan
    model = Custom(Normalising, {}).build(12, 3)
    start = model.initial(Streams(0))
    lanes = [lane(start, range(1, end), clip=1.0, streams=Streams(end)) for end in (3, 60)]
    assert np.isfinite(OnHost("modules cpu", data, model).train(lanes)).all()


class OutOfOrder(nn.Module):
    def __init__(self, i, o):
        super().__init__()
        self.last, self.first = nn.Linear(7, o), nn.Linear(i, 7)

    def forward(self, rows):
        return self.last(torch.tanh(self.first(rows.view(rows.shape[0], -1))))


@pytest.mark.parametrize("name", ["lanes cpu", *slow("tensor cpu")])
@pytest.mark.parametrize("kind", [Plain, OutOfOrder, nn.Linear, between(nn.Dropout(0.0))])
def test_a_plain_stack_runs_in_the_engines_for_those(kind, name):
    model = Custom(kind, {}).build(12, 3)
    assert Request.of(model, "auto", "cpu", False).cpu_engine == "lanes"
    assert_as_the_reference(name, model, some_lanes(model, sigma=0))
    noisy, places = some_lanes(model)[0], model.stack.places  # its noise is in the network's order
    as_network = OnHost("opacus cpu", DATA, model.stack.network)
    np.testing.assert_allclose(
        OnHost(name, DATA, model).train([noisy])[0, places],
        as_network.train([replace(noisy, start=noisy.start[places])])[0],
        atol=2e-5,
    )


def stack_with(forward):
    class Nearly(Plain):
        pass

    Nearly.forward = forward
    return Nearly


def usual(s, x):
    return Plain.forward(s, x)


NEARLY = {
    "a far clamp": lambda s, x: usual(s, x.clamp(max=1e4)),
    "dropout": lambda s, x: usual(s, functional.dropout(x, 1e-9, s.training)),
    "one activation short": lambda s, x: s.head(s.second(s.first(x)).relu()),
    "two activations": lambda s, x: s.head(s.second(s.first(x).tanh()).relu()),
    "a last activation": lambda s, x: usual(s, x).relu(),
    "another in evaluation": lambda s, x: usual(s, x if s.training else x.relu()),
    "a cut gradient": lambda s, x: s.head(s.second(s.first(x).relu()).relu().data),
    "a reversed gradient": lambda s, x: Reversal.apply(usual(s, x)),
    "a rare coin": lambda s, x: usual(s, x.relu() if random.random() < 1e-9 else x),
}


@pytest.mark.parametrize("difference", NEARLY)
def test_what_is_nearly_a_plain_stack_is_not_taken_for_one(difference):
    assert Custom(stack_with(usual), {}).build(12, 3).stack
    assert Custom(stack_with(NEARLY[difference]), {}).build(12, 3).stack is None


@pytest.mark.slow
def test_an_engine_that_cannot_run_the_module_is_refused(small):
    assert request(Custom(Branching, {}).build(12, 3)).cpu_engine == "opacus"
    for engine, model, cause in (
        ("lanes", Residual, "plain stacks"),
        ("tensor", Branching, "follow.*reads a tensor.s value"),
    ):
        with pytest.raises(FlDpError, match=f"engine={engine}.*{cause}"):
            fl_dp.run(*small, model=model, engine=engine)
