"""The estimates of a schema that were drawn for a release, which then stopped before training.

They leave no run, and yet their author has seen them. Each is an empty file beside the store's
checkpoints, named by keyed digests of its table and of its noise.
"""

from pathlib import Path

from fl_dp.tracking.secret import keyed
from fl_dp.tracking.store import Store


def _folder(store: Store) -> Path:
    return store.state.parent / "attempts"


def set_stopped(store: Store, fingerprint: str, noise: object, stopped: bool) -> int:
    """Note whether the estimate with this noise came to nothing, and count the table's that did.

    `fingerprint` is the table's plain one.
    """
    table = keyed(store, fingerprint).hex()[:16]
    file = _folder(store) / f"{table}-{keyed(store, 'attempt', noise).hex()[:16]}"
    with store.reachable():
        if stopped:
            file.parent.mkdir(parents=True, exist_ok=True)
            file.touch()
        else:
            file.unlink(missing_ok=True)
    return stopped_attempts(store, table)


def stopped_attempts(store: Store, stored_fingerprint: str) -> int:
    """Count the estimates that came to nothing, for a table as a run's tag names it."""
    return len(list(_folder(store).glob(f"{stored_fingerprint.rpartition('-')[2]}-*")))
