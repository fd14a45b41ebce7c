"""A site's side of a study. It trusts nothing that it is sent.

Only three things leave it: its size, releases that its ledger has, and refusals that follow from
the request, its own YAML file, its ledger, and whether its table's file is the one that was
approved. Any other error ends the process, and is shown there alone.
"""

import secrets
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import TypeVar

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from cryptography.hazmat.primitives.serialization import load_pem_private_key
from pydantic import BaseModel, ValidationError

from fl_dp.config.jobs.setup import Setup
from fl_dp.data.reading import cells
from fl_dp.errors import FlDpError, require
from fl_dp.evaluation.metrics import metric_of, shown_among
from fl_dp.gate.private_sum import UnchargedError
from fl_dp.network import tables
from fl_dp.network.approvals import Approvals
from fl_dp.network.files import SiteFile
from fl_dp.network.ledger_file import FINISHED, LedgerFile
from fl_dp.network.machine_memory import ledger_of, remember_ledger
from fl_dp.network.site_description import SiteDescription, plan_of
from fl_dp.network.site_study import SiteStudy
from fl_dp.network.site_table import SiteTable
from fl_dp.network.spending import Spending
from fl_dp.network.terms import Study, Terms, version
from fl_dp.network.wire import Message, Notice, RefusalError, Request
from fl_dp.streams import Secret
from fl_dp.terminal import say, warn

Head = TypeVar("Head", bound=BaseModel)

_PATIENCE = 60.0  # seconds after its last answer of a study, for the word that it has finished


def _fresh_secret() -> int:
    return Secret(secrets.randbits(256))


class Site:
    """A site's ledger, and the study that it has joined. It serves one study after another."""

    def __init__(self, file: SiteFile, entropy: Callable[[], int] = _fresh_secret) -> None:
        """`entropy` gives the seed of its noise, each time that it joins a study."""
        file.require_unit()
        _mask_key(file)
        self.file, self._entropy = file, entropy
        self.ledger = LedgerFile(file.ledger)
        self.spending = Spending(self.ledger, file.limits.epsilon, file.limits.delta)
        self.approvals = Approvals(self.ledger)
        self.spending.require_latest()
        require_one_ledger(file, self.ledger)
        self.joined: SiteStudy | None = None
        self._last_proposed: str | None = None  # the id of a study, joined or not
        self._approval = 0  # under which it has joined
        self._why_not_joined = "It has joined no study."
        self._finished_at = np.inf  # the time from which it takes a study to be over

    def close(self) -> None:
        """Close its ledger."""
        self.ledger.close()

    @property
    def finished(self) -> bool:
        """Whether a study has ended since the site was started.

        A site that has given its last answer knows that, even if the coordinator's word is lost.
        """
        return time.monotonic() >= self._finished_at

    def answer(self, request: bytes) -> bytes:
        """The reply to whatever the coordinator has sent, which may be a refusal."""
        try:
            message = Message.of(request)
            if "version" in message.head:
                return self._join(message).packed()
            if "query" not in message.head:
                self._take_notice(_head_of(message, Notice))
                return Message({}).packed()
            return self._release(_head_of(message, Request), message, request)
        except RefusalError as refusal:
            reason = str(refusal)
        except UnchargedError as refusal:
            reason = f"Its plan does not allow this: {refusal}."
        warn(f"{self.file.name} refused the coordinator. {reason}", kept=False)
        self.ledger.note(self._last_proposed, f"Refused. {reason}")
        return Message({"refusal": reason}).packed()

    def _release(self, head: Request, message: Message, request: bytes) -> bytes:
        if not (joined := self.joined):
            raise RefusalError(self._why_not_joined)
        was_complete = joined.is_complete

        def permit(is_new_charge: bool) -> None:
            if is_new_charge:  # its operator may have changed the limits since it joined
                self._allowing(joined.terms)
            self.approvals.use(self._approval, joined.terms.study)

        with np.errstate(all="ignore"):
            reply = joined.release(head, message, request, permit)
        if joined.is_complete and not was_complete:
            self._finished_at = time.monotonic() + _PATIENCE
            say(f"{self.file.name} has given its last answer in study {joined.terms.study[:8]}.")
        return reply

    def _take_notice(self, notice: Notice) -> None:
        if not (joined := self.joined):
            return
        study = joined.terms.study
        if not notice.finished:  # round 0 stays, since a coordinator that starts again repeats it
            self.spending.forget_answers(study, 1, notice.saved)
            return
        self.spending.forget_answers(study, 0, joined.terms.setup.job.rounds)
        self.approvals.end(study)
        self.ledger.note(study, FINISHED)
        self._finished_at = time.monotonic()
        self.show_results()
        self.joined, self._why_not_joined = None, f"Study {study[:8]} has finished."

    def show_results(self) -> None:
        """Print the joined study's exact metrics on the site's own rows, and what it has spent."""
        try:
            exact = self.joined.exact_metrics() if self.joined else {}
        except Exception as error:  # to stop here could tell the coordinator about the rows
            warn(f"Its own metrics could not be worked out: {error!r}", kept=False)
            exact = {}
        if shown := [f"{metric_of(name).label} {exact[name]:.3f}" for name in shown_among(exact)]:
            say(f"On {self.file.name}'s own held-out rows, for its eyes alone: {', '.join(shown)}.")
        say_total(self.file, self.spending)

    def _join(self, message: Message) -> Message:
        try:
            if (theirs := message.head["version"]) != version():
                raise RefusalError(
                    f"It has fl_dp {version()}, and the coordinator {str(theirs)[:40]}."
                )
            terms = _head_of(message, Terms)
            self._last_proposed = terms.study
            if not self.joined or self.joined.terms.model_dump() != terms.model_dump():
                self.joined = None
                self.joined = self._accept(terms)
        except RefusalError as refusal:
            self.joined, self._why_not_joined = None, str(refusal)
            raise
        return Message(
            {"sizes": self.joined.sizes, "answered": self.spending.answered(terms.study)}
        )

    def _accept(self, terms: Terms) -> SiteStudy:
        """Join on these terms, with the site's file as it is now."""
        sites = ", ".join(terms.sites)[:500]
        self.ledger.note(terms.study, f"{self.file.address} proposed a study with {sites}.")
        file = self._allowing(terms)
        try:  # nothing in here parses a row, so its errors may be sent
            self._approval = self.approvals.require(terms, file.table)
            is_complete = terms.sizes and not any(tables.undeclared(terms.setup))
            study = Study(terms) if is_complete and not terms.describes else None
            plan = plan_of(terms) if is_complete and terms.describes else None
        except FlDpError as error:
            raise RefusalError(str(error)) from None
        try:
            require_one_ledger(file, self.ledger)
            table = SiteTable(file.table, tables.columns_of(terms.setup))
            mask_key = _mask_key(file)
        except FlDpError as error:
            raise self._for_its_eyes(error, "its table or its key") from None
        at_site = file, table, self.spending, mask_key, self._entropy()
        joined: SiteStudy
        if terms.describes:
            joined = SiteDescription(terms, plan, *at_site)
        else:
            joined = SiteStudy(terms, study, *at_site)
        self.ledger.note(
            terms.study, "Accepted, and sent its sizes, {} and {}.".format(*joined.sizes)
        )
        return joined

    def _allowing(self, terms: Terms) -> SiteFile:
        """Read the site's file again, take its limits, and refuse terms that it does not allow."""
        try:
            file = self.file.reread()
            file.require_unit()
            if file.ledger.resolve() != self.ledger.path.resolve():
                raise FlDpError("Its file names another ledger. Start the site again.")
        except FlDpError as error:
            raise self._for_its_eyes(error, "its file") from None
        self.spending.limits = file.limits.epsilon, file.limits.delta
        try:
            require_allowed(file, terms.setup)
            _require_sound(file, terms)
        except FlDpError as error:
            raise RefusalError(str(error)) from None
        return file

    def _for_its_eyes(self, error: FlDpError, what: str) -> RefusalError:
        """Show an error at the site, and return a refusal that tells nothing of it."""
        warn(str(error), kept=False)
        return RefusalError(f"It cannot use {what}. Its own output says why.")


def require_allowed(file: SiteFile, setup: Setup) -> None:
    """Refuse settings that the site's own file does not allow. It reads no row."""
    limits, offered = file.limits, set(map(cells.fold, file.limits.columns))
    if lacking := [name for name in tables.columns_of(setup) if cells.fold(name) not in offered]:
        raise RefusalError(
            f"It offers no column {', '.join(map(repr, lacking))}; see limits.columns in its file."
        )
    if (setup.assembly.unit == "person") != bool(file.table.person):
        raise RefusalError("dataset.person must be set if its table.person is, and only then.")
    if setup.schema.dates and not file.table.date_order:
        raise RefusalError("The study has dates, so its file needs a table.date_order.")
    if (trust := setup.job.trust).name not in limits.trust:
        raise RefusalError(f"It does not accept trust={trust.name}; see limits.trust in its file.")
    if trust.shares_noise and trust.known_shares < limits.colluders:
        raise RefusalError(f"It wants trust.colluders of at least {limits.colluders}.")
    tables.marks(setup)  # which refuses marks for a column that the study does not have


def require_one_ledger(file: SiteFile, ledger: LedgerFile) -> None:
    """Refuse a table whose spending this machine knows to be in another ledger."""
    other = ledger_of(file.table.path)
    if other and other.exists() and has_spent(other, unless_key=ledger.key):
        raise FlDpError(
            f"What has been spent on {file.table.path} is in the ledger {other}. Name that one as "
            f"`ledger`, since {ledger.path} would start again from nothing."
        )
    remember_ledger(file.table.path, ledger.path)


def has_spent(path: Path, unless_key: bytes = b"") -> bool:
    """Whether the ledger at this path has a charge. One with `unless_key` does not count."""
    with closing(LedgerFile(path)) as ledger:
        return ledger.key != unless_key and Spending(ledger, 0, 0).total()[0] > 0


def say_total(file: SiteFile, spending: Spending) -> None:
    """Print what a site has spent, beside its limits."""
    epsilon, delta = spending.total()
    say(
        f"{file.name} has spent ε = {epsilon:.3g} of {file.limits.epsilon:g}, and δ = {delta:.3g} "
        f"of {file.limits.delta:g}."
    )


def _require_sound(file: SiteFile, terms: Terms) -> None:
    """Refuse terms whose list of sites, or whose δ, cannot be right."""
    distinct = len(set(terms.sites)) == len(terms.sites)
    if not (distinct and file.name in terms.sites and len(terms.sizes) in (0, len(terms.sites))):
        raise RefusalError(f"The list of sites must name each once, and {file.name} too.")
    if terms.sizes and "privacy.delta" in terms.setup.job.automatic:
        raise RefusalError("The terms must state privacy.delta.")
    unknown = set(terms.sites) - {file.name, *file.peers}
    if terms.setup.job.trust.shares_noise and unknown:
        raise RefusalError(f"Its file has no key of {min(unknown)[:64]!r}, for a secure sum.")


def _head_of(message: Message, kind: type[Head]) -> Head:
    try:
        return kind.model_validate(message.head)
    except ValidationError:
        raise RefusalError("The message is none of fl_dp's.") from None


def _mask_key(file: SiteFile) -> X25519PrivateKey | None:
    """The site's private key for secure sums, if it accepts those."""
    if "secure_sum" not in file.limits.trust:
        return None
    try:
        key = file.mask_key and load_pem_private_key(file.mask_key.read_bytes(), None)
    except (ValueError, TypeError):
        key = None
    advice = "a secure sum needs an X25519 private key, as a PEM file without a password."
    require(isinstance(key, X25519PrivateKey), "mask_key", file.mask_key, advice)
    assert isinstance(key, X25519PrivateKey)
    return key
