from copy import deepcopy
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import fl_dp
from fl_dp import FlDpError
from fl_dp.models.adapters import name_of
from fl_dp.models.custom import Custom
from fl_dp.streams import Streams
from tests.builders import lane, people, synthetic
from tests.engines.engines import OnHost
from tests.models.test_custom import Applying


def focal(scores, labels, gamma=2.0):
    losses = functional.cross_entropy(scores, labels, reduction="none")
    return ((1 - torch.exp(-losses)) ** gamma * losses).mean()


def squeezed(i):
    return nn.Sequential(nn.Linear(i, 1), nn.Flatten(0))


WEIGHTS = torch.tensor([1.0, 3.0])


def weighted_logit(outputs, labels):
    return WEIGHTS[labels.long()] * functional.softplus(outputs.reshape(-1) * (1 - 2 * labels))


@pytest.mark.parametrize("engine", ["modules cpu", "opacus cpu"])
@pytest.mark.parametrize("clip", [0.7, np.inf])
@pytest.mark.parametrize(
    ("factory", "loss", "by_hand"),
    [
        (nn.Linear, focal, focal),
        (
            nn.Linear,
            nn.CrossEntropyLoss(WEIGHTS),
            lambda s, y: WEIGHTS[y] * functional.cross_entropy(s, y),
        ),
        (lambda i: nn.Linear(i, 1), nn.BCEWithLogitsLoss(pos_weight=WEIGHTS[1]), weighted_logit),
        (squeezed, nn.BCEWithLogitsLoss(pos_weight=WEIGHTS[1]), weighted_logit),
        (squeezed, None, lambda s, y: functional.binary_cross_entropy_with_logits(s, y.float())),
    ],
    ids=["focal", "weighted", "one logit", "flat logit", "flat logit, usual loss"],
)
def test_a_step_follows_each_rows_clipped_gradient_of_the_loss(
    engine, clip, factory, loss, by_hand
):
    data, model = synthetic(rows=20), Custom(factory, {}, loss).build(6, 2)
    start, total = model.initial(Streams(0)), 0
    plain = factory(6, 2) if factory is nn.Linear else factory(6)
    nn.utils.vector_to_parameters(torch.tensor(start), plain.parameters())
    for row, label in zip(data.train.features, data.train.labels, strict=True):
        own = by_hand(plain(torch.tensor(row[None])), torch.tensor([label])).sum()
        gradient = nn.utils.parameters_to_vector(torch.autograd.grad(own, plain.parameters()))
        total += gradient * min(1, clip / gradient.norm())
    (found,) = OnHost(engine, data, model).train(
        [lane(start, range(20), rate=1, steps=1, clip=clip)]
    )
    assert model.stack is None
    np.testing.assert_allclose(found, start - 0.1 * total.numpy() / 20, atol=1e-5)


def test_losses_that_differ_in_a_number_have_different_names():
    losses = [nn.CrossEntropyLoss(WEIGHTS * k) for k in (1, 2)]
    losses += [partial(focal, gamma=g) for g in (1, 2)] + [nn.CrossEntropyLoss(label_smoothing=0.1)]
    assert len(set(map(name_of, losses))) == 5
    assert list(map(name_of, losses)) == list(map(name_of, deepcopy(losses)))


@pytest.mark.parametrize(
    ("last", "outputs", "found"),
    [
        (nn.Softmax(1), 2, "softmax"),
        (nn.Sigmoid(), 2, "sigmoid"),
        (Applying(lambda x: x.softmax(1).clamp(1e-6, 1)), 2, "softmax"),
        (Applying(lambda x: x.sigmoid().clamp(1e-6, 1 - 1e-6)), 2, "sigmoid"),
        (nn.LogSoftmax(1), 2, ""),
        (nn.Tanh(), 1, ""),
        (Applying(lambda x: x / 1000 + 0.001), 1, ""),
        (nn.ReLU(), 2, ""),
    ],
)
def test_a_last_softmax_or_sigmoid_is_noticed(last, outputs, found):
    model = Custom(lambda i: nn.Sequential(nn.Linear(i, outputs), last), {}).build(6, 2)
    assert model.ends_in == found


def test_one_logit_is_refused_with_a_sigmoid_or_a_loss_for_several():
    with pytest.raises(FlDpError, match="BCEWithLogitsLoss"):
        Custom(lambda i: nn.Sequential(squeezed(i), nn.Sigmoid()), {}, nn.BCELoss()).build(6, 2)
    with pytest.raises(FlDpError, match="has no gradient"):
        Custom(lambda i: nn.Linear(i, 1), {}, nn.CrossEntropyLoss()).build(6, 2)


@pytest.mark.parametrize(
    ("last", "said"),
    [
        (lambda x: x.sigmoid().clamp(1e-6, 1 - 1e-6), "ends in a sigmoid"),
        (lambda x: 1 / (1 + (-x).exp()), "ends in a sigmoid"),
        (lambda x: 0.98 * x.sigmoid() + 0.01, "ends in a sigmoid"),
        (functional.softplus, "never changes sign"),
        (functional.logsigmoid, "never changes sign"),
    ],
)
def test_one_output_that_is_no_logit_is_refused_however_it_is_written(last, said):
    with pytest.raises(FlDpError, match=said):
        Custom(lambda i: nn.Sequential(nn.Linear(i, 1), Applying(last)), {}).build(6, 2)


class Weighted(nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.weights = torch.tensor([1.0, weight])

    def forward(self, scores, labels):
        return self.weights[labels] * functional.cross_entropy(scores, labels)


def test_a_loss_is_known_by_its_plain_tensors_and_by_the_globals_that_it_reads(monkeypatch):
    assert name_of(Weighted(1.0)) != name_of(Weighted(9.0))
    model = Custom(squeezed, {}, weighted_logit)
    before = model.loss_digest(6, 2)
    assert model.loss_digest(6, 2) == before
    monkeypatch.setitem(weighted_logit.__globals__, "WEIGHTS", 2 * WEIGHTS)
    assert model.loss_digest(6, 2) != before


def pretrained(seed, outputs=2):
    torch.manual_seed(seed)
    net = nn.Sequential(nn.Linear(12, 4), nn.Tanh(), nn.Linear(4, outputs))
    net[0].requires_grad_(False)
    return net


@pytest.mark.slow
@pytest.mark.parametrize("outputs", [1, 2])
def test_an_instance_starts_from_its_weights_is_left_alone_and_loads_again(small, outputs):
    plain = "dataset.coarsen=false", "training.average=0"
    net, still = (
        pretrained(0, outputs),
        (*plain, "mechanism=none", "training.lr=1e-9", "calibration=none"),
    )
    before = deepcopy(net.state_dict())
    runs = fl_dp.sweep(*small, *still, model=[net, pretrained(1, outputs)], seed=[0, 1], n_jobs=1)
    assert runs["run_id"].nunique() == 4 and runs["model._target_"].nunique() == 2
    assert fl_dp.run(*small, *still, model=pretrained(0, outputs))["run_id"][0] == runs["run_id"][0]
    for place in (0, 1):
        torch.testing.assert_close(fl_dp.load_model(runs.iloc[place]).module().state_dict(), before)

    trained = fl_dp.run(*small, *plain, "training.lr=0.125", "privacy.clip_norm=4", model=net).iloc[
        0
    ]
    model = fl_dp.load_model(trained)
    after = model.module().state_dict()
    assert after["0.weight"].equal(before["0.weight"]) and not after["2.bias"].equal(
        before["2.bias"]
    )
    torch.testing.assert_close(net.state_dict(), before)
    out = fl_dp.export(trained["run_id"], "out", force=True)
    scores = torch.export.load(out / "model.pt2").module()(torch.tensor(model.encode(people(9))))
    np.testing.assert_allclose(
        scores.softmax(1).detach(), model.predict_proba(people(9)), atol=1e-6
    )


@pytest.mark.slow
def test_a_loss_is_part_of_the_job_and_a_softmax_is_warned_of(small, capsys):
    losses = {"training.loss": [None, focal, partial(focal, gamma=5)]}
    runs = fl_dp.sweep(*small, losses, model=nn.Linear, n_jobs=1)
    assert runs["loss"].nunique() == 3 and "softmax" not in capsys.readouterr().err
    fl_dp.run(*small, model=lambda i, o: nn.Sequential(nn.Linear(i, o), nn.Softmax(1)))
    assert "ends in a softmax" in capsys.readouterr().err
    with pytest.raises(FlDpError, match="model=logistic has its own loss"):
        fl_dp.run(*small, {"training.loss": focal})
    with pytest.raises(FlDpError, match="takes no settings"):
        fl_dp.run(*small, {"model.width": 3}, model=pretrained(0))
