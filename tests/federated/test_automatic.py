import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from opacus.accountants import RDPAccountant

import fl_dp
from fl_dp.data.partitions import Dirichlet
from fl_dp.federated.algorithm import Algorithm
from fl_dp.federated.automatic import CLIP_NORM, RATE, NoiseProfile
from fl_dp.methods.local import Local
from tests.builders import job, synthetic, trained

BOTH = frozenset({RATE, CLIP_NORM})


@pytest.mark.parametrize("automatic", [frozenset({RATE}), BOTH], ids=["rate", "both"])
@pytest.mark.parametrize(
    "algorithm",
    [Algorithm("size"), Algorithm("equal"), Algorithm("noise", participation=0.6), Local("size")],
)
def test_the_whole_run_adds_the_intended_noise_to_a_weight(algorithm, automatic):
    """Features that are always zero have no gradient, so their weights hold the noise alone."""
    planned = job(0.2, l2=0, algorithm=algorithm, partition=Dirichlet(3), rounds=4)
    planned = replace(planned, privacy=replace(planned.privacy, clip_norm=3), automatic=automatic)
    done = trained(synthetic(features=2000, density=0), planned)
    weights = done.architecture.layers(done.state.weights)[0][..., :-1]
    if isinstance(algorithm, Local):  # where it is so for the client of the median row
        sizes = np.array(done.plan.sizes)
        weights = weights[list(sizes).index(np.sort(np.repeat(sizes, sizes))[sizes.sum() // 2])]
    assert weights.std() == pytest.approx(0.1, rel=0.04)


def test_what_is_logged_is_what_was_used_and_accounted():
    done = trained(synthetic(rows=3000), job(3, automatic=BOTH))
    lr, clip_norm = (done.state.history[-1][f"training/{name}"] for name in ("lr", "clip_norm"))
    assert 1 < clip_norm < 8 and clip_norm != 4
    fixed = job(3, lr)
    fixed = replace(fixed, privacy=replace(fixed.privacy, clip_norm=clip_norm))
    again = trained(synthetic(rows=3000), fixed)
    np.testing.assert_array_equal(again.state.weights, done.state.weights)
    schedule, accountant = done.clients[0].schedule, RDPAccountant()
    accountant.history = [(schedule.noise_multiplier, 16 / 1000, 2 * schedule.steps)]
    assert accountant.get_epsilon(1e-5) == pytest.approx(3, rel=0.02)


@given(st.floats(10, 1e7), st.floats(1, 1e5), st.floats(1e-6, 1e3), st.floats(1, 100))
def test_more_noise_never_raises_the_clip_norm_or_the_length_of_a_step(rows, steps, noise, more):
    parts, descents = (
        job().assembly.parts,
        [NoiseProfile(rows, steps, each, 1) for each in (noise * more, noise)],
    )
    norms = [each.clip_norm(parts.step) for each in descents]
    lengths = [each.rate(norm, parts) * norm for each, norm in zip(descents, norms, strict=True)]
    assert norms[0] <= norms[1]
    assert lengths[0] <= lengths[1] * (1 + 1e-9)


@pytest.mark.slow
def test_the_default_does_not_jump_when_the_noise_ends(small):
    census = "dataset.train_rows=20000", "dataset.test_rows=2000", "rounds=2", "device=cpu"
    runs = fl_dp.sweep(*census, epsilon=[0.02, 1e9, math.inf], n_jobs=1)
    strict, loose, plain = runs["training/lr"]
    assert strict < loose == plain
    assert runs["training.average"].nunique() == 1


def test_a_mechanism_that_clips_something_else_has_no_automatic_clip_norm(small):
    with pytest.raises(fl_dp.FlDpError, match=r"privacy\.clip_norm=auto.*give a number"):
        fl_dp.run(*small, "mechanism=client_level", "privacy.clip_norm=auto")
