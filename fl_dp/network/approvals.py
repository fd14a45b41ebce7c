"""The studies that a site's operator has approved. A site joins no other.

An approval is of a study's settings, for the table as the site's file then described it. It is good
for one study: the first that is charged under it. So a coordinator that has lost its store, and
proposes the same settings as a new study, cannot make a site pay twice.
"""

import json
from typing import NamedTuple

from fl_dp.accounting.budget import automatic_delta
from fl_dp.errors import FlDpError
from fl_dp.network import tables
from fl_dp.network.files import TableFile
from fl_dp.network.ledger_file import LedgerFile
from fl_dp.network.settings import Settings, setup_of
from fl_dp.network.terms import Terms
from fl_dp.network.wire import RefusalError

_ESTIMATED = "dataset.bounds", "dataset.categories", "dataset.dates"
_TO_APPROVE = "`site FILE --approve STUDY`"


class _Approval(NamedTuple):
    number: int
    settings: Settings
    reading: str  # the site's `table` settings at the time
    study: str | None  # None until a study has been charged under it
    ended: bool


class Approvals:
    """The approvals in an open ledger."""

    def __init__(self, ledger: LedgerFile) -> None:
        self._ledger = ledger

    def add(self, settings: Settings, table: TableFile, again: bool = False) -> None:
        """Approve a study. Settings that have been paid for before need `again`."""
        text = json.dumps(settings, sort_keys=True, ensure_ascii=False)
        earlier = [each for each in self._all() if each.settings == json.loads(text)]
        if not again and (used := [each.study for each in earlier if each.study]):
            raise FlDpError(
                f"This study was approved before, and began as {used[-1][:8]}. If it is "
                "unfinished, it goes on under that approval. To pay for it again, add --again."
            )
        with self._ledger.transaction() as base:
            base.execute("DELETE FROM approvals WHERE settings = ? AND study IS NULL", [text])
            insert = "INSERT INTO approvals (settings, reading) VALUES (?, ?)"
            base.execute(insert, [text, table.as_approved])
        self._ledger.note(None, f"Its operator approved the study {text}")

    def require(self, terms: Terms, table: TableFile) -> int:
        """The number of the approval that covers these terms. It reads no row."""
        approvals = self._all()
        if any(each.study == terms.study and each.ended for each in approvals):
            raise RefusalError("This study has ended here. Give it another `name` to start anew.")
        fitting = [each for each in approvals if _covers(each.settings, terms)]
        of_this_study = [each for each in fitting if each.study == terms.study]
        usable = of_this_study or [each for each in fitting if not each.study and not each.ended]
        if usable and (of_this_study or usable[-1].reading == table.as_approved):
            return usable[-1].number
        if usable:
            raise RefusalError(f"Its file's `table` has changed. It needs {_TO_APPROVE} again.")
        if used := [each.study for each in fitting if each.study]:
            raise RefusalError(
                f"It has paid for these settings as the study {used[-1][:8]}. To go on with that, "
                "start the coordinator in the folder that it began in. A second study needs "
                f"{_TO_APPROVE} with --again."
            )
        raise RefusalError(f"Its operator has not approved this study, with {_TO_APPROVE}.")

    def use(self, number: int, study: str) -> None:
        """Tie an approval to a study, before that is charged."""
        query = "SELECT study, ended FROM approvals WHERE rowid = ?"
        if self._ledger.base.execute(query, [number]).fetchone() == (study, 0):
            return
        with self._ledger.transaction() as base:
            update = (
                "UPDATE approvals SET study = ? WHERE rowid = ? AND study IS NULL AND NOT ended"
            )
            if not base.execute(update, [study, number]).rowcount:
                raise RefusalError("Its approval of this study has ended, or has been replaced.")

    def end(self, *studies: str) -> None:
        """Refuse these studies from here on."""
        with self._ledger.transaction() as base:
            for study in studies:
                update = "UPDATE approvals SET ended = 1 WHERE study = ?"
                if not base.execute(update, [study]).rowcount:
                    base.execute("INSERT INTO approvals VALUES ('{}', '', ?, 1)", [study])

    def withdraw_unused(self) -> None:
        """End every approval that no study has been charged under."""
        with self._ledger.transaction() as base:
            base.execute("UPDATE approvals SET ended = 1 WHERE study IS NULL")

    def _all(self) -> list[_Approval]:
        rows = self._ledger.base.execute("SELECT rowid, * FROM approvals ORDER BY rowid")
        return [_Approval(number, json.loads(text), *rest) for number, text, *rest in rows]


def _covers(approved: Settings, terms: Terms) -> bool:
    """Whether the terms are the approved settings, with only what those left open filled in."""
    proposed = dict(terms.settings)
    if approved.get("privacy.delta") == "auto" and terms.sizes:
        if proposed.get("privacy.delta") != automatic_delta(sum(terms.sizes)):
            return False
        proposed["privacy.delta"] = "auto"
    if not terms.estimated:
        return proposed == approved

    def without_estimates(settings: Settings) -> Settings:
        return {key: value for key, value in settings.items() if key not in _ESTIMATED}

    if without_estimates(proposed) != without_estimates(approved):
        return False
    setup = setup_of(approved)
    open_columns = {name for names in tables.undeclared(setup) for name in names}
    dates = [set(tables.declarations(each).dates) - open_columns for each in (setup, terms.setup)]
    return dates[0] == dates[1] and all(
        {k: v for k, v in proposed.get(key, {}).items() if k not in open_columns}
        == {k: v for k, v in approved.get(key, {}).items() if k not in open_columns}
        for key in ("dataset.bounds", "dataset.categories")
    )
