from copy import deepcopy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import fl_dp
from fl_dp.engines.select import Request
from fl_dp.errors import FlDpError
from fl_dp.models.adapters import Instance, name_of
from fl_dp.models.custom import Custom
from tests.builders import synthetic
from tests.engines.engines import slow
from tests.models.own import assert_steps_as_autograd, built, scored


class Pretrained(nn.Module):
    """Its norm has statistics, and is live until somebody freezes it."""

    def __init__(self):
        super().__init__()
        self.base = nn.Sequential(nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3), nn.ReLU(), nn.Flatten())
        self.base[1].running_mean.uniform_(-1, 1), self.base[1].running_var.uniform_(0.2, 3)
        self.head = nn.Linear(6, 2)

    def forward(self, images):
        return self.head(self.base(images))


class StaysFrozen(Pretrained):
    def __init__(self):
        super().__init__()
        self.base.requires_grad_(False)

    def train(self, mode=True):
        super().train(mode)
        self.base.eval()
        return self


class ReturnsNothing(Pretrained):
    def train(self, mode=True):
        super().train(mode)
        self.base[1].eval()


class FrozenOnce(Pretrained):
    def __init__(self):
        super().__init__()
        self.base[1].eval()


def instance():
    return built(Pretrained).eval()


@pytest.mark.parametrize(
    "kind", [StaysFrozen, *slow(ReturnsNothing, FrozenOnce, Instance(instance()))]
)
def test_each_row_gets_autograds_gradient_under_the_stored_statistics(kind):
    data, model = synthetic(rows=10, features=12), Custom(kind, {}).build((2, 2, 3), 2)
    assert Request.of(model, "auto", "cpu", False).cpu_engine == "modules"
    (plain := kind()).load_state_dict(model.module().state_dict())
    plain.eval()
    images, labels = torch.tensor(data.train.features), torch.tensor(data.train.labels)

    def loss(row):
        return functional.cross_entropy(plain(images[row].view(1, 2, 2, 3)), labels[[row]])

    for engine in ("modules", "opacus"):
        assert_steps_as_autograd(engine, data, model, plain, loss)


class Thawing(FrozenOnce):
    def forward(self, images):
        self.base[1].training = self.training
        return super().forward(images)


def without_statistics():
    module = Pretrained()
    module.base[1] = nn.BatchNorm2d(3, track_running_stats=False)
    return module.eval()


@pytest.mark.parametrize(
    ("kind", "said"),
    [
        (Pretrained, r"'base.1' \(BatchNorm2d\) mixes.*\.eval\(\)"),
        (without_statistics, "mixes.*LayerNorm$"),
        (Thawing, "in training mode.*other rows"),
    ],
)
def test_a_norm_that_reads_its_batch_is_refused(kind, said):
    with pytest.raises(FlDpError, match=said):
        Custom(kind, {}).build((2, 2, 3), 2)


def test_freezing_a_norm_makes_another_job():
    assert name_of(Instance(instance())) != name_of(Instance(instance().train()))


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["tensor", "opacus"])
def test_no_row_reaches_the_statistics_of_a_stored_or_exported_model(small, engine):
    images = np.random.default_rng(0).normal(5, 2, (200, 2, 2, 3)).astype(np.float32)
    rows, net = {"inputs": images, "labels": 1 * (images[:, 0, 0, 0] > 5)}, instance()
    before = deepcopy(net.state_dict())
    settings = {"data": rows, "model": net, "nodes": 2, "rounds": 2, "engine": engine}
    runs = fl_dp.sweep(**settings, epsilon=[10, np.inf], n_jobs=1)
    out = fl_dp.export(runs.iloc[0], "out", force=True)
    models = [fl_dp.load_model(run) for _, run in runs.iterrows()]
    states = [model.module().state_dict() for model in models]
    for state in (*states, torch.export.load(out / "model.pt2").state_dict):
        assert not state["base.1.weight"].equal(before["base.1.weight"])
        for name in ("running_mean", "running_var", "num_batches_tracked"):
            assert state[f"base.1.{name}"].equal(before[f"base.1.{name}"])
    net.load_state_dict(states[0])
    expected = net(torch.tensor(images)).softmax(1).detach()
    np.save("images.npy", images)
    np.testing.assert_allclose(models[0].predict_proba(images), expected, atol=1e-5)
    np.testing.assert_allclose(scored(out, "images.npy").iloc[:, 1:], expected, atol=1e-5)
