"""Groups lanes by their random draws and hands each group to the compiled kernel."""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from fl_dp.engines.cpu.draws import noise_blocks
from fl_dp.engines.cpu.layout import Layout, Rows, pack_rows
from fl_dp.engines.cpu.passes import score_rows
from fl_dp.engines.cpu.simd import aligned
from fl_dp.engines.cpu.steps import Group, Scratch, run_steps
from fl_dp.engines.lane import Lane

from fl_dp.data.dataset import Dataset
from fl_dp.evaluation.tally import Tally, tally
from fl_dp.models.dense import Network

_TILE = 32  # rows scored at a time, so that their activations stay in the first-level cache


class CpuLanes:
    def __init__(self, data: Dataset, network: Network) -> None:
        self._data, self._network, self._layout = data, network, Layout(network)
        self._test = pack_rows(data.test.features, data.test.labels, network)

    @cached_property
    def _train(self) -> Rows:
        return pack_rows(self._data.train.features, self._data.train.labels, self._network)

    def train(self, lanes: Sequence[Lane]) -> np.ndarray:
        sharing = defaultdict(list)
        for index, lane in enumerate(lanes):
            sharing[lane.draws].append(index)
        trained = np.empty((len(lanes), self._network.size), np.float32)
        for indices in sharing.values():
            trained[indices] = self._train_group([lanes[index] for index in indices])
        return trained

    def _train_group(self, lanes: list[Lane]) -> np.ndarray:
        first, plan = lanes[0], lanes[0].schedule
        starts = np.stack([lane.start for lane in lanes])
        group = Group(
            weights=self._layout.pad(starts),
            anchors=self._layout.pad(starts),
            rules=np.array([lane.rule for lane in lanes], np.float32),
            class_weights=np.array([lane.class_weights for lane in lanes], np.float32),
            rows=np.array(first.rows, np.int64),
            sample_rate=float(plan.sample_rate),
            in_order=plan.in_order,
            steps=plan.steps,
            batch_key=first.streams.key("batches"),
            noise_key=first.streams.key("noise"),
        )
        step, room = 0, math.ceil(plan.batch_size + 3 * math.sqrt(plan.batch_size))
        while step < plan.steps:
            scratch = self._scratch(min(room, plan.rows), plan.rows)
            step = run_steps(
                self._train, self._layout.layers, self._network.hinge, group, scratch, step
            )
            room *= 2
        return self._layout.unpad(group.weights)

    def _scratch(self, room: int, rows: int) -> Scratch:
        draws = 4 * noise_blocks(self._network.size)
        return Scratch(
            batch=self._train.like(room),
            norms=np.empty(room, np.float32),
            work=aligned(room, self._layout.workspace_width),
            taken=np.empty(rows, np.int64),
            noise=aligned(1, draws)[0],
            words=aligned(1, draws)[0].view(np.uint32),
            padded_noise=aligned(1, self._layout.size),
            transposed=aligned(1, self._layout.transposed_size),
        )

    def predict(self, weights: np.ndarray, *, held_out: bool) -> np.ndarray:
        return self._score(weights, self._test if held_out else self._train)[0]

    def evaluate(self, models: np.ndarray) -> list[Tally]:
        return [tally(self._data, *self._score(weights, self._test)) for weights in models]

    def _score(self, weights: np.ndarray, rows: Rows) -> tuple[np.ndarray, float]:
        layout, predictions = self._layout, np.empty(len(rows.labels), np.int64)
        work = aligned(_TILE, layout.workspace_width)
        wide = layout.pad(weights[None])
        return predictions, score_rows(
            wide, layout.layers, rows, self._network.hinge, work, predictions
        )
