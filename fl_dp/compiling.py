"""Compiles functions with Numba, and keeps them on disk with a checksum. It imports Numba.

Numba would raise on a damaged file of its cache, or run the damaged machine code.
"""

import inspect
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from numba import njit
from numba.core import event

from fl_dp.cache import checksum_of


class _CachedFiles:
    """The files in which Numba keeps one kernel, and the seal that has their checksum."""

    def __init__(self, kernel: Any, function: Callable) -> None:
        name = f"{Path(inspect.getfile(function)).stem}.{function.__qualname__}"
        self._kernel = kernel
        self._folder = Path(kernel.stats.cache_path)
        self._pattern = f"{name}-*.nb[ic]"
        self._seal = self._folder / f"{name}.sha256"
        self._sealed_compilations = 0

    def _checksum(self) -> bytes:
        files = sorted(self._folder.glob(self._pattern))
        return checksum_of(b"".join(file.read_bytes() for file in files))

    def remove_if_damaged(self) -> None:
        with suppress(OSError):
            if self._seal.read_bytes() == self._checksum():
                return
        for file in self._folder.glob(self._pattern):
            with suppress(OSError):
                file.unlink()

    def seal_if_new(self) -> None:
        compilations = self._kernel.stats.cache_misses.total()
        if compilations > self._sealed_compilations:
            self._sealed_compilations = compilations
            with suppress(OSError):
                self._seal.write_bytes(self._checksum())


class _Sealer(event.Listener):
    """Seals the new files whenever Numba has let go of its compiler's reentrant lock."""

    def __init__(self) -> None:
        self.kernels: list[_CachedFiles] = []
        self._depth = 0

    def on_start(self, _: event.Event) -> None:
        self._depth += 1

    def on_end(self, _: event.Event) -> None:
        self._depth = max(self._depth - 1, 0)
        if not self._depth:
            for files in self.kernels:
                files.seal_if_new()


_SEALER = _Sealer()
event.register("numba:compiler_lock", _SEALER)


def compiled(function: Callable, **options: Any) -> Any:
    """Compile a function with Numba, and cache it on disk if Numba has a folder to write to."""
    try:
        kernel = njit(cache=True, **options)(function)
    except RuntimeError:
        return njit(**options)(function)
    files = _CachedFiles(kernel, function)
    files.remove_if_damaged()
    _SEALER.kernels.append(files)
    return kernel
