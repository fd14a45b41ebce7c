"""Arrays that stay where an engine put them: NumPy's on a CPU, or PyTorch's on any device.

Code that may meet either keeps to what the two libraries spell alike, and to these functions. Only
`fetch` waits for a device. PyTorch is never imported for NumPy's arrays.
"""

import sys
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

Array = Any


def namespace(array: Array) -> Any:
    """Return the module `numpy` or `torch`, whichever the array belongs to."""
    return np if isinstance(array, np.ndarray | np.generic) else sys.modules["torch"]


def cast(array: Array, dtype: str) -> Array:
    """Convert an array to the type of that name, such as "float64"."""
    xp = namespace(array)
    return np.asarray(array, dtype) if xp is np else array.to(getattr(xp, dtype))


def by_columns(array: Array) -> Array:
    """Lay out NumPy's array a column at a time, since it is slow to reduce along a short row."""
    return np.asfortranarray(array) if namespace(array) is np else array


def upload(values: np.ndarray, device: Any) -> Array:
    """Copy an array to a device as a tensor. The copy is queued, so the host does not wait."""
    import torch

    device = torch.device(device)
    tensor = torch.from_numpy(np.array(values, order="C"))
    if device.type == "cuda":  # only a copy from pinned memory can be queued
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)


def beside(array: Array, values: Array) -> Array:
    """Put `values` on the device of `array`, so that the two can be used together.

    They are returned as they are if `array` is NumPy's, or if they are a tensor already.
    """
    if namespace(array) is np or namespace(values) is not np:
        return values
    return upload(values, array.device)


def count(cells: Array, size: int) -> Array:
    """Count how often each number below `size` occurs in each row: (rows, n) to (rows, size)."""
    if namespace(cells) is np:
        return np.stack([np.bincount(row, minlength=size) for row in cells])
    # torch.bincount would wait for the device, to learn the largest number.
    ones = cells.new_ones(()).expand_as(cells)
    return cells.new_zeros(len(cells), size).scatter_add_(1, cells, ones)


def sort(array: Array) -> Array:
    """Sort each row in rising order."""
    return np.sort(array) if namespace(array) is np else array.sort().values.contiguous()


def ranks(rising: Array, values: Array, side: Literal["left", "right"]) -> Array:
    """Find where each value would go in the same row of `rising`, as `searchsorted` does.

    `rising` is (rows, n), with each row sorted. `values` and the result are (rows, m).
    """
    if namespace(rising) is np:
        pairs = zip(rising, values, strict=True)
        return np.stack([np.searchsorted(row, row_values, side) for row, row_values in pairs])
    return namespace(rising).searchsorted(rising, values, side=side)


def fetch(tree: Any) -> Any:
    """Copy nested lists and dicts, turning each tensor into a NumPy array on the host.

    It waits for the device at most once, however many tensors there are.
    """
    tensors: list[Array] = []
    copied = _map_tensors(tensors.append, tree)
    if not tensors:
        return copied
    torch = sys.modules["torch"]
    # float64 holds every float32 and every count exactly, so that one copy brings them all.
    flat = torch.cat([tensor.reshape(-1).double() for tensor in tensors]).cpu().numpy()
    pieces = iter(np.split(flat, np.cumsum([tensor.numel() for tensor in tensors])))

    def next_array(tensor: Array) -> np.ndarray:
        dtype = str(tensor.dtype).removeprefix("torch.")
        return next(pieces).astype(dtype).reshape(tensor.shape)

    return _map_tensors(next_array, tree)


def _map_tensors(function: Callable[[Array], Any], tree: Any) -> Any:
    """Copy nested lists and dicts, replacing each tensor by what `function` returns for it."""
    if isinstance(tree, dict):
        return {key: _map_tensors(function, item) for key, item in tree.items()}
    if isinstance(tree, list):
        return [_map_tensors(function, item) for item in tree]
    is_tensor = "torch" in sys.modules and isinstance(tree, sys.modules["torch"].Tensor)
    return function(tree) if is_tensor else tree
