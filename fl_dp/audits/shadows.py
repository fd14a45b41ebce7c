"""Reference models: an attacker's imitations of a run, each on half of all the rows.

They are trained by plain FedAvg with the run's steps and clipping, but without noise, since they
only have to show how hard each row is. Their lanes share the engine's calls.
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
    """Their weights, and (count, rows): whether each trained on a row. Each row is in half."""
    assert target.engine
    job, architecture, rows = target.job, target.architecture, len(pooled.train)
    engine, seeds = (
        target.engine.on(pooled, architecture),
        Streams(target.seed).generator("shadows"),
    )
    trained_on = [client for client in target.clients if client.schedule.steps]
    sizes = np.array([client.size for client in trained_on])
    ends = np.cumsum(sizes)[:-1] / sizes.sum()
    halves = [
        half for _ in range(count // 2) for half in np.array_split(seeds.permutation(rows), 2)
    ]
    dealt = [np.split(half, np.round(ends * len(half)).astype(int)) for half in halves]
    dealt = [[own for own in clients if len(own)] for clients in dealt]
    seed = seeds.integers(2**62, size=count).tolist()
    weights = [engine.put(architecture.initial(Streams(each))) for each in seed]
    clip_norm, weighting = trained_on[0].schedule.clip_norm, WeightedMean(job.algorithm.weighting)

    def schedule(own: np.ndarray) -> Schedule:
        """With as many steps, so that the model is fitted as closely."""
        like = job.training.schedule(round(len(own) * sizes.sum() / (rows / 2)) or 1, clip_norm)
        return replace(like, rows=len(own), sample_rate=min(1.0, like.batch_size / len(own)))

    for number in range(1, job.rounds + 1):
        lanes = [
            Lane(weights[k], own, schedule(own), Streams(seed[k], index, number), target.parts.step)
            for k in range(count)
            for index, own in enumerate(dealt[k])
        ]
        trained = chain.from_iterable(train_in_chunks(engine, lanes))
        for k, clients in enumerate(dealt):
            shares = weighting.base_shares(np.array([len(own) for own in clients]))
            terms = (cast(next(trained), "float64") * float(s) for s in shares / shares.sum())
            weights[k] = cast(sum(terms), "float32")
    return np.array(fetch(weights)), np.array([np.isin(np.arange(rows), half) for half in halves])
