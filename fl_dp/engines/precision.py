"""Keeps PyTorch's matrix products in float32, whatever the calling program has set.

A row's norm is worked out apart from the product that sums the clipped gradients. If TF32 or half
precision rounded that product's inputs, a row could count for more than the clip norm.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from operator import attrgetter

import torch

_MATMULS = attrgetter("cuda.matmul", "mkldnn.matmul")(torch.backends)


@contextmanager
def full_precision() -> Iterator[None]:
    with ExitStack() as stack:
        before = [backend.fp32_precision for backend in _MATMULS]
        if not set(before) <= {"none", "ieee"}:
            stack.callback(_restore, _overall_precision(), before)
            torch.set_float32_matmul_precision("highest")  # sets PyTorch's old and new flags alike
        for kind in ("cpu", "cuda"):
            stack.callback(torch.set_autocast_enabled, kind, torch.is_autocast_enabled(kind))
            torch.set_autocast_enabled(kind, False)
        yield


def _overall_precision() -> str:
    try:
        return torch.get_float32_matmul_precision()
    except RuntimeError:  # the program has set only the new flags
        return "highest"


def _restore(overall: str, by_backend: list[str]) -> None:
    torch.set_float32_matmul_precision(overall)
    for backend, precision in zip(_MATMULS, by_backend, strict=True):
        backend.fp32_precision = "none"  # so that what it inherited, it inherits again
        if backend.fp32_precision != precision:
            backend.fp32_precision = precision
