"""Small synthetic problems and lanes which, together, take every path through an engine.

`check` trains each lane on each problem, and compares the result with a reference on the CPU. A
new loss, form of rows or option of a step belongs here, or it would run on a GPU unchecked.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from fl_dp.accounting.schedule import Schedule
from fl_dp.arrays import Array, fetch
from fl_dp.data.dataset import Dataset, Split
from fl_dp.data.encoding.sparse import RaggedRows, SparseRows
from fl_dp.engines.augmentation import Augment, Augmentation, Uniform
from fl_dp.engines.lane import ClientStep, Engine, Lane
from fl_dp.engines.reference import OpacusEngine
from fl_dp.engines.stacked import Stacked
from fl_dp.engines.step_parts import ClientOptimizer, ClipRule, Memory, Step, StepParts
from fl_dp.engines.tensor.modules import ModuleEngine
from fl_dp.models.custom import Custom
from fl_dp.models.dense import Network
from fl_dp.models.losses import CROSS_ENTROPY, HAZARD, HINGE, SQUARED_ERROR, CauseHazards, Loss
from fl_dp.streams import Secret, Streams

EngineFactory = Callable[[Dataset, Any], Engine]

# Every problem has these training rows.
_ORDINARY, _BLANK, _OVERFLOWING, _CANARIES = np.split(np.arange(96), [80, 86, 88])
_ROWS = _CANARIES[-1] + 1
_FEW = _ORDINARY[:24]
# The lanes of a problem that changes the step in some other way.
_MAIN_PATHS = (
    *("seeded draws", "an empty batch", "weights by group", "blank rows"),
    *("rows that overflow", "canaries"),
)


class Results(NamedTuple):
    """What an engine gives on a problem."""

    weights: np.ndarray  # (lanes, weights)
    held_out_scores: np.ndarray
    training_scores: np.ndarray  # of the ordinary rows
    gradient_norms: np.ndarray  # of all rows but the canaries


def train_from_host(engine: Engine, lanes: list[Lane]) -> np.ndarray:
    """Train lanes whose arrays are NumPy's on any engine, and fetch the weights."""

    def on_device(lane: Lane) -> Lane:
        drift = None if lane.drift is None else engine.put(lane.drift)
        memory = {
            part: {name: engine.put(array) for name, array in arrays.items()}
            for part, arrays in lane.memory.items()
        }
        return replace(lane, start=engine.put(lane.start), drift=drift, memory=memory)

    return fetch(engine.train([on_device(lane) for lane in lanes]))


@dataclass(frozen=True, eq=False)
class Problem:
    """A model, the form of its rows, and the engine on the CPU whose results are taken as right."""

    name: str
    model: Any
    outputs: int
    sparse: bool = False
    ragged: bool = False
    reference: EngineFactory = OpacusEngine
    # The GPU's kernel is compiled anew for the options that a call's lanes use. Every problem
    # trains its first lane alone and then all together, and with this, each of the others alone.
    each_lane_alone: bool = False
    copies: int = 1  # of the lanes in one call; with many, the tensor engine has several graphs
    with_parts: bool = False  # whether its clipped lanes have a clip rule and an optimiser
    augmented: bool = False  # whether its lanes average three copies of each row

    @cached_property
    def data(self) -> Dataset:
        """Synthetic rows, with some that are blank, some that overflow, and some canaries."""
        generator, loss = np.random.default_rng(0), self.model.loss
        classes = self.outputs if loss in (CROSS_ENTROPY, HINGE) else 2
        features = _features(generator, self.model.shape[0], self.sparse)
        cells = features.values if self.sparse else features
        cells[[_BLANK[0], *_OVERFLOWING], 0] = np.nan, np.nan, np.inf
        if self.ragged:
            features = _ragged(generator, features)
        labels, groups = generator.integers(0, classes, _ROWS), generator.integers(-1, 2, _ROWS)
        groups[_CANARIES] = -1
        train = Split(
            features,
            labels,
            groups,
            values=_targets(generator, loss, self.outputs),
            blank=np.isin(np.arange(_ROWS), _BLANK),
            canaries=len(_CANARIES) if isinstance(self.model, Network) else 0,
        )
        held_out = replace(train[_ORDINARY[::-2]], blank=None)
        return Dataset(train, held_out, tuple(map(str, range(classes))), ("first", "second"))

    @cached_property
    def start(self) -> np.ndarray:
        """The weights from which every lane starts, and which are scored."""
        return np.random.default_rng(1).normal(0, 0.1, self.model.size).astype(np.float32)

    @cached_property
    def lanes(self) -> dict[str, Lane]:
        """A lane for each path of a step, under the words that a failure names it by."""
        lanes = _lanes(self.start, len(self.data.classes))
        if self.augmented:
            return {path: _augmented(lanes[path]) for path in (*_MAIN_PATHS, "no clipping")}
        if self.with_parts:
            return {path: _with_parts(lanes[path]) for path in _MAIN_PATHS}
        return lanes

    def results(self, engine: Engine, copies: int = 1) -> Results:
        """Train so many copies of all the lanes in one call, and score and measure the start."""
        start = engine.put(self.start)
        return Results(
            train_from_host(engine, list(self.lanes.values()) * copies),
            fetch(engine.scores(start[None], held_out=True)),
            fetch(engine.scores(start[None], held_out=False))[:, _ORDINARY],
            fetch(engine.gradient_norms(start, np.arange(_CANARIES[0]))),
        )

    @cached_property
    def expected(self) -> Results:
        """The reference's results."""
        return self.results(self.reference(self.data, self.model))


def _features(generator: np.random.Generator, width: int, sparse: bool) -> Any:
    if not sparse:
        return generator.standard_normal((_ROWS, width), np.float32)
    places = generator.random((_ROWS, width)).argsort(axis=1)[:, :5].astype(np.uint16)
    return SparseRows(generator.standard_normal(places.shape, np.float32), places, width)


def _ragged(generator: np.random.Generator, dense: np.ndarray) -> RaggedRows:
    """Give each row some of its first values, from none to all, and two offsets."""
    width = dense.shape[1]
    dropped = (np.arange(width) >= np.arange(_ROWS)[:, None] % (width + 1)) & np.isfinite(dense)
    return RaggedRows(
        RaggedRows.of(np.where(dropped, 0, dense)).terms,
        generator.random((_ROWS, 2), np.float32),
        generator.standard_normal((2, width), np.float32),
    )


def _targets(generator: np.random.Generator, loss: Loss, outputs: int) -> np.ndarray | None:
    if loss == SQUARED_ERROR:
        return generator.standard_normal((_ROWS, 1), np.float32)
    if loss == HAZARD:  # times of zero, within an interval and at its end, with and without events
        times = generator.integers(0, 2 * outputs + 1, _ROWS) / 2
        return np.column_stack([times, generator.integers(0, 2, _ROWS)]).astype(np.float32)
    if isinstance(loss, CauseHazards):
        began, ended = np.sort(generator.uniform(0, outputs / loss.causes, (2, _ROWS)), axis=0)
        causes = generator.integers(0, loss.causes + 1, _ROWS)
        return np.column_stack([ended, causes, began]).astype(np.float32)
    return None


def _lanes(start: np.ndarray, classes: int) -> dict[str, Lane]:
    def private(
        rows: np.ndarray = _FEW, rate: float = 0.4, lr: float = 0.2, l2: float = 0.0, **options: Any
    ) -> Lane:
        schedule = Schedule(len(rows), rate, 2, clip_norm=0.5, noise_multiplier=1.3)
        return Lane(start, rows, schedule, Streams(0), ClientStep(lr, l2, **options))

    def unclipped(rows: np.ndarray, rate: float, steps: int) -> Lane:
        return Lane(start, rows, Schedule(len(rows), rate, steps), Streams(1), ClientStep(0.02, 0))

    def secret(lane: Lane) -> Lane:
        return replace(lane, streams=Streams(Secret(0)))

    drifting, adam = replace(private(), drift=start[::-1]), private(lr=0.01, adam=True)
    both = replace(private(momentum=0.5), drift=start[::-1])
    with_blanks, overflowing = np.r_[_FEW[:6], _BLANK], np.r_[_FEW[:6], _OVERFLOWING]
    return {
        "seeded draws": private(),  # its batches are small, so the GPU's first tile is too
        "secret draws": secret(private()),
        "a batch of several tiles": private(_ORDINARY, rate=0.9),
        "an empty batch": private(rate=1e-9, lr=1e-9),
        "no clipping": unclipped(_FEW, 0.4, 2),
        "one row at a time": unclipped(_FEW[:2], 0.5, 3),
        "decay and a proximal term": private(l2=0.1, proximal=0.3),
        "class weights": private(class_weights=tuple(np.linspace(0.3, 1, classes))),
        "weights by group": private(group_weights=((-0.5, 3.0), (0.0, -2.0))),
        "automatic clipping": private(automatic_clipping=True),
        "a drift": drifting,
        "a drift and secret draws": secret(drifting),
        "Adam": adam,
        "Adam and secret draws": secret(adam),
        "momentum and a drift": both,
        "blank rows": private(with_blanks, rate=1.0),
        "blank rows and no clipping": unclipped(with_blanks, 1.0, 1),
        "rows that overflow": private(overflowing, rate=1.0),
        "rows that overflow and no clipping": unclipped(overflowing, 1.0, 1),
        "canaries": private(np.r_[_FEW[:6], _CANARIES], rate=1.0),
    }


class _Rule(ClipRule):
    """A rule that scales some rows up and others down, by a bound that follows a noisy sum."""

    count_share = 0.2

    def init(self, clip_norm: float) -> Memory:
        return {"bound": np.array(clip_norm, np.float32)}

    def weight(self, norm: Array, step: Step, memory: Memory) -> Array:
        return memory["bound"] / (0.1 + norm**2)

    def count(self, norm: Array, step: Step, memory: Memory) -> Array:
        return norm / 4

    def update(self, counts: Array, step: Step, memory: Memory) -> Memory:
        return {"bound": memory["bound"] * (counts / 20).exp()}


class _Averaging(ClientOptimizer):
    """An optimiser that takes the mean of the last two gradients."""

    def init(self, weights: int) -> Memory:
        return {"last": np.zeros(weights, np.float32)}

    def apply(self, gradient: Array, step: Step, memory: Memory) -> tuple[Array, Memory]:
        return (gradient + memory["last"]) / 2, {"last": gradient}


_PARTS = StepParts(_Rule(), _Averaging())


def _with_parts(lane: Lane) -> Lane:
    return replace(lane, parts=_PARTS, memory=_PARTS.first_memory(len(lane.start), lane.schedule))


def _jitter(row: Array, uniform: Uniform) -> Array:
    return row * (0.5 + uniform()) + uniform(row.shape)


def _augmented(lane: Lane) -> Lane:
    return replace(lane, step=replace(lane.step, augmentation=Augmentation(Augment(_jitter), 3)))


def mixed_module(features: int, outputs: int) -> nn.Module:
    """Build a module with each kind of layer that the tensor engine treats differently."""
    front = nn.Unflatten(1, (2, -1)), nn.Conv1d(2, 4, 3, stride=2), nn.Tanh(), nn.Flatten()
    return nn.Sequential(*front, nn.LazyLinear(64), nn.LayerNorm(64), nn.Linear(64, outputs))


def _with_dropout(features: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(features, 8), nn.Dropout(0.3), nn.Linear(8, outputs))


def _stacked_reference(data: Dataset, model: Any) -> Engine:
    """A plain stack's noise falls on its weights in the network's order, and not the module's."""
    return Stacked(OpacusEngine(data, model.stack.network), model.stack.places)


def _dense(name: str, network: Network, **options: Any) -> Problem:
    return Problem(name, network, network.sizes[-1], **options)


def _module(name: str, factory: Any, outputs: int, loss: Loss, **options: Any) -> Problem:
    return Problem(name, Custom(factory, {}).build(20, outputs, loss), outputs, **options)


@cache
def _dense_problems() -> tuple[Problem, ...]:
    return (
        _dense("an MLP", Network((74, 64, 32, 2)), each_lane_alone=True),
        _dense("an MLP with tanh", Network((20, 16, 3), tanh=True)),
        _dense("an SVM", Network((20, 5), HINGE)),
        _dense("a wide linear model on sparse rows", Network((70, 66)), sparse=True),
        _dense("a linear model on ragged rows", Network((20, 2)), ragged=True),
        _dense("regression", Network((20, 8, 1), SQUARED_ERROR)),
        _dense("survival on sparse rows", Network((20, 6), HAZARD), sparse=True),
        _dense("an MLP too deep for the GPU's kernel", Network((20, 9, 8, 7, 2)), copies=2),
    )


@cache
def _module_problems() -> tuple[Problem, ...]:
    return (
        _module("a module", mixed_module, 3, CROSS_ENTROPY),
        _module("a module for regression", mixed_module, 1, SQUARED_ERROR, ragged=True),
        _module("a module for survival on sparse rows", mixed_module, 4, HAZARD, sparse=True),
        _module("a module for competing events", mixed_module, 4, CauseHazards(2)),
        _module(
            "a module with a step's own parts", mixed_module, 2, CROSS_ENTROPY, with_parts=True
        ),
        _module("a module on augmented rows", mixed_module, 2, CROSS_ENTROPY, augmented=True),
    )


@cache
def problems_for(engine: str) -> tuple[Problem, ...]:
    """Return the problems of the kinds that a sweep may give to the engine of this name."""
    if engine == "opacus":
        return _dense_problems() + _module_problems()
    if engine == "modules":  # Opacus draws other masks, so dropout is held to this engine's own
        dropout = _module("dropout", _with_dropout, 2, CROSS_ENTROPY, reference=ModuleEngine)
        return *_module_problems(), dropout
    stack = _module(
        "a user's plain stack", nn.Linear, 2, CROSS_ENTROPY, reference=_stacked_reference
    )
    if engine == "tensor":  # the fused kernels lack this loss
        competing = _dense("competing events", Network((20, 6), CauseHazards(2)))
        parts = _dense("a step's own parts", Network((20, 8, 2)), with_parts=True)
        augmented = _dense("augmented rows", Network((20, 16, 2)), augmented=True)
        return *_dense_problems(), stack, competing, parts, augmented
    return *_dense_problems(), stack
