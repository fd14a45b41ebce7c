"""Keeps PyTorch's matrix products, convolutions and RNNs in float32, whatever the program has set.

A row's norm is worked out apart from the product that sums the clipped gradients. If TF32 or half
precision rounded that product's inputs, a row could count for more than the clip norm. cuDNN uses
TF32 unless it is told not to.

PyTorch has old flags (`allow_tf32`, the matmul precision) and new ones (`fp32_precision`), and
raises an error when an old one is read while the two disagree. So both are set.
"""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from operator import attrgetter

import torch

_OPERATIONS = attrgetter(
    "cuda.matmul", "cudnn.conv", "cudnn.rnn", "mkldnn.matmul", "mkldnn.conv", "mkldnn.rnn"
)(torch.backends)


class _Float32Flags:
    """A context in which PyTorch's flags ask for float32.

    The flags belong to the process, so the first thread in saves them, and the last restores them.
    """

    def __init__(self) -> None:
        self._lock, self._users = threading.Lock(), 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._precisions = [operation.fp32_precision for operation in _OPERATIONS]
                _set_new_flags_to_ieee()
                self._old_flags = _old_flags()
                _set_old_flags("highest", cudnn_tf32=False)
                _set_new_flags_to_ieee()  # an old flag resets its new ones
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                _set_old_flags(*self._old_flags)
                for operation, precision in zip(_OPERATIONS, self._precisions, strict=True):
                    operation.fp32_precision = "none"  # what it inherited, it inherits again
                    if operation.fp32_precision != precision:
                        operation.fp32_precision = precision


def _set_new_flags_to_ieee() -> None:
    for operation in _OPERATIONS:
        operation.fp32_precision = "ieee"


def _old_flags() -> tuple[str, bool]:
    """Return the matmul precision, and whether cuDNN may use TF32. New flags must all be "ieee"."""
    matmul = torch.get_float32_matmul_precision()
    try:
        return matmul, torch.backends.cudnn.allow_tf32
    except RuntimeError:  # it disagrees with the new flags, so it is on
        return matmul, True


def _set_old_flags(matmul: str, cudnn_tf32: bool) -> None:
    torch.set_float32_matmul_precision(matmul)
    torch.backends.cudnn.allow_tf32 = cudnn_tf32


_FLAGS = _Float32Flags()


@contextmanager
def full_precision() -> Iterator[None]:
    """Turn off TF32, bfloat16 and autocast, and restore the caller's settings afterwards."""
    with _FLAGS, ExitStack() as stack:
        for kind in ("cpu", "cuda"):  # each thread has its own autocast
            stack.callback(torch.set_autocast_enabled, kind, torch.is_autocast_enabled(kind))
            torch.set_autocast_enabled(kind, False)
        yield
