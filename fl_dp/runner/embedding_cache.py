"""Pretrained encoders' vectors, kept by content so that each text or image is encoded once.

They are private data, so they lie with the store, and only its owner can read them.
"""

import hashlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from fl_dp.data.encoding.embedding import is_same_probe
from fl_dp.data.encoding.encoders import encode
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
        if item and encoder["kind"] == "image":
            with suppress(OSError):  # the encoder reports a file that is empty or cannot be read
                return Path(item).read_bytes() or item.encode()
        return item.encode(errors="surrogatepass")

    return [hashlib.sha256(content(item)).hexdigest()[:32] for item in items]


def cached_vectors(
    store: Store,
    encoder: dict[str, Any],
    probe: np.ndarray,
    items: Mapping[str, Any],
    name: str,
    unreadable: list[str] | None,
) -> dict[str, np.ndarray]:
    """Return the vector of each of the `items`, which are given by their `content_keys`.

    Only those are encoded that the cache lacks, or has from a time when the encoder gave another
    `probe`. `name` is their column's, for messages, and `unreadable` is as in `encode`.
    """
    root = store.state.parent.with_name("embeddings")
    folder = root / digest({key: value for key, value in encoder.items() if key != "folder"})
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder.mkdir(mode=0o700, exist_ok=True)
    with FileLock(folder / "lock", mode=0o600):
        by_key: dict[str, np.ndarray] = {}
        for file in folder.glob("*.npz"):
            with np.load(file) as saved:
                if is_same_probe(saved["probe"], probe):
                    by_key.update(zip(saved["keys"].tolist(), saved["vectors"], strict=True))
        # Texts of like length waste the least on padding.
        new = sorted((key for key in items if key not in by_key), key=lambda key: len(items[key]))
        starts = range(0, len(new), _ROWS_IN_A_FILE)
        chunks = [new[start : start + _ROWS_IN_A_FILE] for start in starts]
        for chunk in tracked(chunks, f"Encoding {len(new):,} rows of {name}"):
            vectors = np.asarray(encode(encoder, [items[key] for key in chunk], unreadable))
            by_key.update(zip(chunk, vectors, strict=True))
            # An unreadable image is not kept, so that every run reports it.
            kept = vectors.any(axis=1) | np.array([len(items[key]) == 0 for key in chunk])
            with private_file(folder / f"{digest(chunk)}.npz") as private:
                np.savez(private, keys=np.array(chunk)[kept], vectors=vectors[kept], probe=probe)
    return by_key
