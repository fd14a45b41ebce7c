"""A site's side of a study. It trusts nothing that it is sent.

Only three things leave it: its size, releases that its ledger has, and refusals that follow from
the request and from its own YAML file. Any other error ends the process, and is shown there alone.
"""

import secrets
from collections.abc import Callable
from typing import TypeVar

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from cryptography.hazmat.primitives.serialization import load_pem_private_key
from pydantic import BaseModel, ValidationError

from fl_dp.errors import FlDpError, require
from fl_dp.gate.private_sum import UnchargedError
from fl_dp.network import tables
from fl_dp.network.files import SiteFile
from fl_dp.network.site_study import SiteStudy
from fl_dp.network.site_table import SiteTable
from fl_dp.network.spending import Spending
from fl_dp.network.terms import Study, Terms, version
from fl_dp.network.wire import Message, RefusalError, Request
from fl_dp.streams import Secret
from fl_dp.terminal import warn

Head = TypeVar("Head", bound=BaseModel)


def _fresh_secret() -> int:
    return Secret(secrets.randbits(256))


class Site:
    """A site's table and ledger, and the study that it has joined."""

    def __init__(self, file: SiteFile, entropy: Callable[[], int] = _fresh_secret) -> None:
        """`entropy` gives the seed of its noise, each time that it joins a study."""
        self.file, self.table, self._entropy = file, SiteTable(file), entropy
        self._mask_key = _mask_key(file)
        self.spending = Spending(file.ledger, file.limits.epsilon, file.limits.delta)
        self.joined: SiteStudy | None = None
        self.finished = False

    def answer(self, request: bytes) -> bytes:
        """The reply to whatever the coordinator has sent, which may be a refusal."""
        try:
            message = Message.of(request)
            if message.head == {"finished": True}:
                self.finished = True
                return Message({}).packed()
            if "version" in message.head:
                return self._join(message).packed()
            head = _head_of(message, Request)
            if not self.joined:
                raise RefusalError("It has joined no study.")
            with np.errstate(all="ignore"):
                return self.joined.release(head, message, request)
        except RefusalError as refusal:
            reason = str(refusal)
        except UnchargedError as refusal:
            reason = f"Its plan does not allow this: {refusal}."
        warn(f"{self.file.name} refused the coordinator. {reason}", kept=False)
        return Message({"refusal": reason}).packed()

    def _join(self, message: Message) -> Message:
        if (theirs := message.head["version"]) != version():
            raise RefusalError(f"It has fl_dp {version()}, and the coordinator {str(theirs)[:40]}.")
        terms = _head_of(message, Terms)
        if not self.joined or self.joined.terms.model_dump() != terms.model_dump():
            self.joined = None
            try:  # nothing in here reads a row, so its errors may be sent
                _check(self, terms)
                tables.marks(terms.setup)
                is_complete = terms.sizes and not any(tables.undeclared(terms.setup))
                study = Study(terms) if is_complete else None
            except FlDpError as error:
                raise RefusalError(str(error)) from None
            self.joined = SiteStudy(
                terms, study, self.file, self.table, self.spending, self._mask_key, self._entropy()
            )
        return Message({"sizes": self.joined.sizes})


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
    return key  # type: ignore[return-value]


def _check(site: Site, terms: Terms) -> None:
    """Refuse terms that the site's own file does not allow."""
    file, setup, limits = site.file, terms.setup, site.file.limits
    distinct = len(set(terms.sites)) == len(terms.sites)
    if not (distinct and file.name in terms.sites and len(terms.sizes) in (0, len(terms.sites))):
        raise RefusalError(f"The list of sites must name each once, and {file.name} too.")
    if lacking := site.table.lacking(tables.columns_of(setup)):
        raise RefusalError(f"It offers no column {', '.join(map(repr, lacking))}.")
    if (setup.assembly.unit == "person") != bool(file.table.person):
        raise RefusalError("dataset.person must be set if its table.person is, and only then.")
    if setup.schema.dates and not file.table.date_order:
        raise RefusalError("The study has dates, so its file needs a table.date_order.")
    if terms.sizes and "privacy.delta" in setup.job.automatic:
        raise RefusalError("The terms must state privacy.delta.")
    if (trust := setup.job.trust).name not in limits.trust:
        raise RefusalError(f"It does not accept trust={trust.name}; see limits.trust in its file.")
    if trust.shares_noise and trust.known_shares < limits.colluders:
        raise RefusalError(f"It wants trust.colluders of at least {limits.colluders}.")
    unknown = set(terms.sites) - {file.name, *file.peers}
    if trust.shares_noise and unknown:
        raise RefusalError(f"Its file has no key of {min(unknown)!r}, for a secure sum.")
