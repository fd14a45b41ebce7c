"""What a site's machine remembers outside its ledger, so that a new or an older one is noticed.

It knows which ledger belongs to which table, and how far each ledger has come. The files lie in the
user's folder for state, and hold no row and no key.
"""

import hashlib
import json
from pathlib import Path
from typing import Any, NamedTuple

from platformdirs import user_state_path

from fl_dp.errors import StoppedError


class Progress(NamedTuple):
    """How far a ledger has come. None of these ever falls."""

    messages: int = 0
    epsilon: float = 0.0
    delta: float = 0.0
    studies: tuple[str, ...] = ()  # that have been charged for


def progress_of(ledger_key: bytes) -> Progress:
    """The furthest that the ledger with this key has been seen to come on this machine."""
    messages, epsilon, delta, studies = _read(_file("progress", ledger_key)) or Progress()
    return Progress(messages, epsilon, delta, tuple(studies))


def remember_progress(ledger_key: bytes, progress: Progress) -> None:
    """Note how far a ledger has come."""
    _write(_file("progress", ledger_key), progress)


def ledger_of(table: Path) -> Path | None:
    """The ledger that was last used for this file, or for a file with the same content."""
    paths = (_read(file) for file in _files_of_table(table))
    return next((Path(path) for path in paths if path), None)


def remember_ledger(table: Path, ledger: Path) -> None:
    """Note that a table's spending is kept in this ledger."""
    for file in _files_of_table(table):
        _write(file, str(ledger.resolve()))


def _files_of_table(table: Path) -> list[Path]:
    """A table is known by its path, so that it may be edited, and by its content, if it moves."""
    with table.open("rb") as content:
        digest = hashlib.file_digest(content, "sha256").digest()
    return [_file("path", bytes(table.resolve())), _file("content", digest)]


def _file(kind: str, name: bytes) -> Path:
    return user_state_path("fl_dp") / "sites" / f"{kind}-{hashlib.sha256(name).hexdigest()}.json"


def _read(file: Path) -> Any:
    """A file's content, or None if it is missing or was cut short by a crash."""
    try:
        return json.loads(file.read_bytes())
    except (FileNotFoundError, ValueError):
        return None


def _write(file: Path, content: object) -> None:
    try:
        file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        draft = file.with_suffix(".draft")
        draft.write_text(json.dumps(content), encoding="utf-8")
        draft.replace(file)
    except OSError as error:
        raise StoppedError(
            f"A site keeps a few small files in {file.parent}, and cannot write there: {error}. "
            "Free some space, or set XDG_STATE_HOME to a folder of its own."
        ) from error
