"""The quick forms of convolutions, pooling and GroupNorm, held to a plain loop over the rows."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from benchmarks.networks import ResNet
from fl_dp.engines.augmentation import Augment, Augmentation
from fl_dp.engines.cpu.simd import WIDTH
from fl_dp.engines.select import Request
from fl_dp.engines.tensor import image_layers
from fl_dp.engines.tensor import images as quick
from fl_dp.engines.tensor.per_example import PerExample
from fl_dp.engines.tensor.support import obstacle
from fl_dp.models.cnn import Cnn
from fl_dp.models.custom import Custom, trainable
from fl_dp.models.linear_ops import LinearOp, Window
from fl_dp.models.losses import CROSS_ENTROPY
from fl_dp.streams import Streams
from tests.builders import lane, synthetic
from tests.engines.engines import OnHost
from tests.simulated_gpu import SimulatedGpu

SHAPE = 3, 16, 18


def cnn(in_shape, out_features):
    return Cnn(in_shape, out_features, "tanh")


class Unusual(nn.Module):
    """Two images in a row, uneven windows, a layer used twice, frozen ones, pooling and `view`."""

    def __init__(self, in_shape, out_features):
        super().__init__()
        self.uneven = nn.Conv2d(3, 6, (2, 3), padding=(2, 1), dilation=(2, 1))
        self.wide = nn.Conv2d(6, 5, (3, 1), stride=(2, 1), padding=(3, 0), dilation=2)
        self.twice, self.frozen = nn.Conv2d(5, 5, 2), nn.Conv2d(5, 5, 1).requires_grad_(False)
        self.norm, self.plain_norm = nn.GroupNorm(2, 6, eps=0.1), nn.GroupNorm(1, 5, affine=False)
        self.volume, self.head = nn.Conv3d(1, 2, 2), nn.LazyLinear(out_features)
        self.wide.bias.requires_grad_(False)
        nn.init.normal_(self.norm.weight), nn.init.normal_(self.norm.bias)

    def forward(self, rows):
        x = self.wide(self.norm(self.uneven(rows.view(-1, 3, 8, 18))).tanh())
        x = functional.max_pool2d(self.plain_norm(self.frozen(x)), 2)
        x = self.volume(self.twice(self.twice(x).tanh())[:, None].repeat(1, 1, 1, 2, 1))
        return self.head(x.view(len(rows), -1))


class Handwritten(nn.Module):
    """Writes in place, a weight too large for the kernels, a frozen norm, and `view` to flatten."""

    def __init__(self, in_shape, out_features):
        super().__init__()
        self.first, self.second = nn.Conv2d(3, 48, 3, padding=1), nn.Conv2d(48, 48, 1)
        self.norm, self.frozen_norm = nn.GroupNorm(3, 48), nn.GroupNorm(2, 48).requires_grad_(False)
        self.large, self.head = nn.Conv2d(48, 112, 5, padding=1), nn.LazyLinear(out_features)
        nn.init.normal_(self.frozen_norm.weight)

    def forward(self, rows):
        x = functional.max_pool2d(self.first(rows).relu_(), 3, 2, 1).mul_(2)
        branch = self.norm(self.second(x))
        branch += x
        x = functional.max_pool2d(self.frozen_norm(branch), 2, ceil_mode=True)
        return self.head(self.large(x).view(len(rows), -1))


def gradient_by_hand(model, weights, images, label):
    module = model.holding(weights)
    loss = functional.cross_entropy(module(images), label.expand(len(images)))
    return torch.cat([part.flatten() for part in torch.autograd.grad(loss, trainable(module))])


@pytest.fixture(scope="module", params=[cnn, ResNet, Unusual, Handwritten])
def model(request):
    return Custom(request.param, {}).build(SHAPE, 3)


@pytest.mark.parametrize(("lanes", "copies"), [(1, 1), (2, 1), (1, 2), (2, 3)])
def test_each_row_gets_its_own_gradient_even_beside_one_that_overflows(model, lanes, copies):
    generator = torch.Generator().manual_seed(0)
    weights = torch.tensor(np.stack([model.initial(Streams(seed)) for seed in range(lanes)]))
    images = torch.randn(lanes, 4, copies, *SHAPE, generator=generator)
    images[0, 1, 0, 0, 3, 3] = torch.nan
    labels, factors = torch.tensor([0, 1, 2, 1]), torch.tensor([1.0, 0.0, -2.0, 0.5])
    targets = functional.one_hot(labels).bool().repeat_interleave(copies, 0).expand(lanes, -1, -1)
    per_example = PerExample(model.thin_module(), model.trace, CROSS_ENTROPY.slope)
    gradients = per_example.gradients(weights, images.flatten(1, 2).clone(), targets, [], copies)
    squares = sum(part.squared_norms() for part in gradients.values())
    total = torch.zeros_like(weights)
    per_example.add(total, gradients, factors.expand(lanes, -1))

    assert squares[0, 1].isnan()
    kept = [0, 2, 3]
    for index in range(lanes):
        by_row = torch.stack(
            [gradient_by_hand(model, weights[index], images[index, i], labels[i]) for i in kept]
        )
        np.testing.assert_allclose(squares[index, kept], by_row.square().sum(1), rtol=1e-3)
        expected = factors[kept] @ by_row
        assert (total[index] - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize("kind", [cnn, ResNet])
@pytest.mark.parametrize("lanes", [1, 2])
def test_the_forms_that_were_compared_are_the_quick_ones(kind, lanes):
    model = Custom(kind, {}).build(SHAPE, 3)
    weights = torch.tensor(model.initial(Streams(0))).repeat(lanes, 1)
    per_example = PerExample(model.thin_module(), model.trace, CROSS_ENTROPY.slope)
    rows, targets = torch.ones(lanes, 7, *SHAPE), torch.ones(lanes, 7, 3) > 0
    with torch.profiler.profile() as profile:
        gradients = per_example.gradients(weights, rows, targets, [])
    of_pytorch = {"aten::convolution", "aten::max_pool2d", "aten::group_norm"}
    assert not of_pytorch & {event.name for event in profile.events()}
    assert type(gradients[next(iter(model.trace.linear_layers))]).__name__ == "Kernels"


@pytest.fixture(params=[1, 3])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


def assert_same_with_gradients(result, expected, arguments, generator):
    """Compare two results and their gradients, and return the deltas that were used."""
    torch.testing.assert_close(result, expected, atol=1e-4, rtol=1e-4)
    deltas = torch.randn(expected.shape, generator=generator)
    gradients = (torch.autograd.grad(y, arguments, deltas) for y in (result, expected))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)
    return deltas


@pytest.mark.parametrize("seed", range(18))
def test_a_convolution_of_any_shape_is_pytorchs(seed, threads):
    choose, generator = np.random.default_rng(seed), torch.Generator().manual_seed(seed)
    axes = 1 + seed % 3
    channels, units = choose.choice([1, 3, 16, 17, 32, 48], 2).tolist()
    ranges = (1, 4), (1, 4), (0, 3), (1, 3)
    window = Window.of(axes, *(choose.integers(*ends, axes).tolist() for ends in ranges))
    pixels = choose.integers(5, [700, 30, 9][axes - 1], axes).tolist()
    x = torch.randn(4, channels, *pixels, generator=generator).requires_grad_()
    weight = torch.randn(units, channels, *window.sizes, generator=generator) / channels
    bias = torch.randn(units, generator=generator)
    convolution = getattr(functional, f"conv{axes}d")
    expected = convolution(x, weight, bias, *window.options)
    at_each_place = bias.view(-1, *[1] * axes).expand(expected.shape)
    result = quick.convolve(LinearOp(x, weight, None, window), at_each_place)
    deltas = assert_same_with_gradients(result, expected, x, generator)

    x, deltas = (values.detach().unflatten(0, (1, 2, 2)) for values in (x, deltas))
    gradients = image_layers.weight_gradients(x, deltas, window)
    for row, factors in enumerate(torch.eye(2)):
        sums = convolution(x[0, row], weight.requires_grad_(), None, *window.options)
        wanted = torch.autograd.grad(sums, weight, deltas[0, row])[0].movedim(1, -1).flatten(1)
        torch.testing.assert_close(gradients.sum(factors[None])[0], wanted, atol=1e-3, rtol=1e-4)
        np.testing.assert_allclose(gradients.squared_norms()[0, row], wanted.square().sum(), 1e-4)


@pytest.mark.parametrize("options", [(2,), (2, 1), (3, 2, 1), ((3, 2), (1, 3), (1, 0), (2, 1))])
@pytest.mark.parametrize("channels", [5, 32])
def test_pooling_breaks_ties_and_keeps_nan_as_pytorch_does(options, channels, threads):
    generator, max_pool2d = torch.Generator().manual_seed(0), functional.max_pool2d
    x = torch.randint(-4, 0, (4, channels, 7, 9), generator=generator).float().requires_grad_()
    results = quick.QUICK_ON_CPU[max_pool2d](x, *options), max_pool2d(x, *options)
    assert_same_with_gradients(*results, x, generator)
    x = x.detach().masked_fill(torch.rand(x.shape, generator=generator) < 0.1, torch.nan)
    results = quick.QUICK_ON_CPU[max_pool2d](x, *options), max_pool2d(x, *options)
    torch.testing.assert_close(*results, equal_nan=True)


@pytest.mark.parametrize(("shape", "groups"), [((6, 11), 3), ((48, 5, 4), 2), ((16, 2, 3, 2), 16)])
def test_group_norm_is_pytorchs_even_far_from_zero(shape, groups, threads):
    generator = torch.Generator().manual_seed(0)
    x = (50 + torch.randn(4, *shape, generator=generator)).requires_grad_()
    weight, bias = (torch.randn(shape[0], generator=generator).requires_grad_() for _ in range(2))
    result = quick.QUICK_ON_CPU[functional.group_norm](x, groups, weight, bias, 0.1)
    exact = functional.group_norm(x.double(), groups, weight.double(), bias.double(), 0.1)
    assert_same_with_gradients(result, exact.float(), (x, weight, bias), generator)


class NoisyPixels(nn.Module):
    def forward(self, x):
        return x * torch.rand_like(x) if self.training else x


class ConvolvedAnd(nn.Conv2d):
    def __init__(self, in_shape, out_features, then):
        super().__init__(3, 16, 3)
        self.then, self.head = then, nn.LazyLinear(out_features)

    def forward(self, rows):
        return self.head(self.then(super().forward(rows)).flatten(1))


FOLLOWERS = {
    "draws for each pixel": NoisyPixels(),
    "the whole mean": nn.AdaptiveAvgPool2d(1),
    "the mean of each line": nn.AdaptiveAvgPool2d((None, 1)),
    "the mean in one axis": lambda x: functional.adaptive_avg_pool1d(x.flatten(2), 1),
    "a norm in float64": lambda x: functional.group_norm(x.double(), 2).float(),
    "the bare norm": lambda x: torch.group_norm(x, 2),
    "a view": lambda x: x.view_as(x.reshape(len(x), -1)),
}


@pytest.mark.filterwarnings("error:There is a performance drop")
@pytest.mark.parametrize("follower", FOLLOWERS)
def test_what_follows_a_convolution_is_not_upset_by_its_layout(follower):
    model = Custom(ConvolvedAnd, {"then": FOLLOWERS[follower]}).build(SHAPE, 3)
    assert obstacle(model) == ""


def test_a_gpu_gets_the_same_weights_without_the_kernels(monkeypatch):
    model = Custom(Unusual, {}).build(SHAPE, 3)
    data = synthetic(rows=6, features=np.prod(SHAPE), classes=3)
    lanes = [lane(model.initial(Streams(0)), range(6), rate=1.0, steps=1, clip=0.5, sigma=0.1)]
    expected = OnHost("modules cpu", data, model).train(lanes)
    with SimulatedGpu().install(monkeypatch):
        on_gpu = OnHost("modules meta", data, model).train(lanes)
    np.testing.assert_allclose(on_gpu, expected, atol=2e-5)


def test_training_and_scores_are_those_of_the_reference(model):
    data = synthetic(rows=9, features=np.prod(SHAPE), classes=3)
    data = replace(data, test=data.test[:5])
    assert Request.of(model, "auto", "cpu", False).cpu_engine == "modules"
    twice = Augmentation(Augment(lambda row, uniform: row * uniform()), 2)
    start = model.initial(Streams(0))
    lanes = [
        lane(start, range(9), rate=1.0, steps=1, clip=0.5, sigma=0.1, augmentation=a)
        for a in (None, twice)
    ]
    engine, reference = (OnHost(f"{name} cpu", data, model) for name in ("modules", "opacus"))
    expected = reference.train(lanes)
    np.testing.assert_allclose(engine.train(lanes), expected, atol=2e-5)
    for held_out in (True, False):
        found, wanted = (each.scores(expected[:1], held_out) for each in (engine, reference))
        np.testing.assert_allclose(found, wanted, atol=2e-5)


def test_a_step_is_split_so_that_padded_channels_do_not_outgrow_its_memory(monkeypatch):
    def narrow(in_shape, out_features):
        pooled = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(1, out_features)
        return nn.Sequential(nn.Conv2d(1, 1, 1), *pooled)

    convolve, images_at_once = image_layers.Convolution.forward, []

    def counted(x, *others):
        images_at_once.append(x.numel() // 64**2)
        return convolve(x, *others)

    model, data = Custom(narrow, {}).build((1, 64, 64), 2), synthetic(rows=400, features=64**2)
    monkeypatch.setattr(image_layers.Convolution, "forward", staticmethod(counted))
    start = model.initial(Streams(0))
    OnHost("modules cpu", data, model).train(5 * [lane(start, range(400), rate=1.0, steps=1)])
    assert sum(images_at_once) == 2000
    assert max(images_at_once) * 4 * 64**2 * WIDTH < 200 * 2**20  # the bytes of one padded result
