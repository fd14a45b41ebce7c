"""The SQLite file of a site's ledger: its tables, and transactions that leave it whole.

It has no write-ahead log, so after each transaction the one file holds everything, and a plain copy
of it is a true backup.
"""

import secrets
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from fl_dp.errors import FlDpError, StoppedError

FINISHED = "The coordinator said that the study has finished."  # comes last within its second

# A new ledger starts in format 1, and is upgraded like any other when it is first opened. SQLite's
# `user_version` is one less than the format.
_FIRST_TABLES = """
CREATE TABLE secret (key BLOB NOT NULL);
CREATE TABLE charges (study, part, rows, epsilon, delta, split, terms,
    time DEFAULT CURRENT_TIMESTAMP, PRIMARY KEY (study, part));
CREATE TABLE messages (study, name, request, answer, PRIMARY KEY (study, name));
"""
_TO_FORMAT_2 = (
    "ALTER TABLE messages ADD query",
    "ALTER TABLE messages ADD round",
    "ALTER TABLE messages ADD bytes",
    "ALTER TABLE messages ADD time",
    "UPDATE messages SET query = substr(name, 1, instr(name, ' ') - 1), bytes = length(answer), "
    "round = CAST(substr(name, instr(name, ' ')) AS INTEGER)",
    "CREATE INDEX kept_answers ON messages (study, round) WHERE answer IS NOT NULL",
    "CREATE TABLE drawn (study, purpose, round, used, PRIMARY KEY (study, purpose, round))",
    "CREATE TABLE approvals (settings, reading, study, ended DEFAULT 0)",
    "CREATE TABLE events (study, event, time DEFAULT CURRENT_TIMESTAMP)",
    "PRAGMA user_version = 1",
)


def start_ledger(path: Path) -> None:
    """Make an empty ledger with a new secret key. It never replaces a file."""
    try:
        path.touch(mode=0o600, exist_ok=False)
    except OSError as error:
        raise FlDpError(f"No new ledger was started: {error}") from error
    with closing(sqlite3.connect(path)) as base, base:
        base.executescript(_FIRST_TABLES)
        base.execute("INSERT INTO secret VALUES (?)", [secrets.token_bytes(32)])


class LedgerFile:
    """An open ledger, in the latest format. Several processes may have it open at once."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            address = f"{path.resolve().as_uri()}?mode=rw"
            self.base = sqlite3.connect(
                address, uri=True, isolation_level=None, check_same_thread=False, timeout=600
            )
            (self.key,) = self.base.execute("SELECT key FROM secret").fetchone()
            self.base.execute("PRAGMA journal_mode=TRUNCATE")  # which takes in any earlier log
            self.base.execute("PRAGMA synchronous=FULL")
        except sqlite3.Error as error:
            raise FlDpError(
                f"The ledger {path} cannot be read ({error}), so what has been spent is unknown. "
                "Restore it. Only for a table that was never used, start one with --new-ledger."
            ) from error
        with self.transaction() as base:
            (version,) = base.execute("PRAGMA user_version").fetchone()
            if version > 1:
                raise FlDpError(f"The ledger {path} is from a later fl_dp. Upgrade to open it.")
            for statement in () if version else _TO_FORMAT_2:
                base.execute(statement)

    def close(self) -> None:
        """Close the file."""
        self.base.close()

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        """All that is done within is on the disk afterwards, or none of it is."""
        try:
            with self.base:
                self.base.execute("BEGIN IMMEDIATE")  # another process of the same site waits here
                yield self.base
        except sqlite3.Error as error:
            raise StoppedError(
                f"The ledger {self.path} cannot be written ({error}), so nothing more was sent. "
                "Free some space or mend the disk, and start the site again."
            ) from error

    def note(self, study: str | None, event: str) -> None:
        """Add a line to the site's log, unless it repeats the last one."""
        with self.transaction() as base:
            last = base.execute("SELECT study, event FROM events ORDER BY rowid DESC").fetchone()
            if last != (study, event):
                base.execute("INSERT INTO events (study, event) VALUES (?, ?)", [study, event])

    def log(self) -> list[tuple[str, str, str]]:
        """The time in UTC, the study and a sentence for all that happened, in order.

        The answers to one query within one study make one line.
        """
        query = """
        SELECT time, study, event FROM (
            SELECT time, study, event, CASE event WHEN ? THEN 3 ELSE 0 END AS kind, rowid AS place
            FROM events
            UNION ALL
            SELECT time, study,
                printf('Charged ε = %.3g and δ = %.3g for %s.', epsilon, delta, part), 1, rowid
            FROM charges
            UNION ALL
            SELECT min(time), study,
                printf('Was asked for "%s" %,d time(s) in rounds %d to %d, and sent %,d bytes%s.',
                    query, count(*), min(round), max(round), sum(bytes),
                    coalesce(', the last at ' || max(time), '')),
                2, min(rowid)
            FROM messages GROUP BY study, query
        ) ORDER BY time, kind, place
        """
        lines = self.base.execute(query, [FINISHED])
        return [(time or "", study or "", text) for time, study, text in lines]
