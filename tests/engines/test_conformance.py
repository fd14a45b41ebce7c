"""Every engine against the Opacus one, and against what DP-SGD must satisfy."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from fl_dp.engines.cpu.engine import CpuLanes
from fl_dp.engines.reference import OpacusEngine
from fl_dp.engines.tensor import engine as tensor_engine
from fl_dp.engines.tensor.engine import TensorLanes
from fl_dp.engines.tensor.stepper import Shape, Stepper, Table
from hypothesis import given, settings
from hypothesis import strategies as st

from fl_dp.models.dense import Network
from fl_dp.streams import Streams
from tests.builders import lane, synthetic

ENGINES = {
    "cpu": CpuLanes,
    "tensor": lambda data, network: TensorLanes(data, network, "cpu"),
    "cuda": lambda data, network: TensorLanes(data, network, "cuda"),
    "opacus": lambda data, network: OpacusEngine(data, network, network.hinge, "cpu"),
}
CUDA = pytest.param(
    "cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
)
FAST = ["cpu", "tensor", CUDA]
ALL = [*FAST, "opacus"]


def start_of(network, seed=0):
    return np.random.default_rng(seed).normal(scale=0.2, size=network.size).astype(np.float32)


def varied_lanes(network):
    start, classes = start_of(network), network.sizes[-1]
    weights = np.linspace(0.25, 1, classes)
    make = lambda rows, **more: lane(start, rows, classes=classes, **more)  # noqa: E731
    return [
        make(range(90), clip=0.5, sigma=1.3),
        make(range(90), clip=0.5, sigma=0.2, l2=0.1, proximal=0.4, class_weights=weights),
        make(range(90)),
        make(range(100, 113), rate=0.05, steps=7, clip=2.0, sigma=1.0, streams=Streams(1, 2, 3)),
        make(range(120, 125), rate=1.0, steps=1, clip=0.1),
        make(range(130, 137), rate=1 / 7, steps=10, l2=0.01),
    ]


@pytest.mark.parametrize("name", FAST)
@pytest.mark.parametrize(
    ("network", "density"),
    [
        (Network((6, 2)), 1.0),
        (Network((31, 17)), 1.0),
        (Network((16, 3), hinge=True), 1.0),
        (Network((9, 16, 5, 2)), 1.0),
        (Network((7, 33, 40, 9, 3)), 1.0),
        (Network((90, 70, 32, 2)), 0.08),
    ],
)
def test_lanes_give_the_weights_and_counts_of_opacus(name, network, density):
    data = synthetic(features=network.sizes[0], classes=network.sizes[-1], density=density)
    engine, reference = ENGINES[name](data, network), ENGINES["opacus"](data, network)
    lanes = varied_lanes(network)
    expected = reference.train(lanes)
    np.testing.assert_allclose(engine.train(lanes), expected, atol=2e-5)
    for found, wanted in zip(engine.evaluate(expected), reference.evaluate(expected), strict=True):
        np.testing.assert_array_equal(found.confusion, wanted.confusion)
        np.testing.assert_array_equal(found.outcomes, wanted.outcomes)
        assert found.loss == pytest.approx(wanted.loss, rel=1e-5)
    np.testing.assert_array_equal(
        engine.predict(expected[0], held_out=False), reference.predict(expected[0], held_out=False)
    )


def test_the_opacus_engine_is_a_per_example_autograd_loop():
    network, data = Network((6, 5, 2)), synthetic()
    start, module, order = start_of(network), network.module(), network.order()
    torch.nn.utils.vector_to_parameters(torch.tensor(start[order]), module.parameters())
    total = 0
    for x, y in zip(data.train.features[:20], data.train.labels[:20], strict=True):
        loss = torch.nn.functional.cross_entropy(module(torch.tensor(x)), torch.tensor(y))
        gradient = torch.cat([g.flatten() for g in torch.autograd.grad(loss, module.parameters())])
        total += [0.5, 1.0][y] * gradient * min(1, 0.8 / gradient.norm())
    step = lane(start, range(20), rate=1.0, steps=1, clip=0.8, class_weights=np.array([0.5, 1]))
    found = ENGINES["opacus"](data, network).train([step])[0]
    np.testing.assert_allclose(found[order], start[order] - 0.1 * total.numpy() / 20, atol=1e-6)


@pytest.mark.parametrize("name", FAST)
def test_a_lane_does_not_depend_on_its_company_even_if_that_diverges(name):
    network, data = Network((6, 3), hinge=True), synthetic(classes=3)
    engine, lanes = ENGINES[name](data, network), varied_lanes(network)
    broken = replace(lanes[0], start=np.full(network.size, np.nan, np.float32))
    together = engine.train([broken, *lanes])[1:]
    np.testing.assert_allclose(together, [engine.train([one])[0] for one in lanes], atol=1e-6)


@pytest.mark.parametrize("name", ALL)
def test_noise_has_the_accounted_variance_and_no_correlation(name):
    """With rows that contribute nothing, the weights move by the noise alone."""
    network, data = Network((999, 20)), synthetic(rows=40, features=999, classes=20)
    start, mute = np.zeros(network.size, np.float32), np.zeros(20)
    cases = [(Streams(0, 0, 1), 1), (Streams(0, 0, 1), 2), (Streams(0, 1, 1), 1)]
    cases += [(Streams(0, 0, 2), 1), (Streams(1, 0, 1), 1), (Streams(2, 0, 1), 9)]
    lanes = [  # at this rate most batches are empty, and must still be noised
        lane(
            start, range(40), rate=0.01, steps=n, clip=3.0, sigma=0.7, class_weights=mute, streams=s
        )
        for s, n in cases
    ]
    unit = ENGINES[name](data, network).train(lanes) / (0.1 * 0.7 * 3.0 / (0.01 * 40))
    unit[1] -= unit[0]
    unit[-1] /= 3
    np.testing.assert_allclose(unit.std(axis=1), 1, atol=0.02)
    np.testing.assert_allclose(unit.mean(axis=1), 0, atol=0.03)
    np.testing.assert_allclose(np.corrcoef(unit), np.eye(len(lanes)), atol=0.03)


@pytest.mark.parametrize("name", ALL)
@settings(max_examples=15)
@given(scale=st.floats(1e-2, 1e4), clip=st.floats(0.01, 10), deep=st.booleans())
def test_one_row_moves_a_sum_by_at_most_the_clip_norm(name, scale, clip, deep):
    network, data = Network((6, 7, 2) if deep else (6, 2)), synthetic(rows=9)
    data.train.features[8] *= scale
    start = start_of(network)
    lanes = [lane(start, range(n), rate=1.0, steps=1, clip=clip, lr=float(n)) for n in (8, 9)]
    without, with_it = ENGINES[name](data, network).train(lanes)
    assert np.linalg.norm(with_it - without) <= clip * (1 + 1e-4) + 1e-5


@pytest.mark.parametrize("name", FAST)
def test_a_batch_beyond_the_room_made_for_it_is_not_cut(name, monkeypatch):
    monkeypatch.setattr(tensor_engine, "SPARE_DEVIATIONS", 0.0)
    network, data = Network((6, 2)), synthetic()
    # An expected batch of 0.3 rows gets room for 2, and among 600 batches some have more.
    lanes = [lane(start_of(network), range(300), rate=0.001, steps=600, clip=1.0, lr=0.01)]
    expected = ENGINES["opacus"](data, network).train(lanes)
    np.testing.assert_allclose(ENGINES[name](data, network).train(lanes), expected, atol=1e-5)


def test_lanes_that_do_not_fit_the_device_are_halved(monkeypatch):
    network, data = Network((6, 2)), synthetic()
    lanes = [lane(start_of(network, seed), range(50), clip=1.0, sigma=1.0) for seed in range(7)]
    run, sizes = TensorLanes._run, []

    def short_of_memory(self, some, batch):
        sizes.append(len(some))
        if len(some) > 2:
            raise torch.OutOfMemoryError
        return run(self, some, batch)

    monkeypatch.setattr(TensorLanes, "_run", short_of_memory)
    found = TensorLanes(data, network, "cpu").train(lanes)
    assert sizes[0] == 7
    np.testing.assert_allclose(found, CpuLanes(data, network).train(lanes), atol=1e-5)


def test_a_tensor_step_never_waits_for_the_device():
    """A meta tensor has no values, so reading one on the host raises."""
    table = Table(torch.zeros(10, 7, device="meta"), torch.zeros(10, device="meta").long(), True)
    stepper = Stepper(Network((6, 5, 2)), table, Shape(4, 2, 8, 3, noisy=True))
    buffer = stepper.weights
    stepper.step()
    assert stepper.weights is buffer


def test_plain_batches_of_one_row_visit_each_row_once_an_epoch():
    assert lane(None, range(7), rate=1 / 7).schedule.in_order
    assert not lane(None, range(7), rate=1 / 7, clip=1.0, sigma=1.0).schedule.in_order
    assert not lane(None, range(7), rate=2 / 7, clip=math.inf).schedule.in_order
