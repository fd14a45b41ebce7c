"""Checks that any module of one's own must pass, from a step to the exported folder."""

import numpy as np
import torch
from torch import nn

from fl_dp.models.custom import seeded
from fl_dp.streams import Streams
from tests.builders import lane
from tests.engines.engines import OnHost
from tests.exporting.folders import score_here


def built(kind, *arguments):
    with seeded(Streams(0), "constants"):
        return kind(*arguments)


def assert_steps_as_autograd(engine, data, model, plain, loss_of_row):
    """`plain` is the module as written, and `loss_of_row(i)` its loss on the i-th row alone."""
    start, weights = model.initial(Streams(0)), [p for p in plain.parameters() if p.requires_grad]
    nn.utils.vector_to_parameters(torch.tensor(start), weights)
    rows, by_row = np.arange(len(data.train)), []
    for row in rows:
        parts = torch.autograd.grad(loss_of_row(row).sum(), weights, materialize_grads=True)
        by_row.append(torch.cat([part.to_dense().flatten() for part in parts]).numpy())
    norms, on = np.linalg.norm(by_row, axis=1), OnHost(f"{engine} cpu", data, model)
    np.testing.assert_allclose(on.gradient_norms(start, rows), norms, rtol=1e-3, atol=1e-6)
    for clip in (float(np.median(norms)), np.inf):
        (found,) = on.train([lane(start, rows, rate=1, steps=1, clip=clip, lr=float(len(rows)))])
        expected = np.minimum(1, clip / norms) @ by_row
        np.testing.assert_allclose(start - found, expected, rtol=1e-3, atol=1e-4)


def scored(folder, file):
    """What an exported folder's script prints."""
    return score_here(folder, file)[0]
