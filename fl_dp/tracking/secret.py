"""A store's key. It lies beside the store, and whoever only reads the runs does not have it."""

import hmac
import json
import os
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock

from fl_dp.errors import FlDpError
from fl_dp.tracking.store import Store

KEY_FILE = ".fl_dp.key"


def keyed(store: Store, *parts: object) -> bytes:
    """Return 32 bytes that follow from the parts, and that nobody can work out without the key."""
    return hmac.digest(_key(store), json.dumps(parts, sort_keys=True).encode(), "sha256")


def _key(store: Store) -> bytes:
    """Read the store's key, which is made on first use."""
    file = store.home / KEY_FILE
    with store.reachable():
        if not file.exists():
            store.state.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(store.state.parent / "creation.lock"):
                if not file.exists():
                    with private_file(file) as private:
                        private.write(secrets.token_hex(32).encode())
        key = file.read_bytes().strip()
    if not re.fullmatch(b"[0-9a-f]{64}", key):
        raise FlDpError(
            f"{file} is damaged: a key is 64 hexadecimal digits. Restore it from a copy, or delete "
            "it to get a new one. With a new key, finished jobs on your own tables run again, and "
            "with seed=null they and a private schema spend their budget a second time."
        )
    return key


def draft_of(path: Path) -> Path:
    """Return the file that `private_file` writes first, and leaves if its process is killed."""
    return path.with_suffix(".draft")


@contextmanager
def private_file(path: Path) -> Iterator[BinaryIO]:
    """Write a file that only its owner can read, whole and durably or not at all.

    The caller holds a lock, since the draft's name is fixed.
    """
    draft = draft_of(path)
    is_new = not path.exists()
    draft.unlink(missing_ok=True)  # it would keep its permissions
    try:
        with open(draft, "xb", opener=partial(os.open, mode=0o600)) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    if is_new:
        _sync_names(path.parent)


def _sync_names(folder: Path) -> None:
    """Write a folder's list of files to the disk, so that a new file outlasts a power cut."""
    with suppress(OSError):  # Windows and some network file systems cannot sync a folder
        handle = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)
