"""A store's key. It lies beside the store, and whoever only reads the runs does not have it."""

import hmac
import json
import os
import secrets
from functools import partial

from filelock import FileLock

from fl_dp.tracking.store import Store

KEY_FILE = ".fl_dp.key"


def keyed(store: Store, *parts: object) -> bytes:
    """32 bytes that follow from the parts, and that nobody can work out without the key."""
    return hmac.digest(_key(store), json.dumps(parts, sort_keys=True).encode(), "sha256")


def _key(store: Store) -> bytes:
    file = store.home / KEY_FILE
    with store.reachable():
        if not file.exists():
            store.state.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(store.state.parent / "creation.lock"):
                if not file.exists():
                    draft = file.with_suffix(".draft")
                    with open(draft, "w", opener=partial(os.open, mode=0o600)) as private:
                        private.write(secrets.token_hex(32))
                    draft.replace(file)
        return file.read_bytes().strip()
