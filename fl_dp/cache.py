"""The folder for what can be fetched or worked out again.

What is kept has a checksum, since damage can leave a file readable and wrong.
"""

import hashlib
import inspect
import json
import os
import secrets
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path


def cache_folder() -> Path:
    """Return the folder that FL_DP_CACHE names, or else the user's usual place for caches."""
    return Path(os.environ.get("FL_DP_CACHE") or user_cache_path("fl_dp"))


def _checksum(content: bytes) -> bytes:
    return hashlib.sha256(content).hexdigest().encode()


def recall(name: str) -> bytes | None:
    """Return what was kept under this name, or None if its file is missing or damaged."""
    with suppress(OSError):
        checksum, _, content = (cache_folder() / name).read_bytes().partition(b"\n")
        if checksum == _checksum(content):
            return content
    return None


def keep(name: str, content: bytes) -> None:
    """Store bytes under a name, whole or not at all. A cache that cannot be written is no error."""
    file = cache_folder() / name
    draft = file.with_name(f"{file.name}.{secrets.token_hex(8)}")
    with suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_bytes(_checksum(content) + b"\n" + content)
            draft.replace(file)
        finally:
            draft.unlink(missing_ok=True)


def remembered(name: str, compute: Callable[[], Any]) -> Any:
    """Return the value kept under this name, or else compute and keep it. JSON must hold it."""
    if kept := recall(name):
        return json.loads(kept)
    value = compute()
    keep(name, json.dumps(value).encode())
    return value


def compiled(function: Callable, **options: Any) -> Any:
    """Compile a function with Numba, and cache it on disk if Numba has a folder to write to."""
    from numba import njit

    try:
        kernel = njit(cache=True, **options)(function)
    except RuntimeError:
        return njit(**options)(function)
    folder = Path(kernel.stats.cache_path)
    load_or_compile = kernel.compile
    name = f"{Path(inspect.getfile(function)).stem}.{function.__qualname__}"
    seal = folder / f"{name}.sha256"
    pattern = f"{name}-*.nb[ic]"

    def checksum() -> bytes:
        return _checksum(b"".join(file.read_bytes() for file in sorted(folder.glob(pattern))))

    def checked(signature: Any) -> Any:
        """Delete damaged files first. Numba would raise on one, or run its machine code."""
        intact = False
        with suppress(OSError):
            intact = seal.read_bytes() == checksum()
        if not intact:
            for file in folder.glob(pattern):
                with suppress(OSError):
                    file.unlink()
        misses = kernel.stats.cache_misses.total()
        result = load_or_compile(signature)
        if kernel.stats.cache_misses.total() > misses:
            with suppress(OSError):
                seal.write_bytes(checksum())
        return result

    kernel.compile = checked
    return kernel
