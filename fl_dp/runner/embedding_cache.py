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

_IN_A_FILE = 512  # rows; an interrupted encoding loses at most so many


def content_keys(encoder: dict[str, Any], items: Sequence[Any]) -> list[str]:
    """A digest of each text, array or image file."""

    def content(item: Any) -> bytes:
        if not isinstance(item, str):
            return repr(item.shape).encode() + item.tobytes()
        return Path(item).read_bytes() if item and encoder["kind"] == "image" else item.encode()

    return [hashlib.sha256(content(item)).hexdigest()[:32] for item in items]


def cached_vectors(
    store: Store, encoder: dict[str, Any], items: Sequence[Any], keys: list[str], name: str
) -> np.ndarray:
    root = store.state.parent.with_name("embeddings")
    folder = root / digest({key: value for key, value in encoder.items() if key != "folder"})
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder.mkdir(mode=0o700, exist_ok=True)
    with FileLock(folder / "lock", mode=0o600):
        known: dict[str, np.ndarray] = {}
        for file in folder.glob("*.npz"):
            with np.load(file) as saved:
                known.update(zip(saved["keys"].tolist(), saved["vectors"], strict=True))
        # Texts of like length waste the least on padding.
        new = {key: item for key, item in zip(keys, items, strict=True) if key not in known}
        order = sorted(new, key=lambda key: len(new[key]))
        chunks = [order[first : first + _IN_A_FILE] for first in range(0, len(order), _IN_A_FILE)]
        for some in tracked(chunks, f"Encoding {len(new):,} rows of {name}"):
            vectors = vectors_of(encoder, [new[key] for key in some], name)
            with private_file(folder / f"{digest(some)}.npz") as private:
                np.savez(private, keys=np.array(some), vectors=vectors)
            known.update(zip(some, vectors, strict=True))
    return np.stack([known[key] for key in keys])
