"""Reference models: an attacker's imitations of a run, each on half of all the rows.

They are trained by plain FedAvg with the run's steps and clipping, but without noise, since they
only have to show how hard each row is. Their lanes share the engine's calls, and run none of a
step's own parts.
"""

from dataclasses import replace
from itertools import chain

import numpy as np

from fl_dp.accounting.schedule import Schedule
from fl_dp.arrays import cast, fetch
from fl_dp.data.dataset import Dataset
from fl_dp.engines.chunks import train_in_chunks
from fl_dp.engines.lane import Lane
from fl_dp.federated.audit import Target
from fl_dp.federated.parts import WeightedMean
from fl_dp.streams import Streams


def train_shadows(target: Target, pooled: Dataset, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Train `count` reference models, so that each row of `pooled` is seen by half of them.

    It returns their weights as (count, weights), and as (count, rows) whether each saw each row.
    """
    assert target.engine
    job, architecture = target.job, target.architecture
    engine = target.engine.on(pooled, architecture)
    generator = Streams(target.seed).generator("shadows")
    rows = len(pooled.train)
    real_clients = [client for client in target.clients if client.schedule.steps]
    real_sizes = np.array([client.size for client in real_clients])

    halves: list[np.ndarray] = []
    for _ in range(count // 2):
        halves += np.array_split(generator.permutation(rows), 2)
    partitions = [_deal(half, real_sizes) for half in halves]
    seeds = generator.integers(2**62, size=count).tolist()
    weights = [engine.put(architecture.initial(Streams(seed))) for seed in seeds]
    weighting = WeightedMean(job.algorithm.weighting)

    def schedule(client_rows: np.ndarray) -> Schedule:
        """Give a client as many steps as the real one took, so that it fits its rows as closely."""
        real_size = round(len(client_rows) * real_sizes.sum() / (rows / 2)) or 1
        real = job.training.steps_of(real_size, real_clients[0].schedule.clip_norm)
        sample_rate = min(1.0, real.batch_size / len(client_rows))
        return replace(real, rows=len(client_rows), sample_rate=sample_rate)

    for number in range(1, job.rounds + 1):
        step = job.training.scheduled(target.parts.step, number, job.rounds)
        lanes = [
            Lane(start, client_rows, schedule(client_rows), Streams(seed, client, number), step)
            for start, seed, partition in zip(weights, seeds, partitions, strict=True)
            for client, client_rows in enumerate(partition)
        ]
        trained = chain.from_iterable(train_in_chunks(engine, lanes))  # in the order of the lanes
        for model, partition in enumerate(partitions):
            sizes = np.array([len(client_rows) for client_rows in partition])
            shares = weighting.base_shares(sizes)
            shares = shares / shares.sum()
            terms = (cast(next(trained), "float64") * float(share) for share in shares)
            weights[model] = cast(sum(terms), "float32")
    trained_on = np.array([np.isin(np.arange(rows), half) for half in halves])
    return np.array(fetch(weights)), trained_on


def _deal(rows: np.ndarray, sizes: np.ndarray) -> list[np.ndarray]:
    """Split rows among clients in proportion to `sizes`, and leave out a client that gets none."""
    ends = np.cumsum(sizes)[:-1] / sizes.sum()
    by_client = np.split(rows, np.round(ends * len(rows)).astype(int))
    return [client_rows for client_rows in by_client if len(client_rows)]
