"""The studies that a site's operator has approved. A site joins no other.

An approval is of a study's settings, and of the table's file as it was checked. It is good for one
study: the first that is charged under it. So a coordinator that has lost its store, and proposes
the same settings as a new study, cannot make a site pay twice.
"""

import json
from typing import NamedTuple

from fl_dp.accounting.budget import automatic_delta
from fl_dp.errors import FlDpError
from fl_dp.network import tables
from fl_dp.network.files import TableFile
from fl_dp.network.ledger_file import LedgerFile
from fl_dp.network.settings import SITES, Settings, setup_of, without_sites
from fl_dp.network.terms import Terms
from fl_dp.network.wire import RefusalError

_ESTIMATED = "dataset.bounds", "dataset.categories", "dataset.dates"
_TO_APPROVE = "`site FILE --approve STUDY`"


class _Approval(NamedTuple):
    number: int
    settings: Settings
    reading: str  # `TableFile.as_approved` at the time
    study: str | None  # None until a study has been charged under it
    ended: bool

    @property
    def is_unused(self) -> bool:
        return not (self.study or self.ended)


class Approvals:
    """The approvals in an open ledger."""

    def __init__(self, ledger: LedgerFile) -> None:
        self._ledger = ledger

    def require_unpaid(self, settings: Settings) -> None:
        """Refuse settings whose study has been paid for and has ended."""
        paid = [each for each in self._of(settings) if each.study]
        if paid and all(each.ended for each in paid):
            raise FlDpError(
                f"This study was approved before, and ran as {str(paid[-1].study)[:8]}. To pay for "
                "it a second time, add --again."
            )

    def open_study(self, settings: Settings) -> str | None:
        """The study that has begun with these settings and has not ended, if there is one."""
        return next((a.study for a in self._of(settings) if a.study and not a.ended), None)

    def add(self, settings: Settings, table: TableFile, again: bool = False) -> None:
        """Approve a study. Without `again`, one that has begun only goes on with this table."""
        text = _as_text(settings)
        if not again:
            self.require_unpaid(settings)
        with self._ledger.transaction() as base:
            if not again and (study := self.open_study(settings)):
                update = "UPDATE approvals SET reading = ? WHERE study = ?"
                base.execute(update, [table.as_approved, study])
            else:
                update = "UPDATE approvals SET ended = 1 WHERE settings = ? AND study IS NULL"
                base.execute(update, [text])
                insert = "INSERT INTO approvals (settings, reading) VALUES (?, ?)"
                base.execute(insert, [text, table.as_approved])
        self._ledger.note(None, f"Its operator approved the study {text}")

    def require(self, terms: Terms, table: TableFile) -> int:
        """The number of the approval that covers these terms, and the table's file as it is."""
        approvals = self._all()
        if any(each.study == terms.study and each.ended for each in approvals):
            raise RefusalError("This study has ended here. Give it another `name` to start anew.")
        fitting = [each for each in approvals if _covers(each.settings, terms)]
        of_this_study = [each for each in fitting if each.study == terms.study]
        usable = of_this_study or [each for each in fitting if each.is_unused]
        if usable and usable[-1].reading == table.as_approved:
            return usable[-1].number
        if usable:
            raise RefusalError(
                f"Its table, or how it is read, has changed. It needs {_TO_APPROVE} again."
            )
        if used := [each.study for each in fitting if each.study]:
            raise RefusalError(
                f"It has paid for these settings as the study {used[-1][:8]}. To go on with that, "
                "start the coordinator in the folder that it began in, with the same sites. A "
                f"second study needs {_TO_APPROVE} with --again."
            )
        reason = f"Its operator has not approved this study, with {_TO_APPROVE}."
        if unused := [each for each in approvals if each.is_unused]:
            approved, proposed = unused[-1].settings, {**terms.settings, SITES: terms.sites}
            differing = [key for key in approved if approved[key] != proposed.get(key)]
            differing += [key for key in terms.settings if key not in approved]
            reason += f" Its last approval differs in {', '.join(differing[:5])}."
        raise RefusalError(reason)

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

    def withdraw_all(self) -> None:
        """End every approval, and so every open study."""
        with self._ledger.transaction() as base:
            base.execute("UPDATE approvals SET ended = 1")

    def _of(self, settings: Settings) -> list[_Approval]:
        return [each for each in self._all() if _as_text(each.settings) == _as_text(settings)]

    def _all(self) -> list[_Approval]:
        rows = self._ledger.base.execute("SELECT rowid, * FROM approvals ORDER BY rowid")
        return [_Approval(number, json.loads(text), *rest) for number, text, *rest in rows]


def _as_text(settings: Settings) -> str:
    return json.dumps(settings, sort_keys=True, ensure_ascii=False)


def _covers(approved: Settings, terms: Terms) -> bool:
    """Whether the terms are the approved settings, with only what those left open filled in."""
    if approved.get(SITES, terms.sites) != terms.sites:
        return False
    approved, proposed = without_sites(approved), dict(terms.settings)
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
