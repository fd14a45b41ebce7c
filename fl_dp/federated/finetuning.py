"""The rounds after the last, in which each client trains the shared model on by itself."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fl_dp.accounting.ledger import Ledger
from fl_dp.arrays import Array
from fl_dp.federated.client import Client
from fl_dp.federated.clients import Clients
from fl_dp.federated.plan import Plan
from fl_dp.federated.statistics import Steering
from fl_dp.streams import Streams

KEY = "finetuning"


def finetuned(
    plan: Plan,
    clients: Clients,
    dealt: Sequence[np.ndarray],
    model: Array,
    steering: Steering,
    seed: int,
) -> Array:
    """The models of the clients that have rows. With noise, the steps are those that each client's
    ledger was charged for. Without, they are plain ones, and no ε covers the models."""
    job, finetuning = plan.job, plan.parts.finetuning
    assert finetuning
    if finetuning.noise and plan.assembly.clips:
        training = [client for client in clients if client.size]
    else:
        training = [
            Client(index, len(rows), job.training.schedule(len(rows)), Ledger(), rows=rows)
            for index, rows in enumerate(dealt)
            if len(rows)
        ]
    lr = min(finetuning.lr, steering.step.lr)
    steering, models = (
        replace(steering, step=replace(steering.step, lr=lr)),
        [model] * len(training),
    )
    for number in range(job.rounds + 1, job.rounds + finetuning.rounds + 1):
        lanes = [
            client.lane(start, steering, Streams(seed, client.index, number), None, clients.data)
            for client, start in zip(training, models, strict=True)
        ]
        models = clients.engine.train(lanes)
    return models
