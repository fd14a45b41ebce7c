import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from fl_dp.models.losses import BinaryCrossEntropy, CrossEntropy, HuberHinge


def hinge(scores, own):
    gaps = (1.5 - scores * (2 * own - 1)).relu()
    return functional.smooth_l1_loss(gaps, 0 * gaps, reduction="none", beta=1.0).sum(-1)


def binary(scores, own):
    return functional.binary_cross_entropy_with_logits(scores, own, reduction="none").sum(-1)


def softmax(scores, own):
    return functional.cross_entropy(scores, own, reduction="none")


@pytest.mark.parametrize("convert", [np.asarray, torch.tensor], ids=["numpy", "torch"])
@pytest.mark.parametrize(
    ("loss", "oracle"),
    [(CrossEntropy(), softmax), (BinaryCrossEntropy(), binary), (HuberHinge(), hinge)],
)
@given(seed=st.integers(0, 10**6), scale=st.sampled_from([0.1, 2, 2000]))
def test_values_and_slopes_are_those_of_pytorch(loss, oracle, convert, seed, scale):
    generator = np.random.default_rng(seed)
    scores, own = generator.normal(0, scale, (9, 3)), np.eye(3, dtype=bool)[generator.choice(3, 9)]
    leaf = torch.tensor(scores, requires_grad=True)
    expected = oracle(leaf, torch.tensor(own).double())
    expected.sum().backward()
    arrays = convert(scores), convert(own)
    np.testing.assert_allclose(loss.value(*arrays), expected.detach(), atol=1e-9)
    np.testing.assert_allclose(loss.slope(*arrays), leaf.grad, atol=1e-9)
