"""A stepper's steps as CUDA graphs, which launch some sixty kernels for the price of one.

Freeing a graph frees the cuBLAS workspace of the stream that captured it, which other graphs may
still use (pytorch#193402). So a process keeps one set of graphs, and frees them only all together.
"""

import warnings
from collections.abc import Callable
from functools import partial

import torch

from fl_dp.engines.tensor.stepper import Stepper
from fl_dp.errors import FallbackWarning, first_line

_NARROWEST = 16  # fewer lanes than this take as long

_replays: dict[Stepper, dict[int, Callable[[], None]]] = {}


def free_graphs() -> None:
    _replays.clear()


def graphed_step(stepper: Stepper) -> Callable[[int], None]:
    """Like `stepper.step`. Call this before the stepper is loaded: capturing takes some steps."""
    if stepper not in _replays:
        free_graphs()
        _replays[stepper] = _capture_widths(stepper)
    if not (replays := _replays[stepper]):
        return stepper.step
    return lambda lanes: replays[min(width for width in replays if width >= lanes)]()


def _capture_widths(stepper: Stepper) -> dict[int, Callable[[], None]]:
    """A few graphs, so that long lanes need not carry the finished ones with them."""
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
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    # The outer context restores the current stream, which a failed capture does not.
    with torch.cuda.stream(stream):
        step()  # cuBLAS must have set itself up on this stream
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            step()
    torch.cuda.current_stream().wait_stream(stream)
    return graph.replay
