"""The quick forms of convolutions, pooling and GroupNorm, held to a plain loop over the rows."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from benchmarks.networks import ResNet
from fl_dp.engines.augmentation import Augment, Augmentation
from fl_dp.engines.select import Request
from fl_dp.engines.tensor.per_example import PerExample
from fl_dp.models.cnn import Cnn
from fl_dp.models.custom import Custom, trainable
from fl_dp.models.losses import CROSS_ENTROPY
from fl_dp.streams import Streams
from tests.builders import lane, synthetic
from tests.engines.engines import OnHost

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


def gradient_by_hand(model, weights, images, label):
    module = model.holding(weights)
    loss = functional.cross_entropy(module(images), label.expand(len(images)))
    return torch.cat([part.flatten() for part in torch.autograd.grad(loss, trainable(module))])


@pytest.fixture(scope="module", params=[cnn, ResNet, Unusual])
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


def test_the_forms_that_were_compared_are_the_quick_ones(model):
    weights = torch.tensor(model.initial(Streams(0)))[None]
    per_example = PerExample(model.thin_module(), model.trace, CROSS_ENTROPY.slope)
    with torch.profiler.profile(record_shapes=True) as profile:
        per_example.gradients(weights, torch.ones(1, 7, *SHAPE), torch.ones(1, 7, 3) > 0, [])
    shapes = [(event.name, event.input_shapes) for event in profile.events()]
    kernels = [s[2] for name, s in shapes if name == "aten::convolution_backward"]
    assert any(kernel[0] % 7 == 0 for kernel in kernels)  # no layer has a multiple of 7 units
    norms = [s[1] for name, s in shapes if name == "aten::native_group_norm"]
    assert model.trace.channels_last or norms[0] == [7 * len(next(model.module().parameters()))]


def test_training_and_scores_are_those_of_the_reference(model):
    data = synthetic(rows=35, features=np.prod(SHAPE), classes=3)
    data = replace(data, test=data.test[:5])
    assert Request.of(model, "auto", "cpu", False).cpu_engine == "modules"
    # The batch's 35 rows are padded to 40.
    twice = Augmentation(Augment(lambda row, uniform: row * uniform()), 2)
    start = model.initial(Streams(0))
    lanes = [
        lane(start, range(35), rate=1.0, steps=1, clip=0.5, sigma=0.1, augmentation=a)
        for a in (None, twice)
    ]
    engine, reference = (OnHost(f"{name} cpu", data, model) for name in ("modules", "opacus"))
    expected = reference.train(lanes)
    np.testing.assert_allclose(engine.train(lanes), expected, atol=2e-5)
    for held_out in (True, False):
        found, wanted = (each.scores(expected[:1], held_out) for each in (engine, reference))
        np.testing.assert_allclose(found, wanted, atol=2e-5)
