"""Arrays that stay where an engine put them: NumPy's on a CPU, or PyTorch's on any device.

Code that may meet either keeps to what the two libraries spell alike, and to these functions. Only
`fetch` waits for a device. PyTorch is never imported for NumPy's arrays.
"""

import sys
from typing import Any, Literal

import numpy as np

Array = Any


def namespace(array: Array) -> Any:
    """The module `numpy` or `torch`, whichever the array belongs to."""
    return np if isinstance(array, np.ndarray | np.generic) else sys.modules["torch"]


def cast(array: Array, dtype: str) -> Array:
    """The array with the type of that name, such as "float64"."""
    xp = namespace(array)
    return np.asarray(array, dtype) if xp is np else array.to(getattr(xp, dtype))


def upload(values: np.ndarray, device: Any) -> Array:
    """A tensor on the device. The copy is queued behind the device's work, without waiting."""
    import torch

    tensor, device = torch.from_numpy(np.array(values, order="C")), torch.device(device)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def beside(array: Array, values: Array) -> Array:
    """`values`, where `array` is."""
    if namespace(array) is np or namespace(values) is not np:
        return values
    return upload(values, array.device)


def count(cells: Array, size: int) -> Array:
    """How often each number below `size` occurs in each row: (rows, n) to (rows, size)."""
    if namespace(cells) is np:
        return np.stack([np.bincount(row, minlength=size) for row in cells])
    # torch.bincount would wait for the device, to learn the largest number.
    ones = cells.new_ones(()).expand_as(cells)
    return cells.new_zeros(len(cells), size).scatter_add_(1, cells, ones)


def sort(array: Array) -> Array:
    """Each row, in rising order."""
    return np.sort(array) if namespace(array) is np else array.sort().values.contiguous()


def ranks(rising: Array, values: Array, side: Literal["left", "right"]) -> Array:
    """`searchsorted`, for each row of (rows, n) and (rows, m)."""
    if namespace(rising) is np:
        pairs = zip(rising, values, strict=True)
        return np.stack([np.searchsorted(row, own, side) for row, own in pairs])
    return namespace(rising).searchsorted(rising, values, side=side)


def fetch(tree: Any) -> Any:
    """A copy of nested lists and dicts, with NumPy's arrays for tensors. It waits at most once."""
    tensors: list[Array] = []
    _map_tensors(tensors.append, tree)
    if not tensors:
        return _map_tensors(None, tree)
    torch = sys.modules["torch"]
    # float64 holds every float32 and every count exactly, so that one copy brings them all.
    flat = torch.cat([tensor.reshape(-1).double() for tensor in tensors]).cpu().numpy()
    pieces = iter(np.split(flat, np.cumsum([tensor.numel() for tensor in tensors])))

    def piece_of(tensor: Array) -> np.ndarray:
        return next(pieces).astype(str(tensor.dtype).removeprefix("torch.")).reshape(tensor.shape)

    return _map_tensors(piece_of, tree)


def _map_tensors(function: Any, tree: Any) -> Any:
    if isinstance(tree, dict):
        return {key: _map_tensors(function, item) for key, item in tree.items()}
    if isinstance(tree, list):
        return [_map_tensors(function, item) for item in tree]
    is_tensor = "torch" in sys.modules and isinstance(tree, sys.modules["torch"].Tensor)
    return function(tree) if is_tensor else tree
