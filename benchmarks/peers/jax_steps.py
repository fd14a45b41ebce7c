"""DP-SGD in JAX Privacy, for a linear model or an MLP, with many steps compiled as one loop.

Its batches have a fixed size, which spares it the padding that Poisson sampling would need.
"""

import os
import time

import numpy as np

from fl_dp.arrays import fetch
from fl_dp.engines.lane import Lane
from fl_dp.federated.run import Run
from fl_dp.models.dense import Network

_STEPS_IN_A_CALL = 50


class JaxTrainer:
    """JAX Privacy on one lane's rows and settings. It confines the process to one core."""

    def __init__(self, run: Run, lane: Lane, network: Network) -> None:
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})  # JAX sizes its threads by this
        import jax
        import optax
        from jax_privacy import clipped_grad, noise_addition

        schedule, train = lane.schedule, run.data.train
        features = jax.numpy.asarray(np.asarray(train.features)[lane.rows])
        labels = jax.numpy.asarray(train.labels[lane.rows])
        batch_size = round(schedule.batch_size)

        def loss(layers: list, rows: jax.Array, classes: jax.Array) -> jax.Array:
            for weight, bias in layers[:-1]:
                rows = jax.nn.relu(rows @ weight.T + bias)
            weight, bias = layers[-1]
            scores = rows @ weight.T + bias
            return optax.softmax_cross_entropy_with_integer_labels(scores, classes).sum()

        clipped_sum = clipped_grad(loss, l2_clip_norm=schedule.clip_norm, batch_argnums=(1, 2))
        optimiser = optax.chain(
            noise_addition.gaussian_privatizer(
                stddev=schedule.noise_multiplier * schedule.clip_norm, prng_key=jax.random.key(0)
            ),
            optax.scale(1 / batch_size),
            optax.add_decayed_weights(lane.step.l2),
            optax.sgd(lane.step.lr),
        )

        def step(state: tuple, batch: jax.Array) -> tuple[tuple, None]:
            layers, memory = state
            total = clipped_sum(layers, features[batch], labels[batch])
            update, memory = optimiser.update(total, memory, layers)
            return (optax.apply_updates(layers, update), memory), None

        blocks = network.layers(jax.numpy.asarray(fetch(lane.start)))
        layers = [(block[:, :-1], block[:, -1]) for block in blocks]
        self._state = layers, optimiser.init(layers)
        self._steps = jax.jit(lambda state, batches: jax.lax.scan(step, state, batches)[0])
        self._wait = jax.block_until_ready
        self._generator = np.random.default_rng(0)
        self._batches = len(lane.rows), (_STEPS_IN_A_CALL, batch_size)

    def rate(self, steps: int) -> float:
        """Take at least so many steps, and return how many it took a second."""
        calls = -(-steps // _STEPS_IN_A_CALL)
        rows, shape = self._batches
        start = time.perf_counter()
        for _ in range(calls):
            self._state = self._steps(self._state, self._generator.integers(rows, size=shape))
        self._wait(self._state)
        return calls * _STEPS_IN_A_CALL / (time.perf_counter() - start)
