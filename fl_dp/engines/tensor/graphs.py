"""A stepper's steps as CUDA graphs, which launch some sixty kernels for the price of one.

Freeing a graph frees the cuBLAS workspace of the stream that captured it, which other graphs may
still use (pytorch#193402). So a device keeps one stepper's graphs, frees them only all together,
and lends them to one thread at a time. PyTorch allows one capture at a time in a process.
"""

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch

from fl_dp.engines.tensor.stepper import Stepper
from fl_dp.errors import FallbackWarning, first_line

_NARROWEST = 16  # fewer lanes than this take as long

Replays = dict[int, Callable[[], None]]  # by the number of lanes that each steps

_graphs: dict[torch.device, dict[Stepper, Replays]] = {}
_device_locks: dict[torch.device, threading.Lock] = {}
_capturing = threading.Lock()


@contextmanager
def graphed_step(stepper: Stepper) -> Iterator[Callable[[int], None]]:
    """Yield a function that replays `stepper.step`.

    Capturing a graph takes steps, so load the stepper's buffers only inside this context.
    """
    device = stepper.weights.device

    def replay(lanes: int) -> None:
        kept[stepper][min(width for width in kept[stepper] if width >= lanes)]()

    with _device_locks.setdefault(device, threading.Lock()):
        kept = _graphs.setdefault(device, {})
        try:
            if stepper not in kept:
                with _capturing:
                    kept.clear()
                    kept[stepper] = _capture_widths(stepper)
            yield replay if kept[stepper] else stepper.step
        except torch.OutOfMemoryError:
            with _capturing:
                kept.clear()
            raise


def _capture_widths(stepper: Stepper) -> Replays:
    """Capture graphs for a few numbers of lanes, so long lanes need not carry finished ones."""
    widths = [stepper.capacity]
    while widths[-1] // 4 >= _NARROWEST:
        widths.append(widths[-1] // 4)
    try:
        return {width: capture(partial(stepper.step, width)) for width in widths}
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        message = f"CUDA graphs cannot be captured ({first_line(error)}), so steps are slower."
        warnings.warn(message, FallbackWarning, stacklevel=1)
        return {}


def capture(step: Callable[[], None]) -> Callable[[], None]:
    """Record a step as a CUDA graph, and return the function that replays it."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    # The outer context restores the current stream, which a failed capture does not.
    with torch.cuda.stream(stream):
        step()  # cuBLAS must have set itself up on this stream
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            step()
    torch.cuda.current_stream().wait_stream(stream)
    return graph.replay
