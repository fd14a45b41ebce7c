"""Groups lanes by their random draws and hands each group to the compiled kernel."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from threading import get_ident
from typing import Any, NamedTuple

import numpy as np

from fl_dp.data.dataset import Dataset
from fl_dp.data.encoding.sparse import spans
from fl_dp.engines.cpu.draws import noise_length
from fl_dp.engines.cpu.layout import Layout, Rows, pack_rows
from fl_dp.engines.cpu.passes import score_rows
from fl_dp.engines.cpu.simd import aligned
from fl_dp.engines.cpu.steps import Group, Scratch, run_steps
from fl_dp.engines.lane import FUSED_LOSSES, Lane, StepTable, cells_of, drifts_of
from fl_dp.models.dense import Network

_TILE = 32  # rows scored at a time, so that their activations stay in the first-level cache
_MOST_IN_A_TILE = 320  # rows of a batch at a time; more would outgrow the second-level cache
_LEAST_SPAN = 4096  # rows that are worth a thread


class _ReadOnly(NamedTuple):
    """A group's arrays that the kernel never writes. Successive clients often share them."""

    starts: np.ndarray
    drifts: np.ndarray
    table: StepTable


class CpuLanes:
    def __init__(self, data: Dataset, network: Network, threads: int = 1) -> None:
        self._data, self._network, self._layout = data, network, Layout(network)
        self._test = pack_rows(data.test, network)
        self._threads, self._spare = threads, dict[tuple, Scratch]()

    @cached_property
    def _train(self) -> Rows:
        return pack_rows(self._data.train, self._network)

    @cached_property
    def _cells(self) -> np.ndarray:
        return cells_of(self._data.train)

    @cached_property
    def _targets(self) -> np.ndarray:
        values = self._data.train.values
        return np.array(np.empty((0, 0)) if values is None else values, np.float32, order="C")

    def _map(self, function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
        """Map in threads: the kernels release the GIL, and no two items write to one place."""
        if min(self._threads, len(items)) < 2:
            return [function(item) for item in items]
        pool = ThreadPoolExecutor(self._threads)
        try:
            return list(pool.map(function, items))
        finally:
            pool.shutdown(cancel_futures=True)

    def on(self, data: Dataset, architecture: Any) -> "CpuLanes":
        return CpuLanes(data, architecture, self._threads)

    def put(self, array: np.ndarray) -> np.ndarray:
        return array

    def train(self, lanes: Sequence[Lane]) -> np.ndarray:
        sharing = defaultdict(list)
        for index, lane in enumerate(lanes):
            sharing[lane.draws].append(index)
        parts = max(self._threads // max(len(sharing), 1), 1)  # so that no thread stays idle
        groups = [own[i::parts] for own in sharing.values() for i in range(min(parts, len(own)))]
        groups.sort(key=lambda group: -lanes[group[0]].schedule.steps)
        data, trained = self._train, np.empty((len(lanes), self._network.size), np.float32)
        last: dict[tuple, _ReadOnly] = {}

        def train_group(indices: list[int]) -> None:
            nonlocal last
            group = [lanes[index] for index in indices]
            key = tuple((id(lane.start), id(lane.drift), lane.settings) for lane in group)
            read_only = last.get(key) or self._read_only(group)
            last = {key: read_only}
            trained[indices] = self._train_group(data, group, read_only)

        self._map(train_group, groups)
        return trained

    def _read_only(self, lanes: list[Lane]) -> _ReadOnly:
        starts, drifts = np.stack([lane.start for lane in lanes]), drifts_of(lanes)
        return _ReadOnly(
            self._layout.pad(starts),
            self._layout.pad(starts[:0] if drifts is None else drifts),
            StepTable.of(lanes, len(self._data.classes), len(self._data.groups)),
        )

    def _train_group(self, data: Rows, lanes: list[Lane], read_only: _ReadOnly) -> np.ndarray:
        first, schedule = lanes[0], lanes[0].schedule
        weights = aligned(*read_only.starts.shape)
        weights[:] = read_only.starts
        has_moments = any(lane.step.has_memory for lane in lanes)
        weighted = any(lane.step.group_weights for lane in lanes)
        group = Group(
            weights=weights,
            starts=read_only.starts,
            drifts=read_only.drifts,
            moments=aligned(len(lanes) if has_moments else 0, 2 * self._layout.size),
            changes=aligned(*weights.shape),
            table=read_only.table,
            cells=self._cells if weighted else np.empty(0, np.int64),
            targets=self._targets,
            first_canary=self._data.train.first_canary,
            rows=np.array(first.rows, np.int64),
            sample_rate=float(schedule.sample_rate),
            in_order=schedule.in_order,
            steps=schedule.steps,
            secret=first.secret,
            batch_key=first.key("batches"),
            noise_key=first.key("noise"),
        )
        usual = math.ceil(schedule.batch_size + 3 * math.sqrt(schedule.batch_size))
        key = get_ident(), min(usual, schedule.rows, _MOST_IN_A_TILE), schedule.rows, first.secret
        scratch = self._spare.get(key) or self._scratch(*key[1:])
        self._spare = {key: scratch}  # the next client is often as large
        run_steps(data, self._layout.layers, FUSED_LOSSES.index(self._network.loss), group, scratch)
        return self._layout.unpad(group.weights)

    def _scratch(self, max_batch: int, rows: int, secret: bool) -> Scratch:
        draws = noise_length(self._network.size, secret)
        return Scratch(
            batch=self._train.like(max_batch),
            norms=np.empty(max_batch, np.float32),
            work=aligned(max_batch, self._layout.workspace_width),
            taken=np.empty(rows, np.int64),
            noise=aligned(1, draws)[0],
            words=aligned(1, 2 * draws)[0].view(np.uint32),
            padded_noise=aligned(1, self._layout.size),
            transposed=aligned(1, self._layout.transposed_size),
        )

    def scores(self, models: np.ndarray, *, held_out: bool) -> np.ndarray:
        rows, layout = self._test if held_out else self._train, self._layout
        count, wide = len(rows.labels), layout.pad(models)
        # Classes are the slow axis, since NumPy is slow to reduce along a short one.
        out = np.empty((len(models), self._network.sizes[-1], count), np.float32)

        def score_span(span: tuple[int, int]) -> None:
            work = aligned(_TILE, layout.workspace_width)
            for weights, scores in zip(wide, out, strict=True):
                score_rows(weights, layout.layers, rows, span, work, scores)

        stride = max(_LEAST_SPAN, math.ceil(count / self._threads))
        self._map(score_span, [(i, min(i + stride, count)) for i in range(0, count, stride)])
        return out.swapaxes(1, 2)

    def gradient_norms(self, weights: np.ndarray, rows: np.ndarray) -> np.ndarray:
        some, norms = self._data.train[rows], self._network.gradient_norms
        features, own = some.features, some.targets(self._network.sizes[-1])
        return np.concatenate(
            [norms(weights, np.asarray(features[span]), own[span]) for span in spans(features)]
        )
