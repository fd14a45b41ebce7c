"""Keeps PyTorch in float32, whatever the calling program has set.

A row's norm is worked out apart from the product that sums the clipped gradients. If TF32 or half
precision rounded that product's inputs, a row could count for more than the clip norm.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from operator import attrgetter

import torch

_BACKENDS = attrgetter(
    "cuda.matmul", "cudnn.conv", "cudnn.rnn", "mkldnn.matmul", "mkldnn.conv", "mkldnn.rnn"
)(torch.backends)


@contextmanager
def full_precision() -> Iterator[None]:
    with ExitStack() as stack:
        for backend in _BACKENDS:
            stack.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
            backend.fp32_precision = "ieee"
        for kind in ("cpu", "cuda"):
            stack.callback(torch.set_autocast_enabled, kind, torch.is_autocast_enabled(kind))
            torch.set_autocast_enabled(kind, False)
        yield
