"""The folder for what can be fetched or worked out again."""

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


def remembered(name: str, compute: Callable[[], Any]) -> Any:
    """A value that JSON can hold. It is worked out again if its file cannot be read."""
    file = cache_folder() / name
    with suppress(OSError, ValueError, KeyError, TypeError):
        return json.loads(file.read_text())["value"]
    value, draft = compute(), file.with_name(f"{file.name}.{secrets.token_hex(8)}")
    with suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_text(json.dumps({"value": value}))
            draft.replace(file)
        finally:
            draft.unlink(missing_ok=True)
    return value


def compiled(function: Callable, **options: Any) -> Any:
    """By Numba, and kept on disk where that has a folder that it can write to."""
    from numba import njit

    try:
        return njit(cache=True, **options)(function)
    except RuntimeError:
        return njit(**options)(function)
