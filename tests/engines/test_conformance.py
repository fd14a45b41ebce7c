"""Every engine against the Opacus one, and against what DP-SGD must satisfy."""

import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fl_dp.audits.canary import Canary
from fl_dp.engines.cpu.engine import CpuLanes
from fl_dp.engines.select import Request
from fl_dp.federated.run import Run
from fl_dp.models.dense import Logistic, Mlp, Network
from fl_dp.models.losses import HINGE
from fl_dp.streams import Secret, Streams
from tests.builders import job, lane, start_of, synthetic
from tests.engines.engines import ALL, FAST, NEEDS_GPU, OnHost, slow


def varied_lanes(network, classes=None):
    start = start_of(network)
    weights = tuple(np.linspace(0.25, 1, classes or network.sizes[-1]))
    return [
        lane(start, range(90), clip=0.5, sigma=1.3),
        lane(start, range(90), clip=0.5, sigma=0.2, l2=0.1, proximal=0.4, class_weights=weights),
        lane(start, range(90)),
        lane(
            start,
            range(100, 113),
            rate=0.05,
            steps=7,
            clip=2.0,
            sigma=1.0,
            streams=Streams(1, 2, 3),
        ),
        lane(start, range(120, 125), rate=1.0, steps=1, clip=0.1),
        lane(start, range(130, 137), rate=1 / 7, steps=10, l2=0.01),
        lane(start, range(40), steps=2, clip=0.5, sigma=1.3, streams=Streams(Secret(0), 0, 1)),
    ]


@pytest.mark.parametrize("name", FAST)
@pytest.mark.parametrize(
    ("network", "density"),
    [
        (Network((6, 2)), 1.0),
        (Network((31, 17)), 1.0),
        (Network((16, 3), HINGE), 1.0),
        (Network((70, 20, 3)), 1.0),
        (Network((9, 16, 5, 2)), 1.0),
        (Network((7, 70, 40, 9, 3)), 1.0),
        (Network((90, 60, 32, 2)), 0.08),
    ],
)
def test_lanes_give_the_weights_and_scores_of_opacus(name, network, density):
    data = synthetic(features=network.sizes[0], classes=network.sizes[-1], density=density)
    engine, reference = OnHost(name, data, network), OnHost("opacus cpu", data, network)
    lanes = varied_lanes(network)
    expected = reference.train(lanes)
    np.testing.assert_allclose(engine.train(lanes), expected, atol=2e-5)
    for held_out in (True, False):
        scores = reference.scores(expected, held_out)
        rounding = 1e-5 + 1e-6 * np.abs(scores).max()
        np.testing.assert_allclose(engine.scores(expected, held_out), scores, atol=rounding)


GROUP_WEIGHTS = (0.0, 3.0), (1.5, 0.25), (-0.5, -2.0)
OPTIONS = {
    "momentum": {"momentum": 0.8},
    "adam": {"adam": True, "lr": 0.01},
    "automatic clipping": {"automatic_clipping": True},
    "group weights": {"group_weights": GROUP_WEIGHTS},
    "drift": {},
    "tanh": {},
    "all": {"momentum": 0.5, "automatic_clipping": True, "group_weights": GROUP_WEIGHTS},
}


@cache
def with_option(option, sizes, density):
    """Data, a network, lanes with the option beside a plain one, and the weights of Opacus."""
    network = Network(sizes, tanh=option == "tanh")
    data = synthetic(features=sizes[0], classes=sizes[-1], density=density)
    data.train.groups[::7] = -1
    plain = [*varied_lanes(network)[:4], lane(start_of(network), range(60), clip=6.0, steps=2)]
    if option == "all":
        plain.append(varied_lanes(network)[-1])  # a secret one
    drift = start_of(network, 5) if option in ("drift", "all") else None
    lanes = [plain[3]]
    lanes += [replace(x, step=replace(x.step, **OPTIONS[option]), drift=drift) for x in plain]
    reference = OnHost("opacus cpu", data, network)
    expected = reference.train(lanes)
    assert option == "tanh" or np.abs(expected[1:] - reference.train(plain)).max() > 1e-3
    return data, network, lanes, expected


@pytest.mark.parametrize("name", FAST)
@pytest.mark.parametrize("option", [*slow(*list(OPTIONS)[:-1]), "all"])
def test_every_option_gives_the_weights_of_opacus_beside_a_plain_lane(name, option):
    shapes = [((9, 16, 5, 3), 1.0), ((90, 20, 2), 0.08), ((17, 2), 1.0)]
    for sizes, density in shapes[:1] if name == "lanes interpreted" else shapes:
        data, network, lanes, expected = with_option(option, sizes, density)
        engine, reference = OnHost(name, data, network), OnHost("opacus cpu", data, network)
        np.testing.assert_allclose(engine.train(lanes), expected, atol=5e-5)
        if option == "tanh":
            scores = engine.scores(expected), reference.scores(expected)
            np.testing.assert_allclose(*scores, atol=1e-5)


@pytest.mark.parametrize(
    ("options", "optimiser"),
    [
        ({"momentum": 0.8}, partial(torch.optim.SGD, momentum=0.8)),
        ({"adam": True}, torch.optim.Adam),
    ],
)
def test_without_noise_the_optimisers_are_those_of_pytorch(options, optimiser):
    network, data = Network((6, 5, 2), tanh=True), synthetic(40)
    start, module, order = start_of(network), network.module(), network.order()
    torch.nn.utils.vector_to_parameters(torch.tensor(start[order]), module.parameters())
    features, labels = torch.tensor(data.train.features), torch.tensor(data.train.labels)
    stepper = optimiser(module.parameters(), lr=0.05)
    for _ in range(8):
        stepper.zero_grad()
        torch.nn.functional.cross_entropy(module(features), labels).backward()
        stepper.step()
    own = lane(start, range(40), rate=1.0, steps=8, lr=0.05, **options)
    expected = torch.nn.utils.parameters_to_vector(module.parameters()).detach()
    found = OnHost("lanes cpu", data, network).train([own])[0]
    np.testing.assert_allclose(found[order], expected, atol=1e-5)


@pytest.mark.parametrize("name", FAST)
@pytest.mark.parametrize(
    "network", [Network((6, 3), HINGE), Network((6, 9, 4, 3)), Network((6, 9, 3), tanh=True)]
)
def test_gradient_norms_are_those_of_opacus(name, network):
    data, rows = synthetic(classes=3), np.arange(0, 300, 2)
    found, expected = (
        OnHost(each, data, network).gradient_norms(start_of(network), rows)
        for each in (name, "opacus cpu")
    )
    np.testing.assert_allclose(found, expected, 1e-4, atol=1e-6)


@dataclass(frozen=True)
class SquaredError:
    def value(self, scores, targets):
        return ((scores - targets) ** 2).sum(axis=-1) / 2

    def slope(self, scores, targets):
        return scores - targets


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=NEEDS_GPU)])
@pytest.mark.parametrize("sizes", [(6, 1), (6, 9, 3)])
def test_a_loss_that_the_fused_kernels_lack_runs_in_the_tensor_engine(sizes, device):
    network, data = Network(sizes, SquaredError()), synthetic()
    values = 2 * data.train.features[:, : sizes[-1]] + 1
    data = replace(data, train=replace(data.train, values=values))
    assert Request.of(network, "auto", device, False) == (("tensor",), "tensor", device)
    engine, reference = (OnHost(name, data, network) for name in (f"tensor {device}", "opacus cpu"))
    lanes = varied_lanes(network, classes=2)
    np.testing.assert_allclose(engine.train(lanes), reference.train(lanes), atol=2e-5)
    norms = (each.gradient_norms(start_of(network), np.arange(50)) for each in (engine, reference))
    np.testing.assert_allclose(*norms, rtol=1e-4)


def test_the_opacus_engine_is_a_per_example_autograd_loop():
    network, data = Network((6, 5, 2)), synthetic()
    start, module, order = start_of(network), network.module(), network.order()
    torch.nn.utils.vector_to_parameters(torch.tensor(start[order]), module.parameters())
    total = 0
    for x, y in zip(data.train.features[:20], data.train.labels[:20], strict=True):
        loss = torch.nn.functional.cross_entropy(module(torch.tensor(x)), torch.tensor(y))
        gradient = torch.cat([g.flatten() for g in torch.autograd.grad(loss, module.parameters())])
        total += [0.5, 1.0][y] * gradient * min(1, 0.8 / gradient.norm())
    step = lane(start, range(20), rate=1.0, steps=1, clip=0.8, class_weights=(0.5, 1))
    found = OnHost("opacus cpu", data, network).train([step])[0]
    np.testing.assert_allclose(found[order], start[order] - 0.1 * total.numpy() / 20, atol=1e-6)


@pytest.mark.parametrize("name", FAST)
def test_a_lane_does_not_depend_on_its_company_even_if_that_diverges(name):
    network, data = Network((6, 3), HINGE), synthetic(classes=3)
    engine, lanes = OnHost(name, data, network), varied_lanes(network)
    broken = replace(lanes[0], start=np.full(network.size, np.nan, np.float32))
    together = engine.train([broken, *lanes])[1:]
    np.testing.assert_allclose(together, [engine.train([one])[0] for one in lanes], atol=1e-6)


@pytest.mark.parametrize("name", ALL)
@pytest.mark.parametrize("seed", [int, Secret])
def test_noise_has_the_accounted_variance_and_no_correlation(name, seed):
    """With rows that contribute nothing, the weights move by the noise alone."""
    network, data = Network((999, 20)), synthetic(rows=40, features=999, classes=20)
    start, mute = np.zeros(network.size, np.float32), (0,) * 20
    cases = [(Streams(0, 0, 1), 1), (Streams(0, 0, 1), 2), (Streams(0, 1, 1), 1)]
    cases += [(Streams(0, 0, 2), 1), (Streams(1, 0, 1), 1), (Streams(2, 0, 1), 9)]
    cases = [(replace(streams, seed=seed(streams.seed)), steps) for streams, steps in cases]
    lanes = [  # at this rate most batches are empty, and must still be noised
        lane(
            start, range(40), rate=0.01, steps=n, clip=3.0, sigma=0.7, class_weights=mute, streams=s
        )
        for s, n in cases
    ]
    unit = OnHost(name, data, network).train(lanes) / (0.1 * 0.7 * 3.0 / (0.01 * 40))
    unit[1] -= unit[0]
    unit[-1] /= 3
    np.testing.assert_allclose(unit.std(axis=1), 1, atol=0.02)
    np.testing.assert_allclose(unit.mean(axis=1), 0, atol=0.03)
    np.testing.assert_allclose(np.corrcoef(unit), np.eye(len(lanes)), atol=0.03)


@pytest.mark.parametrize("name", ALL)
@settings(max_examples=15)
@given(
    scale=st.floats(1e-2, 1e4),
    clip=st.floats(0.01, 10),
    deep=st.booleans(),
    weight=st.floats(-9, 9),
    automatic=st.booleans(),
)
def test_one_row_moves_a_sum_by_at_most_the_clip_norm(name, scale, clip, deep, weight, automatic):
    network, data = Network((6, 7, 2) if deep else (6, 2)), synthetic(rows=9)
    data.train.features[8] *= scale
    start = start_of(network)
    step = {"group_weights": ((weight, weight),) * 3, "automatic_clipping": automatic}
    lanes = [
        lane(start, range(n), rate=1.0, steps=1, clip=clip, lr=float(n), **step) for n in (8, 9)
    ]
    without, with_it = OnHost(name, data, network).train(lanes)
    assert np.linalg.norm(with_it - without) <= clip * (1 + 1e-4) + 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("name", FAST)
def test_a_batch_far_above_its_expected_size_is_not_cut(name):
    network, data = Network((6, 2)), synthetic()
    # The CPU has a buffer of 2 rows where 0.3 are expected, and the GPU takes 64 at a time.
    rare = lane(start_of(network), range(300), rate=0.001, steps=600, clip=1.0, lr=0.01)
    lanes = [lane(start_of(network), range(300), rate=0.9, steps=2, clip=1.0)]
    if name != "lanes interpreted":
        lanes.append(rare)
    expected = OnHost("opacus cpu", data, network).train(lanes)
    np.testing.assert_allclose(OnHost(name, data, network).train(lanes), expected, atol=1e-5)


@pytest.mark.parametrize("name", FAST)
@pytest.mark.parametrize(("model", "density"), [(Logistic(), 1), (Mlp((4,)), 1), (Mlp((50,)), 0.1)])
def test_every_engine_treats_canaries_alike(name, model, density):
    settings = job(audit=Canary(100), model=model, class_weights=(1, 2), batch_size=64, nodes=1)
    run = Run(settings, synthetic(60, features=60, density=density))
    lanes, arguments = run.clients.lanes(run.broadcast()), (run.data, run.architecture)
    expected = OnHost("opacus cpu", *arguments).train(lanes)
    np.testing.assert_allclose(OnHost(name, *arguments).train(lanes), expected, atol=1e-5)


@pytest.mark.parametrize("name", [name for name in ALL if name != "lanes cpu"])
def test_a_programs_choice_of_low_precision_does_not_reach_an_engine(name):
    network, data = Network((64, 64, 32, 2)), synthetic(features=64)
    engine = OnHost(name, data, network)
    lanes = [lane(start_of(network), range(64), rate=1.0, steps=1, clip=0.1, lr=64.0)]
    expected = OnHost("lanes cpu", data, network).train(lanes)
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast("cuda" if "cuda" in name else "cpu"):
            np.testing.assert_allclose(engine.train(lanes), expected, atol=1e-6)
            assert engine.scores(expected).dtype == np.float32
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")


def test_threads_change_no_number():
    network, data = Network((9, 16, 2)), synthetic(rows=9000, features=9)
    one, three = (CpuLanes(data, network, threads) for threads in (1, 3))
    models = one.train(varied_lanes(network))
    np.testing.assert_array_equal(three.train(varied_lanes(network)), models)
    np.testing.assert_array_equal(*(each.scores(models, held_out=False) for each in (one, three)))


def test_two_callers_that_share_an_engine_do_not_mix_their_rows():
    network, data = Network((40, 32, 2)), synthetic(rows=200, features=40)
    engine, start = CpuLanes(data, network), start_of(network)
    calls = [
        [lane(start, range(200), steps=2000, clip=0.5, sigma=1.0, streams=Streams(seed))]
        for seed in (0, 1)
    ]
    in_turn = list(map(engine.train, calls))
    with ThreadPoolExecutor(2) as threads:
        np.testing.assert_array_equal(list(threads.map(engine.train, 3 * calls)), 3 * in_turn)


def test_plain_batches_of_one_row_visit_each_row_once_an_epoch():
    assert lane(None, range(7), rate=1 / 7).schedule.in_order
    assert not lane(None, range(7), rate=1 / 7, clip=1.0, sigma=1.0).schedule.in_order
    assert not lane(None, range(7), rate=2 / 7, clip=math.inf).schedule.in_order
