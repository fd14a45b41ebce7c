"""Pretrained encoders' vectors, kept by content so that each text or image is encoded once.

They are private data, so they lie with the store, and only its owner can read them.
"""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from fl_dp.data.encoding.embedding import vectors_of
from fl_dp.identity import digest
from fl_dp.runner.display import tracked
from fl_dp.tracking.secret import private_file
from fl_dp.tracking.store import Store

_ROWS_IN_A_FILE = 512  # an interrupted encoding loses at most this many


def content_keys(encoder: dict[str, Any], items: Sequence[Any]) -> list[str]:
    """Return a digest of each text, array or image file."""

    def content(item: Any) -> bytes:
        if not isinstance(item, str):
            return repr(item.shape).encode() + item.tobytes()
        return Path(item).read_bytes() if item and encoder["kind"] == "image" else item.encode()

    return [hashlib.sha256(content(item)).hexdigest()[:32] for item in items]


def cached_vectors(
    store: Store, encoder: dict[str, Any], items: Sequence[Any], keys: list[str], name: str
) -> np.ndarray:
    """Return a vector for each item, and encode only those whose key the cache lacks.

    `keys` are the items' `content_keys`, and `name` is their column's, for messages.
    """
    root = store.state.parent.with_name("embeddings")
    folder = root / digest({key: value for key, value in encoder.items() if key != "folder"})
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder.mkdir(mode=0o700, exist_ok=True)
    with FileLock(folder / "lock", mode=0o600):
        by_key: dict[str, np.ndarray] = {}
        for file in folder.glob("*.npz"):
            with np.load(file) as saved:
                by_key.update(zip(saved["keys"].tolist(), saved["vectors"], strict=True))
        new = {key: item for key, item in zip(keys, items, strict=True) if key not in by_key}
        # Texts of like length waste the least on padding.
        order = sorted(new, key=lambda key: len(new[key]))
        starts = range(0, len(order), _ROWS_IN_A_FILE)
        chunks = [order[start : start + _ROWS_IN_A_FILE] for start in starts]
        for chunk in tracked(chunks, f"Encoding {len(new):,} rows of {name}"):
            vectors = vectors_of(encoder, [new[key] for key in chunk], name)
            with private_file(folder / f"{digest(chunk)}.npz") as private:
                np.savez(private, keys=np.array(chunk), vectors=vectors)
            by_key.update(zip(chunk, vectors, strict=True))
    return np.stack([by_key[key] for key in keys])
