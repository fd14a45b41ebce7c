import math
from dataclasses import replace

import numpy as np
import pytest

from fl_dp.data.partitions import Dirichlet
from fl_dp.federated.algorithm import Algorithm
from fl_dp.methods.local import Local
from tests.builders import job, synthetic, trained


@pytest.mark.parametrize("algorithm", [Algorithm("size"), Algorithm("equal"), Local("size")])
def test_the_whole_run_adds_the_intended_noise_to_a_weight(algorithm):
    """Features that are always zero have no gradient, so their weights hold the noise alone."""
    data = synthetic(features=2000, density=0)
    done = trained(data, job(0.2, "auto", 0, algorithm=algorithm, partition=Dirichlet(3), rounds=4))
    weights = done.architecture.layers(done.state.weights)[0][..., :-1]
    assert done.state.history[0]["training/lr"] < 0.5
    assert weights.std() == pytest.approx(0.14, rel=0.04)


def test_the_rate_that_is_logged_is_the_one_used_and_does_not_jump_without_noise():
    strict, loose, plain = trained(synthetic(), *(job(e, "auto") for e in (0.2, 1e9, math.inf)))
    rates = [run.state.history[-1]["training/lr"] for run in (strict, loose, plain)]
    assert rates[0] < rates[1] == rates[2]
    fixed = replace(strict.job, training=replace(strict.job.training, lr=rates[0]))
    np.testing.assert_array_equal(trained(synthetic(), fixed).state.weights, strict.state.weights)
