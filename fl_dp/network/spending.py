"""A site's ledger on its own disk: what each study may cost, and every message that has left.

A part of a study is charged in full before its first message leaves. A request that comes again
gets the stored answer, which tells nothing new, and any other request in its place is refused.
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
from fl_dp.network.wire import RefusalError

_TABLES = """
CREATE TABLE secret (key BLOB NOT NULL);
CREATE TABLE charges (study, part, rows, epsilon, delta, split, terms,
    time DEFAULT CURRENT_TIMESTAMP, PRIMARY KEY (study, part));
CREATE TABLE messages (study, name, request, answer, PRIMARY KEY (study, name));
"""
_ROUNDING = 1 + 1e-9


class Charge(NamedTuple):
    study: str
    part: str
    rows: str
    epsilon: float
    delta: float
    split: str  # a digest of the table and of what decides its held-out rows
    terms: str  # and one of all that the coordinator proposed


def start_ledger(path: Path) -> None:
    try:
        path.touch(mode=0o600, exist_ok=False)
    except OSError as error:
        raise FlDpError(f"No new ledger was started: {error}") from error
    with closing(sqlite3.connect(path)) as base, base:
        base.executescript(_TABLES)
        base.execute("INSERT INTO secret VALUES (?)", [secrets.token_bytes(32)])


class Spending:
    def __init__(self, path: Path, epsilon: float, delta: float) -> None:
        """`epsilon` and `delta` are the most that all studies together may spend."""
        self.limits = epsilon, delta
        try:
            address = f"{path.resolve().as_uri()}?mode=rw"
            self._base = sqlite3.connect(address, uri=True, check_same_thread=False, timeout=600)
            self._base.execute("PRAGMA journal_mode=WAL")
            self._base.execute("PRAGMA synchronous=FULL")
            (self.key,) = self._base.execute("SELECT key FROM secret").fetchone()
        except sqlite3.Error as error:
            raise FlDpError(
                f"The ledger {path} cannot be read ({error}), so what has been spent is unknown. "
                "Restore it. Only for a table that was never used, start one with --new-ledger."
            ) from error

    def close(self) -> None:
        self._base.close()

    def charges(self) -> pd.DataFrame:
        return pd.read_sql("SELECT * FROM charges ORDER BY rowid", self._base)

    def total(self, *further: Charge) -> tuple[float, float]:
        """ε and δ, with these charges too unless they have been made."""
        made = map(Charge._make, self.charges()[list(Charge._fields)].itertuples(index=False))
        table = pd.DataFrame([*made, *further], columns=list(Charge._fields))
        table = table.drop_duplicates(["study", "part"])
        by_rows = table.groupby(["study", "rows"])[["epsilon", "delta"]].sum()
        epsilon, delta = by_rows.groupby("study").max().sum()
        return float(epsilon), float(delta)

    def check(self, *charges: Charge) -> None:
        for new in charges:
            query = "SELECT part, split, terms FROM charges WHERE study = ?"
            for part, split, terms in self._base.execute(query, [new.study]).fetchall():
                if split != new.split or (part == new.part and terms != new.terms):
                    raise RefusalError("This study began on other terms, or on another table.")
        total = self.total(*charges)
        if not all(own <= most * _ROUNDING for own, most in zip(total, self.limits, strict=True)):
            raise RefusalError(
                f"With this study it would have spent ε = {total[0]:.3g} and δ = {total[1]:.3g}. "
                f"Its limits are ε = {self.limits[0]:g} and δ = {self.limits[1]:g}."
            )

    def once(self, charge: Charge, name: str, request: bytes, answer: Callable[[], bytes]) -> bytes:
        """The answer, which is on the disk by now. `request` is a digest, with the terms."""
        base, key = self._base, [charge.study, name]
        with base:
            base.execute("BEGIN IMMEDIATE")  # a second process of the same site waits here
            query = "SELECT request, answer FROM messages WHERE study = ? AND name = ?"
            if sent := base.execute(query, key).fetchone():
                if sent[0] != request:
                    raise RefusalError(f"It has answered {name} before, to another request.")
                return bytes(sent[1])
            query = "SELECT 1 FROM charges WHERE study = ? AND part = ? AND split = ? AND terms = ?"
            if not base.execute(query, [*charge[:2], *charge[-2:]]).fetchone():
                self.check(charge)
                columns = ", ".join(Charge._fields)
                base.execute(
                    f"INSERT INTO charges ({columns}) VALUES (?, ?, ?, ?, ?, ?, ?)", charge
                )
            base.execute(
                "INSERT INTO messages VALUES (?, ?, ?, ?)", [*key, request, new := answer()]
            )
        return new
