"""Where a job's checkpoint lies, and how its file is read."""

import json
from io import BytesIO
from pathlib import Path
from zipfile import ZipFile

import numpy as np

from fl_dp.tracking.store import Store


def checkpoint_file(store: Store, job: str) -> Path:
    """Return the path of the checkpoint of the job with this id, whether or not it exists."""
    return store.state / f"{job}.npz"


def intact_arrays(path: Path) -> dict[str, np.ndarray]:
    """Read the arrays of an .npz file. There are none if the file is missing or damaged."""
    if not path.exists():
        return {}
    content = path.read_bytes()
    try:
        if ZipFile(BytesIO(content)).testzip() is None:
            return dict(np.load(BytesIO(content)))
    except MemoryError:
        raise
    except Exception:  # zipfile and its decompressors raise many kinds for bad bytes
        pass
    return {}


def saved_attempt(store: Store, job: str) -> str | None:
    """Return the attempt that a job's checkpoint belongs to, or None without an intact one."""
    header = intact_arrays(checkpoint_file(store, job)).get("header")
    return None if header is None else json.loads(header.tobytes())["attempt"]
