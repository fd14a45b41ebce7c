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
    return Path(os.environ.get("FL_DP_CACHE") or user_cache_path("fl_dp"))


def _checksum(content: bytes) -> bytes:
    return hashlib.sha256(content).hexdigest().encode()


def recall(name: str) -> bytes | None:
    """What `keep` was given, or None if its file is missing or damaged."""
    with suppress(OSError):
        checksum, _, content = (cache_folder() / name).read_bytes().partition(b"\n")
        if checksum == _checksum(content):
            return content
    return None


def keep(name: str, content: bytes) -> None:
    """Replace the file whole. Where the cache cannot be written, nothing is kept."""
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
    """A value that JSON can hold, which is worked out only if the cache lacks it."""
    if kept := recall(name):
        return json.loads(kept)
    keep(name, json.dumps(value := compute()).encode())
    return value


def compiled(function: Callable, **options: Any) -> Any:
    """By Numba, and kept on disk where that has a folder that it can write to."""
    from numba import njit

    try:
        kernel = njit(cache=True, **options)(function)
    except RuntimeError:
        return njit(**options)(function)
    folder, load_or_compile = Path(kernel.stats.cache_path), kernel.compile
    name = f"{Path(inspect.getfile(function)).stem}.{function.__qualname__}"
    seal, pattern = folder / f"{name}.sha256", f"{name}-*.nb[ic]"

    def checksum() -> bytes:
        return _checksum(b"".join(file.read_bytes() for file in sorted(folder.glob(pattern))))

    def checked(signature: Any) -> Any:
        """Numba would raise on a damaged file, or run the machine code in it."""
        intact = False
        with suppress(OSError):
            intact = seal.read_bytes() == checksum()
        if not intact:
            for file in folder.glob(pattern):
                with suppress(OSError):
                    file.unlink()
        misses, result = kernel.stats.cache_misses.total(), load_or_compile(signature)
        if kernel.stats.cache_misses.total() > misses:
            with suppress(OSError):
                seal.write_bytes(checksum())
        return result

    kernel.compile = checked
    return kernel
