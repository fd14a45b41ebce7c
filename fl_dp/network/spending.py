"""What a site has spent: each study's charges, and every message that has left.

A part of a study is charged in full before any row is read for it. A request that comes again gets
the stored answer, which tells nothing new, and any other request in its place is refused. The
ledger also remembers how much of each round's noise has been drawn, so that a site which is started
again cannot be asked for more.

Within a study, training rows and held-out rows are different rows, so the larger of their costs
counts. The studies' costs add up.
"""

import secrets
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import pandas as pd

from fl_dp.errors import FlDpError
from fl_dp.gate.private_sum import PrivateSum
from fl_dp.network.ledger_file import LedgerFile
from fl_dp.network.machine_memory import Progress, progress_of, remember_progress
from fl_dp.network.wire import RefusalError, Request

_ROUNDING = 1 + 1e-9
_TO_GO_ON = "Put its latest ledger back. If that is lost, run `site FILE --restored`."


class Charge(NamedTuple):
    """What one part of a study costs one set of a site's rows."""

    study: str
    part: str
    rows: str
    epsilon: float
    delta: float
    split: str  # a digest of the table and of what decides its held-out rows
    terms: str  # the SHA-256 of all that the coordinator proposed


_COLUMNS = ", ".join(Charge._fields)


class Spending:
    """The charges and the messages in an open ledger."""

    def __init__(self, ledger: LedgerFile, epsilon: float, delta: float) -> None:
        """`epsilon` and `delta` are the most that all studies together may spend."""
        self.ledger, self.limits = ledger, (epsilon, delta)

    def charges(self) -> pd.DataFrame:
        """Every charge that has been made, with its time, in order."""
        return pd.read_sql("SELECT * FROM charges ORDER BY rowid", self.ledger.base)

    def total(self, *further: Charge) -> tuple[float, float]:
        """The ε and δ that have been spent, with the `further` charges that have not been made."""
        by_part = {(charge.study, charge.part): charge for charge in (*further, *self._made())}
        by_rows: dict[str, dict[str, list[Charge]]] = defaultdict(lambda: defaultdict(list))
        for charge in by_part.values():
            by_rows[charge.study][charge.rows].append(charge)
        studies = [list(of_study.values()) for of_study in by_rows.values()]
        epsilon = sum(max(sum(c.epsilon for c in rows) for rows in study) for study in studies)
        delta = sum(max(sum(c.delta for c in rows) for rows in study) for study in studies)
        return float(epsilon), float(delta)

    def check(self, *charges: Charge) -> None:
        """Refuse charges that pass the limits, or whose study began otherwise."""
        for made in self._made():
            for new in charges:
                if new.study != made.study:
                    continue
                if new.split != made.split:
                    raise RefusalError(
                        "This study began on another table, or with another version of fl_dp. It "
                        "can go on only if the table is put back as it was, and approved again."
                    )
                if new.part == made.part and new != made:
                    raise RefusalError("This study began on other terms.")
        total = self.total(*charges)
        if any(spent > most * _ROUNDING for spent, most in zip(total, self.limits, strict=True)):
            raise RefusalError(
                f"With this study it would have spent ε = {total[0]:.3g} and δ = {total[1]:.3g}. "
                f"Its limits are ε = {self.limits[0]:g} and δ = {self.limits[1]:g}."
            )

    def has(self, charge: Charge) -> bool:
        """Whether this very charge has been made."""
        return charge in self._made()

    def charge(self, charge: Charge) -> None:
        """Put a charge on the disk, unless it is there already."""
        if self.has(charge):
            return
        with self.ledger.transaction():
            self.require_latest()
            self.check(charge)
            self._insert(charge)
        self._remember()

    def once(
        self,
        study: str,
        request: Request,
        digest: bytes,
        noise: PrivateSum,
        answer: Callable[[], bytes],
    ) -> bytes:
        """The answer to a request, which is on the disk by now.

        `digest` covers the whole request and the terms. `answer` is called at most once for a
        query, round and step. It draws from `noise`, which is first told what has been drawn.
        """
        account = [study, noise.entry.purpose, noise.round]
        with self.ledger.transaction() as base:
            query = "SELECT request, answer FROM messages WHERE study = ? AND name = ?"
            if sent := base.execute(query, [study, request.name]).fetchone():
                if sent[0] != digest:
                    raise RefusalError(
                        f"It has answered {request.name} before, to another request."
                    )
                if sent[1] is None:
                    raise RefusalError(
                        f"It no longer has its answer to {request.name}, since the coordinator "
                        "said that it had saved that round. Restore the coordinator's checkpoint."
                    )
                return bytes(sent[1])
            progress = self.require_latest()
            self._require_no_gap(study, request)
            query = "SELECT used FROM drawn WHERE study = ? AND purpose = ? AND round = ?"
            (used,) = base.execute(query, account).fetchone() or (0.0,)
            noise.used = max(noise.used, used)
            reply = answer()
            base.execute("REPLACE INTO drawn VALUES (?, ?, ?, ?)", [*account, noise.used])
            row = study, request.name, digest, reply, request.query, request.round, len(reply)
            insert = "INSERT INTO messages VALUES (?, ?, ?, ?, ?, ?, ?, CURRENT_TIMESTAMP)"
            messages = base.execute(insert, row).lastrowid or 0
        remember_progress(self.ledger.key, progress._replace(messages=messages))
        return reply

    def answered(self, study: str) -> int:
        """How many of a study's requests the site has answered."""
        query = "SELECT count(*) FROM messages WHERE study = ?"
        return int(self.ledger.base.execute(query, [study]).fetchone()[0])

    def forget_answers(self, study: str, first_round: int, last_round: int) -> None:
        """Drop the answers of rounds that the coordinator has saved, and keep that they left."""
        with self.ledger.transaction() as base:
            base.execute(
                "UPDATE messages SET answer = NULL "
                "WHERE study = ? AND round BETWEEN ? AND ? AND answer IS NOT NULL",
                [study, first_round, last_round],
            )

    def is_behind(self, seen: Progress | None = None) -> bool:
        """Whether this machine has seen the ledger further on than it is."""
        seen = seen or progress_of(self.ledger.key)
        lacks_studies = not {charge.study for charge in self._made()} >= set(seen.studies)
        lacks_charges = seen.epsilon > self.total()[0] * _ROUNDING
        return lacks_studies or lacks_charges or seen.messages > self._messages()

    def require_latest(self) -> Progress:
        """Return how far this machine has seen the ledger come, and stop if it is behind that."""
        if self.is_behind(seen := progress_of(self.ledger.key)):
            raise FlDpError(
                f"The ledger {self.ledger.path} is an older copy. It has {self._messages():,} "
                f"messages and ε = {self.total()[0]:.3g}, and this site has sent {seen.messages:,} "
                f"and spent {seen.epsilon:.3g}. {_TO_GO_ON}"
            )
        return seen

    def studies_begun(self) -> set[str]:
        """Every study that the ledger, or a later copy of it, has been charged for."""
        return {*progress_of(self.ledger.key).studies, *(charge.study for charge in self._made())}

    def accept_restored(self, least_epsilon: float, least_delta: float) -> None:
        """Charge what an older copy of the ledger lacks, or at least so much, and go on with it."""
        seen, (epsilon, delta) = progress_of(self.ledger.key), self.total()
        lost = max(seen.epsilon - epsilon, least_epsilon), max(seen.delta - delta, least_delta)
        if any(lost):
            with self.ledger.transaction():
                self._insert(Charge(secrets.token_hex(16), "lost charges", "all", *lost, "", ""))
        self._remember()

    def _require_no_gap(self, study: str, request: Request) -> None:
        """A coordinator asks in order, so a missing earlier answer shows an older ledger.

        Answering from there could use a mask of the secure sum for the second time.
        """
        if earlier := request.follows:
            query = "SELECT 1 FROM messages WHERE study = ? AND name = ?"
            if not self.ledger.base.execute(query, [study, earlier]).fetchone():
                raise RefusalError(
                    f"Its ledger has no answer to {earlier}, which comes before this request, so "
                    f"it may have been restored from an older copy. {_TO_GO_ON}"
                )

    def _made(self) -> list[Charge]:
        return list(map(Charge._make, self.ledger.base.execute(f"SELECT {_COLUMNS} FROM charges")))

    def _insert(self, charge: Charge) -> None:
        insert = f"INSERT OR IGNORE INTO charges ({_COLUMNS}) VALUES (?, ?, ?, ?, ?, ?, ?)"
        self.ledger.base.execute(insert, charge)

    def _messages(self) -> int:
        """No message is ever deleted, so the last one's number is their count."""
        return self.ledger.base.execute("SELECT max(rowid) FROM messages").fetchone()[0] or 0

    def _remember(self) -> None:
        studies = tuple(dict.fromkeys(charge.study for charge in self._made()))
        remember_progress(self.ledger.key, Progress(self._messages(), *self.total(), studies))
