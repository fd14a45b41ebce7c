"""A site's ledger on its own disk: what each study may cost, and every message that has left.

A part of a study is charged in full before any row is read for it. A request that comes again gets
the stored answer, which tells nothing new, and any other request in its place is refused. The
ledger also remembers how much of each round's noise has been drawn, so that a site which is started
again cannot be asked for more.

Within a study, training rows and held-out rows are different rows, so the larger of their costs
counts. The studies' costs add up.
"""

import secrets
import sqlite3
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from fl_dp.errors import FlDpError
from fl_dp.gate.private_sum import PrivateSum
from fl_dp.network.wire import RefusalError

_TABLES = """
CREATE TABLE secret (key BLOB NOT NULL);
CREATE TABLE charges (study, part, rows, epsilon, delta, split, terms,
    time DEFAULT CURRENT_TIMESTAMP, PRIMARY KEY (study, part));
CREATE TABLE messages (study, name, request, answer, PRIMARY KEY (study, name));
"""
_DRAWN = """
CREATE TABLE IF NOT EXISTS drawn (study, purpose, round, used, PRIMARY KEY (study, purpose, round))
"""
_ROUNDING = 1 + 1e-9


class Charge(NamedTuple):
    """What one part of a study costs one set of a site's rows."""

    study: str
    part: str
    rows: str
    epsilon: float
    delta: float
    split: str  # a digest of the table and of what decides its held-out rows
    terms: str  # a digest of all that the coordinator proposed


def start_ledger(path: Path) -> None:
    """Make an empty ledger with a new secret key. It never replaces a file."""
    try:
        path.touch(mode=0o600, exist_ok=False)
    except OSError as error:
        raise FlDpError(f"No new ledger was started: {error}") from error
    with closing(sqlite3.connect(path)) as base, base:
        base.executescript(_TABLES)
        base.execute("INSERT INTO secret VALUES (?)", [secrets.token_bytes(32)])


class Spending:
    """An open ledger."""

    def __init__(self, path: Path, epsilon: float, delta: float) -> None:
        """`epsilon` and `delta` are the most that all studies together may spend."""
        self.limits = epsilon, delta
        try:
            address = f"{path.resolve().as_uri()}?mode=rw"
            self._base = sqlite3.connect(address, uri=True, check_same_thread=False, timeout=600)
            self._base.execute("PRAGMA journal_mode=WAL")
            self._base.execute("PRAGMA synchronous=FULL")
            (self.key,) = self._base.execute("SELECT key FROM secret").fetchone()
            self._base.execute(_DRAWN)
        except sqlite3.Error as error:
            raise FlDpError(
                f"The ledger {path} cannot be read ({error}), so what has been spent is unknown. "
                "Restore it. Only for a table that was never used, start one with --new-ledger."
            ) from error

    def close(self) -> None:
        """Close the file."""
        self._base.close()

    def charges(self) -> pd.DataFrame:
        """Every charge that has been made, with its time, in order."""
        return pd.read_sql("SELECT * FROM charges ORDER BY rowid", self._base)

    def total(self, *further: Charge) -> tuple[float, float]:
        """The ε and δ that have been spent, with the `further` charges that have not been made."""
        made = map(Charge._make, self.charges()[list(Charge._fields)].itertuples(index=False))
        table = pd.DataFrame([*made, *further], columns=list(Charge._fields))
        table = table.drop_duplicates(["study", "part"])
        by_rows = table.groupby(["study", "rows"])[["epsilon", "delta"]].sum()
        epsilon, delta = by_rows.groupby("study").max().sum()
        return float(epsilon), float(delta)

    def check(self, *charges: Charge) -> None:
        """Refuse charges that pass the limits, or whose study began otherwise."""
        for new in charges:
            query = "SELECT part, split, terms FROM charges WHERE study = ?"
            for part, split, terms in self._base.execute(query, [new.study]).fetchall():
                if split != new.split or (part == new.part and terms != new.terms):
                    raise RefusalError(
                        "This study began on other terms, on another table, or with another "
                        "version of fl_dp."
                    )
        total = self.total(*charges)
        if not all(
            spent <= most * _ROUNDING for spent, most in zip(total, self.limits, strict=True)
        ):
            raise RefusalError(
                f"With this study it would have spent ε = {total[0]:.3g} and δ = {total[1]:.3g}. "
                f"Its limits are ε = {self.limits[0]:g} and δ = {self.limits[1]:g}."
            )

    def charge(self, charge: Charge) -> None:
        """Put a charge on the disk, unless it is there already."""
        with self._base as base:
            base.execute("BEGIN IMMEDIATE")  # a second process of the same site waits here
            query = "SELECT 1 FROM charges WHERE study = ? AND part = ? AND split = ? AND terms = ?"
            if not base.execute(query, [*charge[:2], *charge[-2:]]).fetchone():
                self.check(charge)
                columns = ", ".join(Charge._fields)
                base.execute(
                    f"INSERT INTO charges ({columns}) VALUES (?, ?, ?, ?, ?, ?, ?)", charge
                )

    def once(
        self, study: str, name: str, request: bytes, noise: PrivateSum, answer: Callable[[], bytes]
    ) -> bytes:
        """The answer to a named request, which is on the disk by now.

        `request` is a digest of the request and the terms. `answer` is called at most once for a
        name, and draws from `noise`, which is first told what earlier processes have drawn.
        """
        account = [study, noise.entry.purpose, noise.round]
        with self._base as base:
            base.execute("BEGIN IMMEDIATE")
            query = "SELECT request, answer FROM messages WHERE study = ? AND name = ?"
            if sent := base.execute(query, [study, name]).fetchone():
                if sent[0] != request:
                    raise RefusalError(f"It has answered {name} before, to another request.")
                return bytes(sent[1])
            query = "SELECT used FROM drawn WHERE study = ? AND purpose = ? AND round = ?"
            (used,) = base.execute(query, account).fetchone() or (0.0,)
            noise.used = max(noise.used, used)
            reply = answer()
            base.execute("REPLACE INTO drawn VALUES (?, ?, ?, ?)", [*account, noise.used])
            base.execute("INSERT INTO messages VALUES (?, ?, ?, ?)", [study, name, request, reply])
        return reply
