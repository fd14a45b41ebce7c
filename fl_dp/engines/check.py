"""Holds one engine to a reference on the CPU, and to what DP-SGD must satisfy, on synthetic rows.

python -m fl_dp.engines.check ENGINE DEVICE
"""

import json
import sys
import time
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from fl_dp.accounting.schedule import Schedule
from fl_dp.arrays import fetch
from fl_dp.data.dataset import Dataset, Split
from fl_dp.engines.lane import ClientStep, Engine, Lane
from fl_dp.engines.paths import (
    EngineFactory,
    Problem,
    mixed_module,
    problems_for,
    train_from_host,
)
from fl_dp.engines.select import Placement, make_engine
from fl_dp.engines.verdicts import Verdict
from fl_dp.errors import first_line
from fl_dp.models.custom import Custom
from fl_dp.models.dense import Network
from fl_dp.streams import Secret, Streams

MLP = Network((74, 64, 32, 2))  # the model of the main sweep, on which engines are timed

_ROWS = np.arange(1024)
_PRIVATE = Schedule(len(_ROWS), 0.25, 2, clip_norm=0.5, noise_multiplier=1.3)
_TOLERANCE = 2e-5  # of a difference from the reference; relative, for numbers above 1


class CheckFailed(Exception):
    """An engine gave a wrong result. The message says which."""


def check(make: EngineFactory, name: str) -> Verdict:
    """Check and time the engines that `make` gives, on the work of the engine with this name."""
    try:
        for problem in problems_for(name):
            require_same_results(make(problem.data, problem.model), problem)
        model = Custom(mixed_module, {}).build(74, 2) if name == "modules" else MLP
        engine = make(rows_with_a_huge_one(), model)
        require_planned_noise(engine, model)
        require_bounded_row(engine, model)
        return Verdict("", _steps_a_second(engine, model))
    except CheckFailed as failure:
        return Verdict(str(failure))
    except Exception as error:  # whatever stops the engine is the verdict
        return Verdict(first_line(error))


def require_same_results(engine: Engine, problem: Problem) -> None:
    """Raise `CheckFailed` unless the engine's weights, scores and norms are the reference's."""
    expected, paths = problem.expected, list(problem.lanes)

    def require_same_weights(weights: np.ndarray, index: int) -> None:
        wanted, what = expected.weights[index], f"weights for {problem.name}, with {paths[index]},"
        if np.isfinite(wanted).all():
            _require_close(weights, wanted, what)
        elif np.isfinite(weights).all():
            raise CheckFailed(f"its {what} do not diverge as the reference's do")

    for index, path in enumerate(paths if problem.each_lane_alone else paths[:1]):
        require_same_weights(train_from_host(engine, [problem.lanes[path]])[0], index)
    results = problem.results(engine, problem.copies)
    for index, weights in enumerate(results.weights):
        require_same_weights(weights, index % len(paths))
    for field in ("held_out_scores", "training_scores", "gradient_norms"):
        what = f"{field.replace('_', ' ')} for {problem.name}"
        _require_close(getattr(results, field), getattr(expected, field), what)


def _require_close(values: np.ndarray, expected: np.ndarray, what: str) -> None:
    differs = values != expected  # which spares two equal infinities from being subtracted
    gaps = np.abs(values[differs] - expected[differs])
    relative = gaps / np.nan_to_num(np.abs(expected[differs])).clip(min=1)
    if not (gap := relative.max(initial=0)) < _TOLERANCE:
        raise CheckFailed(f"its {what} differ from the reference's by {gap:.1e}")


def rows_with_a_huge_one() -> Dataset:
    """Make synthetic rows for `MLP`. The last is a thousand times as long as the others."""
    generator = np.random.default_rng(0)
    features = generator.standard_normal((len(_ROWS) + 1, MLP.sizes[0]), np.float32)
    features[-1] *= 1000
    labels = generator.integers(0, 2, len(features))
    rows = Split(features, labels, np.zeros_like(labels))
    return Dataset(rows, rows[:100], ("0", "1"))


def require_planned_noise(engine: Engine, model: Any) -> None:
    """Raise `CheckFailed` unless the noise has its planned size, and is fresh at every step."""
    start = np.zeros(model.size, np.float32)
    only_noise = ClientStep(1.0, 0.0, class_weights=(0.0, 0.0))
    lanes = [
        Lane(start, _ROWS, replace(_PRIVATE, steps=steps), Streams(seed, client), only_noise)
        for seed in (0, Secret(0))
        for client, steps in ((0, 1), (0, 2), (1, 1))
    ]
    noise = train_from_host(engine, lanes) * _PRIVATE.batch_size / _PRIVATE.noise_std
    noise[1::3] -= noise[::3]  # which leaves the second step's alone
    if not np.allclose(sizes := noise.std(axis=1), 1, atol=0.04):
        worst = sizes[np.abs(sizes - 1).argmax()]
        raise CheckFailed(f"its noise is {worst:.2f} times the planned size")
    if not np.allclose(np.corrcoef(noise), np.eye(len(lanes)), atol=0.06):
        raise CheckFailed("its noise is not fresh at every step and for every client")


def require_bounded_row(engine: Engine, model: Any) -> None:
    """Raise `CheckFailed` if the huge last row moves the weights by more than the clip norm."""
    start = model.initial(Streams(0))
    # With the last layer negated, one of the two starts gets the row wrong, and has a gradient.
    negated, last_layer = start.copy(), 66 if model is MLP else 130
    negated[-last_layer:] *= -1
    starts, schedule = np.stack([start, negated]), Schedule(1, 1.0, 1, clip_norm=0.5)
    huge_row, step = np.array([len(_ROWS)]), ClientStep(1.0, 0.0)
    lanes = [Lane(weights, huge_row, schedule, Streams(0), step) for weights in starts]
    moved = np.linalg.norm(train_from_host(engine, lanes) - starts, axis=1)
    if not (most := moved.max() / schedule.clip_norm) < 1 + _TOLERANCE:
        raise CheckFailed(f"one row moved the weights by {most:.5f} clip norms")


def _steps_a_second(engine: Engine, model: Any) -> float:
    """Time 45 lanes, as of three jobs of fifteen clients, or only 3 if the engine is slow."""
    start, step = engine.put(model.initial(Streams(0))), ClientStep(0.1, 0.0)
    count, steps = 3, 2
    while True:
        schedule = replace(_PRIVATE, steps=steps)
        lanes = [Lane(start, _ROWS, schedule, Streams(0, i // 3), step) for i in range(count)]
        seconds = min(_seconds(engine, lanes) for _ in range(2))  # the first may have to prepare
        if seconds > 0.1:
            return count * steps / seconds
        if count == 45:
            steps *= 2
        count = 45


def _seconds(engine: Engine, lanes: list[Lane]) -> float:
    began = time.perf_counter()
    fetch(engine.train(lanes))
    return time.perf_counter() - began


if __name__ == "__main__":
    torch.set_num_threads(1)
    placement = Placement(*sys.argv[1:])
    print(json.dumps(check(partial(make_engine, placement), placement.engine)))
