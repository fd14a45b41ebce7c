"""The folder for what can be fetched or worked out again.

What is kept has a checksum, since damage can leave a file readable and wrong.
"""

import hashlib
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


def checksum_of(content: bytes) -> bytes:
    """Return the digest by which damage to these bytes is noticed."""
    return hashlib.sha256(content).hexdigest().encode()


def recall(name: str) -> bytes | None:
    """Return what was kept under this name, or None if its file is missing or damaged."""
    with suppress(OSError):
        checksum, _, content = (cache_folder() / name).read_bytes().partition(b"\n")
        if checksum == checksum_of(content):
            return content
    return None


def keep(name: str, content: bytes) -> None:
    """Store bytes under a name, whole or not at all. A cache that cannot be written is no error."""
    file = cache_folder() / name
    draft = file.with_name(f"{file.name}.{secrets.token_hex(8)}")
    with suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_bytes(checksum_of(content) + b"\n" + content)
            draft.replace(file)
        finally:
            draft.unlink(missing_ok=True)


def remembered(name: str, compute: Callable[[], Any]) -> Any:
    """Return the value kept under this name, or else compute it, and keep it if JSON can hold it.

    A tuple that was kept comes back as a list.
    """
    if kept := recall(name):
        return json.loads(kept)
    value = compute()
    if _fits_json(value):
        keep(name, json.dumps(value).encode())
    return value


def _fits_json(value: Any) -> bool:
    """Whether JSON can hold a value. It would silently turn a key such as 10 into a string."""
    if isinstance(value, dict):
        return all(isinstance(key, str) and _fits_json(item) for key, item in value.items())
    if isinstance(value, list | tuple):
        return all(map(_fits_json, value))
    return value is None or isinstance(value, str | int | float)
