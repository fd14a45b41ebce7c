"""Holds one engine to Opacus on the CPU, and to what DP-SGD must satisfy, on synthetic rows.

python -m fl_dp.engines.check ENGINE DEVICE
"""

import json
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from fl_dp.accounting.schedule import Schedule
from fl_dp.arrays import fetch
from fl_dp.data.dataset import Dataset, Split
from fl_dp.engines.lane import ClientStep, Engine, Lane
from fl_dp.engines.reference import OpacusEngine
from fl_dp.engines.select import Placement, make_engine
from fl_dp.engines.verdicts import Verdict
from fl_dp.errors import first_line
from fl_dp.models.custom import Custom
from fl_dp.models.dense import Network
from fl_dp.models.losses import HINGE
from fl_dp.streams import Secret, Streams

_MLP, _SVM = Network((74, 64, 32, 2)), Network((20, 5), HINGE)
_TANH = Network((20, 16, 8, 2), tanh=True)
_ROWS = np.arange(1024)
_PRIVATE = Schedule(len(_ROWS), 0.25, 2, clip_norm=0.5, noise_multiplier=1.3)


class CheckFailed(Exception):
    pass


def _mixed(features: int, classes: int) -> nn.Module:
    """A module with each kind of layer that the tensor engine treats differently."""
    front = nn.Unflatten(1, (2, -1)), nn.Conv1d(2, 4, 3, stride=2), nn.Tanh(), nn.Flatten()
    return nn.Sequential(*front, nn.LazyLinear(64), nn.LayerNorm(64), nn.Linear(64, classes))


def check(make: Callable[[Dataset, Any], Engine], of_modules: bool = False) -> Verdict:
    try:
        models: list[Any] = [Custom(_mixed, {}).build(74, 2)] if of_modules else [_SVM, _TANH, _MLP]
        for model in models:
            data = _synthetic(model.shape[0], 5 if model is _SVM else 2)
            engine = make(data, model)
            _same_weights(engine, OpacusEngine(data, model), model, len(data.classes))
        _planned_noise(engine, model)
        _bounded_row(engine, model)
        return Verdict("", _steps_a_second(engine, model))
    except CheckFailed as failure:
        return Verdict(str(failure))
    except Exception as error:  # whatever stops the engine is the verdict
        return Verdict(first_line(error))


def _synthetic(width: int, classes: int) -> Dataset:
    generator = np.random.default_rng(0)
    features = generator.standard_normal((len(_ROWS) + 1, width), np.float32)
    features[-1] *= 1000
    rows = Split(features, generator.integers(0, classes, len(features)), np.zeros(len(features)))
    held_out = Split(features[:100], rows.labels[:100], rows.groups[:100])
    return Dataset(rows, held_out, tuple(map(str, range(classes))))


def _train(engine: Engine, lanes: list[Lane]) -> np.ndarray:
    def moved(lane: Lane) -> Lane:
        drift = None if lane.drift is None else engine.put(lane.drift)
        return replace(lane, start=engine.put(lane.start), drift=drift)

    return fetch(engine.train(list(map(moved, lanes))))


def _same_weights(engine: Engine, reference: Engine, model: Any, classes: int) -> None:
    start = np.random.default_rng(1).normal(0, 0.1, model.size).astype(np.float32)
    by_class = tuple(np.linspace(0.5, 1, classes))
    lanes = [
        Lane(start, _ROWS, _PRIVATE, Streams(0), ClientStep(0.5, 0.1, by_class, proximal=0.3)),
        Lane(start, _ROWS[:90], Schedule(90, 0.2, 3), Streams(1), ClientStep(0.1, 0.0)),
        Lane(start, _ROWS[:3], Schedule(3, 1 / 3, 4), Streams(2), ClientStep(0.01, 0.0)),
        Lane(start, _ROWS, _PRIVATE, Streams(Secret(0)), ClientStep(0.5, 0.0)),
    ]
    if model not in (_SVM, _MLP):  # every other option, which the GPU's kernel compiles apart
        weighted = ClientStep(0.5, 0.0, momentum=0.5, group_weights=((-0.5, 3.0),))
        adam = ClientStep(0.01, 0.0, adam=True, automatic_clipping=True)
        lanes += [Lane(start, _ROWS, _PRIVATE, Streams(3), x, start) for x in (weighted, adam)]
    models = _train(reference, lanes)
    scores = [fetch(each.scores(each.put(models), held_out=True)) for each in (engine, reference)]
    for name, (found, expected) in {
        "weights": (_train(engine, lanes), models),
        "scores": scores,
    }.items():
        if not (gap := np.abs(found - expected).max()) < 2e-5:
            raise CheckFailed(f"its {name} differ from Opacus's by {gap:.1e}")


def _planned_noise(engine: Engine, model: Any) -> None:
    """Check the noise's size and freshness. With class weights of zero, only it moves weights."""
    start, mute = np.zeros(model.size, np.float32), ClientStep(1.0, 0.0, (0.0, 0.0))
    lanes = [
        Lane(start, _ROWS, replace(_PRIVATE, steps=steps), Streams(seed, client), mute)
        for seed in (0, Secret(0))
        for client, steps in ((0, 1), (0, 2), (1, 1))
    ]
    noise = _train(engine, lanes) * _PRIVATE.batch_size / _PRIVATE.noise_std
    noise[1::3] -= noise[::3]
    if not np.allclose(sizes := noise.std(axis=1), 1, atol=0.04):
        worst = sizes[np.abs(sizes - 1).argmax()]
        raise CheckFailed(f"its noise is {worst:.2f} times the planned size")
    if not np.allclose(np.corrcoef(noise), np.eye(len(lanes)), atol=0.06):
        raise CheckFailed("its noise is not fresh at every step and for every client")


def _bounded_row(engine: Engine, model: Any) -> None:
    """Check that the last row, which is huge, moves the weights by at most the clip norm."""
    step, start = ClientStep(1.0, 0.0), model.initial(Streams(0))
    head = 66 if model is _MLP else 130  # turned round, so that one of the two gets the row wrong
    starts = start, start * np.where(np.arange(len(start)) < len(start) - head, 1, -1).astype("f4")
    one_row = np.array([len(_ROWS)]), Schedule(1, 1.0, 1, clip_norm=0.5), Streams(0), step
    moved = _train(engine, [Lane(each, *one_row) for each in starts]) - starts
    if not (most := np.linalg.norm(moved, axis=1).max() / 0.5) < 1 + 2e-5:
        raise CheckFailed(f"one row moved the weights by {most:.5f} clip norms")


def _steps_a_second(engine: Engine, model: Any) -> float:
    """The speed on 45 lanes, as of three jobs of fifteen clients; on 3 for a slow engine."""
    start, step, count, steps = engine.put(model.initial(Streams(0))), ClientStep(0.1, 0.0), 3, 2
    while True:
        schedule = replace(_PRIVATE, steps=steps)
        lanes = [Lane(start, _ROWS, schedule, Streams(0, i // 3), step) for i in range(count)]
        seconds = min(_seconds(engine, lanes) for _ in range(2))  # the first may have to prepare
        if seconds > 0.1:
            return count * steps / seconds
        count, steps = 45, 2 * steps if count == 45 else steps


def _seconds(engine: Engine, lanes: list[Lane]) -> float:
    began = time.perf_counter()
    fetch(engine.train(lanes))
    return time.perf_counter() - began


if __name__ == "__main__":
    torch.set_num_threads(1)
    where = Placement(*sys.argv[1:])
    print(json.dumps(check(partial(make_engine, where), where.engine == "modules")))
