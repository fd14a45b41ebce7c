"""Groups lanes by their random draws and hands each group to the compiled kernel."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from fl_dp.data.dataset import Dataset
from fl_dp.data.encoding.sparse import spans
from fl_dp.engines.cpu.draws import noise_length
from fl_dp.engines.cpu.layout import Layout, Rows, pack_rows
from fl_dp.engines.cpu.passes import score_rows
from fl_dp.engines.cpu.simd import aligned, padded
from fl_dp.engines.cpu.steps import Group, Outcomes, Scratch, run_steps
from fl_dp.engines.lane import (
    FUSED_LOSSES,
    Lane,
    StepTable,
    blanks_of,
    cells_of,
    drifts_of,
    reported_norms,
    require_unaugmented,
    swapped_labels_of,
)
from fl_dp.models.dense import Network

_SCORED_AT_A_TIME = 32  # rows, so that their activations stay in the first-level cache
_MOST_IN_A_TILE = 320  # rows of a batch at a time; more would outgrow the second-level cache
_LEAST_SPAN = 4096  # rows that are worth a thread


class _Starts(NamedTuple):
    """A group's first weights and its drifts, padded. Successive clients often share them."""

    weights: np.ndarray
    drifts: np.ndarray


class CpuLanes:
    """The `lanes` engine on a CPU, for a stack of dense layers. It implements `Engine`."""

    def __init__(self, data: Dataset, network: Network, threads: int = 1) -> None:
        self._data, self._network, self._layout = data, network, Layout(network)
        self._test = pack_rows(data.test, network, data.encoding)
        self._threads = threads
        # The buffers that no thread is using, by whether they are for secret draws.
        self._idle_scratches: dict[bool, list[Scratch]] = {False: [], True: []}

    @cached_property
    def _train(self) -> Rows:
        return pack_rows(self._data.train, self._network, self._data.encoding)

    @cached_property
    def _outcomes(self) -> Outcomes:
        train = self._data.train
        targets = np.empty((0, 0)) if train.values is None else train.values
        return Outcomes(
            labels=train.labels.astype(np.int32),
            swapped_labels=swapped_labels_of(train).astype(np.int32),
            cells=cells_of(train).astype(np.int32),
            targets=np.array(targets, np.float32, order="C"),
            first_canary=train.first_canary,
        )

    def _for_each(self, action: Callable[[Any], None], items: Sequence[Any]) -> None:
        """Call `action` with each item, on this thread and as many others as the engine may use.

        The kernels release the GIL, and no two items write to one place.
        """
        waiting = iter(items)

        def work() -> None:
            try:
                for item in waiting:
                    action(item)
            finally:
                list(waiting)  # so that the other threads stop too, after an error or Ctrl-C

        with ThreadPoolExecutor(self._threads) as pool:
            others = [pool.submit(work) for _ in range(min(self._threads, len(items)) - 1)]
            work()
            for other in others:
                other.result()

    def on(self, data: Dataset, architecture: Any) -> "CpuLanes":
        """Return an engine with as many threads, for other rows."""
        return CpuLanes(data, architecture, self._threads)

    def put(self, array: np.ndarray) -> np.ndarray:
        """Return the array itself, since this engine works on NumPy's arrays."""
        return array

    def train(self, lanes: Sequence[Lane]) -> np.ndarray:
        """Take each lane's steps, and return the weights as (lanes, weights)."""
        return self._run(lanes, only_sums=False)

    def noisy_sums(self, lanes: Sequence[Lane]) -> np.ndarray:
        """Return the noisy clipped sum of each lane's first step, as (lanes, weights).

        The batch, the rows' weights and the noise are those that `train` would use in that step.
        The sum is not divided by the batch size, and no rate, decay or drift is applied to it.
        """
        if any(lane.schedule.steps < 1 for lane in lanes):
            raise ValueError("a lane whose schedule has no step has no noisy sum")
        return self._run(lanes, only_sums=True)

    def _run(self, lanes: Sequence[Lane], only_sums: bool) -> np.ndarray:
        require_unaugmented(lanes)
        data, outcomes = self._train, self._outcomes  # packed here, and not once in each thread
        layers, loss = self._layout.layers, FUSED_LOSSES.index(self._network.loss)
        results = np.empty((len(lanes), self._network.size), np.float32)
        groups = self._grouped(lanes)
        in_groups = [lanes[index] for indices in groups for index in indices]
        table = StepTable.of(in_groups, len(self._data.classes), len(self._data.groups))
        last_starts: dict[tuple, _Starts] = {}

        def run_group(indices_and_end: tuple[list[int], int]) -> None:
            nonlocal last_starts
            indices, end = indices_and_end
            span = slice(end - len(indices), end)
            members = in_groups[span]
            key = tuple((id(lane.start), id(lane.drift)) for lane in members)
            starts = last_starts.get(key) or self._starts(members)
            last_starts = {key: starts}
            steps = StepTable(*(column[span] for column in table))
            group = self._group(members, starts, steps, only_sums)
            with self._scratch_for(members) as scratch:
                run_steps(data, outcomes, layers, loss, group, scratch)
            results[indices] = self._layout.unpad(group.noisy_sums if only_sums else group.weights)

        self._for_each(run_group, list(zip(groups, accumulate(map(len, groups)), strict=True)))
        return results

    def _grouped(self, lanes: Sequence[Lane]) -> list[list[int]]:
        """Sort the lanes' indices into groups that share their draws, the longest group first."""
        by_draws = defaultdict(list)
        for index, lane in enumerate(lanes):
            by_draws[lane.draws].append(index)
        parts = max(self._threads // max(len(by_draws), 1), 1)  # so that no thread stays idle
        groups = [
            indices[part::parts]
            for indices in by_draws.values()
            for part in range(min(parts, len(indices)))
        ]
        return sorted(groups, key=lambda indices: -lanes[indices[0]].schedule.steps)

    def _starts(self, lanes: list[Lane]) -> _Starts:
        weights, drifts = np.array([lane.start for lane in lanes]), drifts_of(lanes)
        padded_weights = self._layout.pad(weights)
        padded_drifts = padded_weights[:0] if drifts is None else self._layout.pad(drifts)
        return _Starts(padded_weights, padded_drifts)

    def _group(
        self, lanes: list[Lane], starts: _Starts, table: StepTable, only_sums: bool
    ) -> Group:
        first, schedule, size = lanes[0], lanes[0].schedule, self._layout.size
        weights = aligned(len(lanes), size)
        weights[:] = starts.weights
        has_moments = any(lane.step.has_memory for lane in lanes)
        return Group(
            weights=weights,
            starts=starts.weights,
            drifts=starts.drifts,
            moments=aligned(len(lanes), 2 * size) if has_moments else weights[:0],
            noisy_sums=aligned(len(lanes), size) if only_sums else weights[:0],
            table=table,
            rows=np.array(first.rows, np.int64),
            sample_rate=float(schedule.sample_rate),
            in_order=schedule.in_order,
            steps=1 if only_sums else schedule.steps,
            secret=first.secret,
            batch_key=first.key("batches"),
            noise_key=first.key("noise"),
        )

    @contextmanager
    def _scratch_for(self, lanes: list[Lane]) -> Iterator[Scratch]:
        """Lend buffers for a group, which no other thread gets until the block ends.

        They are made anew only if none are idle, or if those are too small.
        """
        schedule, secret = lanes[0].schedule, lanes[0].secret
        large_batch = math.ceil(schedule.batch_size + 3 * math.sqrt(schedule.batch_size))
        tile_rows = min(large_batch, schedule.rows, _MOST_IN_A_TILE)
        needed, idle = (len(lanes), tile_rows, schedule.rows), self._idle_scratches[secret]
        try:
            scratch = idle.pop()
        except IndexError:
            scratch = self._new_scratch(secret, *needed)
        held = len(scratch.sums), len(scratch.work), len(scratch.taken)
        if (sizes := tuple(map(max, needed, held))) != held:
            scratch = self._new_scratch(secret, *sizes)
        yield scratch._replace(work=scratch.work[:tile_rows])
        idle.append(scratch)

    def _new_scratch(self, secret: bool, lanes: int, tile_rows: int, rows: int) -> Scratch:
        normals = noise_length(self._network.size, secret)
        return Scratch(
            tile=self._train.like(tile_rows),
            labels=np.empty(tile_rows, np.int64),
            targets=np.empty((tile_rows, self._outcomes.targets.shape[1]), np.float32),
            input_squares=np.empty(tile_rows, np.float32),
            gradient_squares=aligned(1, padded(tile_rows))[0],
            layer_squares=aligned(2, padded(tile_rows)),
            factors=aligned(1, padded(tile_rows))[0],
            work=aligned(tile_rows, self._layout.workspace_width),
            taken=np.empty(rows, np.int64),
            sums=aligned(lanes, self._layout.size),
            noise=aligned(1, normals)[0],
            words=aligned(1, 2 * normals)[0].view(np.uint32),
            padded_noise=aligned(1, self._layout.size),
            transposed=aligned(1, self._layout.transposed_size),
        )

    def scores(self, models: np.ndarray, *, held_out: bool) -> np.ndarray:
        """Score `data.test`, or else the training rows, as (models, rows, outputs)."""
        rows, layout = self._test if held_out else self._train, self._layout
        count = len(self._data.test if held_out else self._data.train)
        padded_models = layout.pad(models)
        # Classes are the slow axis, since NumPy is slow to reduce along a short one.
        out = np.empty((len(models), self._network.sizes[-1], count), np.float32)

        def score_span(span: tuple[int, int]) -> None:
            work = aligned(_SCORED_AT_A_TIME, layout.workspace_width)
            spare = rows.like(_SCORED_AT_A_TIME)
            for weights, scores in zip(padded_models, out, strict=True):
                score_rows(weights, layout.layers, rows, span, work, spare, scores)

        stride = max(_LEAST_SPAN, math.ceil(count / self._threads))
        self._for_each(score_span, [(i, min(i + stride, count)) for i in range(0, count, stride)])
        return out.swapaxes(1, 2)

    def gradient_norms(self, weights: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Return the norm of each of these training rows' gradients, as `Engine` describes."""
        asked = self._data.train[rows]
        features, targets = asked.features, asked.targets(self._network.sizes[-1])
        with np.errstate(all="ignore"):  # a warning would tell of the row that overflowed
            by_span = [
                self._network.gradient_norms(weights, np.asarray(features[span]), targets[span])
                for span in spans(features)
            ]
        return reported_norms(np.concatenate(by_span), blanks_of(asked))
