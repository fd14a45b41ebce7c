"""Launches the fused kernel. Scoring, and shapes that do not fit, are the tensor engine's."""

import warnings

import torch
from torch import Tensor
from triton.runtime.errors import OutOfResources

from fl_dp.data.dataset import Dataset
from fl_dp.engines.gpu import steps
from fl_dp.engines.gpu.limits import fuses_on_gpu
from fl_dp.engines.gpu.shapes import kernel_options
from fl_dp.engines.gpu.table import RowPool
from fl_dp.engines.lane import Lane, drifts_of, require_unaugmented, starts_of
from fl_dp.engines.tensor.engine import TensorEngine
from fl_dp.errors import FallbackWarning, first_line
from fl_dp.models.dense import Network


class GpuLanes(TensorEngine):
    """The `lanes` engine on a GPU, for a stack of dense layers. It implements `Engine`."""

    _dense_training_rows = True  # the kernel reads no others

    def __init__(self, data: Dataset, network: Network, device: str) -> None:
        super().__init__(data, network, device)
        self._pool, self._fused = RowPool(self.put), fuses_on_gpu(network)
        self._batch_size = 1.0  # the largest so far, so that the kernel is seldom compiled anew

    def _train_sorted(self, lanes: list[Lane]) -> Tensor:
        """Train lanes that come longest first, which is the order in which the GPU starts them."""
        require_unaugmented(lanes)
        if self._fused:
            most = max(self._memory // (4 * 6 * self._network.size), 1)
            groups = [lanes[first : first + most] for first in range(0, len(lanes), most)]
            try:
                return torch.cat([self._launch(group) for group in groups])
            except OutOfResources as error:
                self._fused = False
                message = f"The fused kernel is too large for this GPU ({first_line(error)})"
                warnings.warn(f"{message}; the tensor engine takes over.", FallbackWarning, 1)
        return super()._train_sorted(lanes)

    def _launch(self, lanes: list[Lane]) -> Tensor:
        self._batch_size = max(self._batch_size, *(lane.schedule.batch_size for lane in lanes))
        train, table = self._train, self._step_table(lanes)
        starts, drifts = starts_of(lanes), drifts_of(lanes)
        weights = starts.clone()
        has_moments = any(lane.step.has_memory for lane in lanes)
        in_use = {
            "classes": table.class_weights.shape[1],
            "cells": table.cell_weights.shape[1],
            "target_columns": 0 if train.values is None else train.values.shape[1],
            "drifts": drifts is not None,
            "moments": has_moments,
        }
        unread = starts  # takes the place of an array that this kernel is compiled without
        arguments = (
            weights,
            starts,
            torch.zeros_like(starts),
            unread if drifts is None else drifts,
            starts.new_zeros(len(lanes), 2, starts.shape[1]) if has_moments else unread,
            train.inputs,
            unread if train.values is None else train.values,
            train.labels,
            train.swapped_labels,
            train.cells,
            train.first_canary,
            self._pool.table(lanes),
            table,
        )
        for secret in {lane.secret for lane in lanes}:  # each generator has a kernel of its own
            options = kernel_options(
                self._network, train.inputs.stride(0), self._batch_size, secret, **in_use
            )
            steps.run_round[(len(lanes),)](*arguments, **options)
        return weights
