"""`training.augment` and `.augmentations`, held to a loop over rows and copies."""

import random
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import fl_dp
from fl_dp.data.encoding.features import Block, Encoding
from fl_dp.engines.augmentation import Augment, Augmentation, crop_flip
from fl_dp.engines.copies import Copier, require_usable
from fl_dp.engines.draws import batch_of
from fl_dp.errors import FallbackWarning, FlDpError
from fl_dp.extend import DpSgd, SecureSum
from fl_dp.federated.training import Training
from fl_dp.models.custom import Custom
from fl_dp.models.dense import Mlp
from fl_dp.network.settings import settings_to_approve
from fl_dp.streams import Streams
from tests.builders import job, lane, synthetic, trained
from tests.engines.engines import OnHost
from tests.federated.example_methods import GlobalAdapt

SHAPE = 2, 6, 7
IMAGES = replace(
    synthetic(rows=60, features=84, classes=3), encoding=Encoding(block=Block(SHAPE, 0.0, 1.0))
)
THREE_CROPS = Augmentation(Augment(crop_flip), 3)


def split_mix(seed, position):
    word = (seed + (position + 1) * 0x9E3779B97F4A7C15) % 2**64
    word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    word = (word ^ word >> 27) * 0x94D049BB133111EB % 2**64
    return word ^ word >> 31


def copy_by_hand(streams, step, row, number, copies):
    of_step = int(streams.key(f"copies {step}").view(np.uint64)[0])
    seed = split_mix(of_step, int(row) * copies + number)
    down, across, flip = (split_mix(seed, draw) / 2**64 for draw in range(3))
    padded = np.pad(IMAGES.train.features[row].reshape(SHAPE), [(0, 0), (4, 4), (4, 4)], "reflect")
    crop = padded[:, int(9 * down) :, int(9 * across) :][:, :6, :7]
    return (crop[..., ::-1] if flip < 0.5 else crop).copy()


def trained_by_hand(model, lane):
    module, order = model.module(), model.order()
    weights, schedule = torch.tensor(lane.start[order]), lane.schedule
    copies = lane.step.augmentation.copies
    for step in range(schedule.steps):
        nn.utils.vector_to_parameters(weights.clone(), module.parameters())
        for row in batch_of(lane, step):
            label, mean = torch.tensor(IMAGES.train.labels[[row]]), 0
            for number in range(copies):
                image = torch.tensor(copy_by_hand(lane.streams, step, row, number, copies))
                loss = nn.functional.cross_entropy(module(image.reshape(1, *model.shape)), label)
                parts = torch.autograd.grad(loss, list(module.parameters()))
                mean += torch.cat([part.flatten() for part in parts]) / copies
            clipped = mean * min(1, schedule.clip_norm / mean.norm())
            weights = weights - lane.step.lr * clipped / schedule.batch_size
    return weights.numpy()[np.argsort(order)]


def convolutional(in_shape, out_features):
    front = nn.Conv2d(2, 4, 3), nn.GroupNorm(2, 4), nn.Tanh(), nn.Flatten()
    return nn.Sequential(*front, nn.Linear(80, 40), nn.Tanh(), nn.Linear(40, out_features))


@pytest.mark.parametrize("engine", ["tensor", "modules", "opacus"])
def test_copies_are_averaged_before_clipping(engine):
    models = {"tensor": Mlp((16,)).build(SHAPE, 3)}
    models["modules"] = Custom(convolutional, {}).build(SHAPE, 3)
    for model in [models[engine]] if engine in models else models.values():
        start, one_crop = model.initial(Streams(0)), THREE_CROPS._replace(copies=1)
        lanes = [
            lane(start, range(10, 40), steps=2, clip=1.5, augmentation=THREE_CROPS),
            lane(start, range(20), steps=1, clip=0.5, augmentation=one_crop),
            lane(start, range(20), steps=3, augmentation=THREE_CROPS, streams=Streams(1)),
        ]
        plain = lane(start, range(20), steps=2, clip=0.5)
        on_host = OnHost(f"{engine} cpu", IMAGES, model)
        *weights, beside_them = on_host.train([*lanes, plain])
        np.testing.assert_allclose(weights, [trained_by_hand(model, x) for x in lanes], atol=2e-6)
        np.testing.assert_allclose(beside_them, on_host.train([plain])[0], atol=1e-6)


def test_the_fused_kernels_refuse_rather_than_train_on_plain_rows():
    model = Mlp((4,)).build(SHAPE, 3)
    augmented = lane(model.initial(Streams(0)), range(9), augmentation=THREE_CROPS)
    with pytest.raises(FlDpError, match=r"cannot run training\.augment"):
        OnHost("lanes cpu", IMAGES, model).train([augmented])


def noise(row, uniform):
    return uniform(row.shape) - uniform(*row.shape)


def centred(row, uniform):
    return row - row.mean(0)


def copies_of(function, rows, step=0, client=0):
    augmentation = Augmentation(Augment(function), 4)
    of_lane = lane(torch.zeros(1), rows, augmentation=augmentation, streams=Streams(0, client))
    features = torch.tensor(IMAGES.train.features[rows])
    copies = Copier.of([of_lane], step, IMAGES)(features[None], torch.tensor([rows]))
    return copies.reshape(len(rows), 4, -1).numpy()


@pytest.mark.parametrize("function", [crop_flip, noise, centred])
def test_a_rows_copies_do_not_depend_on_the_rest_of_its_batch(function):
    np.testing.assert_array_equal(copies_of(function, [3, 7, 9])[1], copies_of(function, [7])[0])


def test_a_row_for_which_the_function_fails_stays_as_it_is():
    def doubled(row, uniform):
        is_negative = row.flatten()[0] < 0
        return row.mul_(2) * torch.ones(1)[is_negative.long()]

    rows = IMAGES.train.features[:12]
    with pytest.warns(FallbackWarning, match="fails for some rows"):
        copies = copies_of(doubled, list(range(12)))
    np.testing.assert_array_equal(copies[:, 3], np.where(rows[:, :1] < 0, rows, 2 * rows))


def test_the_numbers_are_fresh_for_each_call_copy_row_step_and_client():
    rows = list(range(60))
    first = copies_of(noise, rows)
    others = np.roll(first, 1, 0), np.roll(first, 1, 1), copies_of(noise, rows, step=1)
    draws = np.reshape([first, *others, copies_of(noise, rows, client=1)], (5, -1))
    np.testing.assert_allclose(np.cov(draws), np.eye(5) / 6, atol=0.005)


_seen = []


def mixes_in_the_last_row(row, uniform):
    _seen.append(row.clone())
    return (row + _seen[-2:][0]) / 2


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda row, uniform: row + torch.randn_like(row), "from its second argument alone"),
        (lambda row, uniform: row * random.random(), "from its second argument alone"),
        (lambda row, uniform: row * np.random.rand(), "from its second argument alone"),
        (lambda row, uniform: -row if uniform() < 0.5 else row, r"`if`.*test_augmentation\.py"),
        (lambda row, uniform: row[1:], r"keep the shape \(2, 6, 7\), and gave \(1, 6, 7\)"),
        (lambda row, uniform: (-row).log(), "NaN or infinity"),
        (lambda row: row, "takes 1 positional argument"),
        (mixes_in_the_last_row, "rows or calls that came before"),
    ],
)
def test_an_unsuitable_function_is_refused(function, cause):
    with pytest.raises(FlDpError, match=cause):
        require_usable(Augment(function), SHAPE)


AUGMENTED = Training(0.3, 8, 1, 0.0, augment=Augment(crop_flip), augmentations=2)


@pytest.mark.parametrize(
    "changes",
    [
        {"mechanism": DpSgd(bands=2)},
        {"mechanism": GlobalAdapt(bound=9.0, tolerance=1.0, bound_lr=0.1, count_share=0.3)},
        {"trust": SecureSum(colluders=1, dropouts=0, steps=None)},
    ],
)
def test_it_goes_with_the_other_parts_of_a_step(changes):
    settings = job(training=AUGMENTED, **changes)
    plain = job(training=replace(AUGMENTED, augment=None, augmentations=1), **changes)
    run, plain_run = trained(IMAGES, settings, plain, on=("tensor", "cpu"))
    reference = trained(IMAGES, settings, on=("opacus", "cpu"))
    np.testing.assert_allclose(run.state.weights, reference.state.weights, atol=2e-5)
    assert abs(run.state.weights - plain_run.state.weights).max() > 1e-2
    assert run.clients[0].ledger == plain_run.clients[0].ledger


class Scaled:
    def __init__(self, by):
        self.by = by

    def __call__(self, row, uniform):
        return self.by * row


def run_on(shape, *settings):
    features, labels = IMAGES.train.features, IMAGES.train.labels
    data = {"inputs": features.reshape(-1, *shape), "labels": labels % 2}
    small = "epsilon=5", "nodes=2", "rounds=2", "model=logistic", "training.batch_size=8"
    return fl_dp.run(*small, *settings, data=data).iloc[0]


def test_a_class_gets_its_arguments_and_scoring_is_on_plain_rows(small):
    name = f"{__name__}.Scaled"
    plain = run_on(SHAPE, "engine=tensor")
    unchanged = {"training.augment": {"_target_": name, "by": 1}, "training.augmentations": 2}
    same = run_on(SHAPE, unchanged)
    assert same["engine"] == "tensor" and same["loss"] == pytest.approx(plain["loss"], abs=1e-5)
    zeroed = run_on(SHAPE, f"training.augment._target_={name}", "training.augment.by=0")
    assert zeroed["training.augment"] == f'{{"_target_": "{name}", "by": 0}}'
    assert abs(zeroed["loss"] - plain["loss"]) > 1e-3
    assert zeroed["roc_auc"] != pytest.approx(0.5)  # which rows of zeros would score


def test_a_job_is_known_by_the_functions_code_and_arguments(small, tmp_path, monkeypatch):
    def id_of(augment):
        return run_on(SHAPE, {"training.augment": augment})["run_id"]

    assert id_of("crop_flip") == id_of(crop_flip) != id_of({"_target_": "crop_flip", "pad": 1})
    monkeypatch.syspath_prepend(tmp_path)
    ids = set()
    for copy in ("row", "2 * row"):
        (tmp_path / "my_copies.py").write_text(f"def copy(row, uniform):\n    return {copy}\n")
        ids.add(id_of("my_copies.copy"))
        del sys.modules["my_copies"]
    assert len(ids) == 2


def test_a_site_refuses_a_study_that_names_a_function_without_importing_it(tmp_path):
    (study := tmp_path / "study.yaml").write_text("training:\n  augment: no_such_module.copy\n")
    with pytest.raises(FlDpError, match=r"training\.augment") as refusal:
        settings_to_approve(study)
    assert "imported" not in str(refusal.value)


@pytest.mark.parametrize(
    ("shape", "settings", "cause"),
    [
        ((84,), ["training.augment=crop_flip"], "a row of 84: .*it takes images"),
        ((6, 7, 2), ["training.augment=crop_flip"], "over 4 pixels a side"),
        (SHAPE, ["training.augment=crop"], "give crop_flip, or the name"),
        (SHAPE, ["training.augment=crop_flip", "training.augment.size=2"], "argument 'size'"),
        (SHAPE, ["training.augment.pad=2"], "name its function too"),
        (SHAPE, ["training.augmentations=4"], "the copies would be equal"),
        (SHAPE, ["training.augment=crop_flip", "training.augmentations=0"], "from 1 to 256"),
        (SHAPE, ["training.augment=crop_flip", "mechanism=objective"], "this job takes none"),
        (SHAPE, ["training.augment=crop_flip", "engine=lanes"], "cannot run augmentation"),
    ],
)
def test_settings_that_cannot_work_are_refused(shape, settings, cause):
    with pytest.raises(FlDpError, match=cause):
        run_on(shape, *settings)
