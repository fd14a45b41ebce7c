"""A site's side of a study. It trusts nothing that it is sent.

Only three things leave it: its size, releases that its ledger has, and refusals that follow from
the request and from its own YAML file. Any other error ends the process, and is shown there alone.
"""

import hashlib
import hmac
import secrets
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from cryptography.hazmat.primitives.serialization import load_pem_private_key
from pydantic import BaseModel, ConfigDict, ValidationError

from fl_dp.accounting.ledger import Ledger
from fl_dp.data.reading import cells
from fl_dp.errors import FlDpError, require
from fl_dp.identity import digest
from fl_dp.network import schema, tables
from fl_dp.network.files import SiteFile
from fl_dp.network.masks import Masks
from fl_dp.network.releases import Releases
from fl_dp.network.site_table import SiteTable
from fl_dp.network.spending import Charge, Spending
from fl_dp.network.terms import SCORES, Study, Terms, version
from fl_dp.network.wire import Message, RefusalError
from fl_dp.streams import Secret, Streams
from fl_dp.terminal import say, warn


class _Request(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    purpose: Literal["schema", "training", "statistics", "calibration", "scores"]
    round: int = 0
    step: int = 0


def _fresh() -> int:
    return Secret(secrets.randbits(256))


class Site:
    def __init__(self, file: SiteFile, entropy: Callable[[], int] = _fresh) -> None:
        self.file, self.table, self.entropy = file, SiteTable(file), entropy
        self.mask_key = _mask_key(file)
        self.spending = Spending(file.ledger, file.limits.epsilon, file.limits.delta)
        self.joined: _Joined | None = None
        self.finished = False

    def answer(self, request: bytes) -> bytes:
        try:
            message = Message.of(request)
            if message.head == {"finished": True}:
                self.finished = True
                return Message({}).packed()
            if "version" in message.head:
                return self._join(message).packed()
            asked = _checked(_Request, message)
            if not self.joined:
                raise RefusalError("It has joined no study.")
            return self.joined.release(asked, message, request)
        except RefusalError as refusal:
            warn(f"{self.file.name} refused the coordinator. {refusal}", kept=False)
            return Message({"refusal": str(refusal)}).packed()

    def _join(self, message: Message) -> Message:
        if (theirs := message.head["version"]) != version():
            raise RefusalError(f"It has fl_dp {version()}, and the coordinator {str(theirs)[:40]}.")
        terms = _checked(Terms, message)
        if not self.joined or self.joined.terms.model_dump() != terms.model_dump():
            self.joined = None
            self.joined = _Joined(self, terms)
        return Message({"sizes": self.joined.sizes})


def _checked(kind: type[BaseModel], message: Message) -> Any:
    try:
        return kind.model_validate(message.head)
    except ValidationError:
        raise RefusalError("The message is none of fl_dp's.") from None


def _mask_key(file: SiteFile) -> X25519PrivateKey | None:
    if "secure_sum" not in file.limits.trust:
        return None
    try:
        key = file.mask_key and load_pem_private_key(file.mask_key.read_bytes(), None)
    except (ValueError, TypeError):
        key = None
    advice = "a secure sum needs an X25519 private key, as a PEM file without a password."
    require(isinstance(key, X25519PrivateKey), "mask_key", file.mask_key, advice)
    return key  # type: ignore[return-value]


class _Joined:
    """One set of terms, which the site has accepted."""

    def __init__(self, site: Site, terms: Terms) -> None:
        self._site, self.terms, table = site, terms, site.table
        self.releases: Releases | None = None
        try:  # nothing in here reads a row
            _check(site, terms)
            complete = terms.sizes and not any(tables.undeclared(terms.setup))
            self._study, marks = Study(terms) if complete else None, tables.marks(terms.setup)
        except FlDpError as error:
            raise RefusalError(str(error)) from None
        setup, self._index, self._seed = (
            terms.setup,
            terms.sites.index(site.file.name),
            site.entropy(),
        )
        self._digest, fraction = digest(terms.model_dump()), setup.source.test_fraction
        self._split = digest(table.fingerprint, table.decimal, site.file.table.date_order, fraction)
        coins = Secret.from_bytes(hmac.digest(site.spending.key, terms.study.encode(), "sha256"))
        self._held_out = held_out = table.held_out(fraction, Streams(coins))
        units = table.units[~held_out], table.units[held_out]
        self.sizes = [len(np.unique(own)) for own in units]
        if terms.sizes and (
            terms.sizes[self._index] != self.sizes[0] or terms.held_out < self.sizes[1]
        ):
            raise RefusalError("The terms misstate its size.")
        self._charges = self._costs()
        site.spending.check(*self._charges.values())
        self._frame = cells.without_marks(table.columns(tables.columns_of(setup)), marks)
        self._known = tables.declarations(setup, table.decimal, site.file.table.date_order or "dmy")
        if study := self._study:
            data = study.table(self._frame, held_out, self._known)
            self.releases = Releases(study, self._index, data, units, self._seed)
            say(f"Joined study {terms.study[:8]}, with {self.sizes[0]:,} to train on.")
            for note in data.notes:
                say(f"  {note}")
        if study and study.together and site.mask_key:
            others = {name: site.file.peers[name] for name in terms.sites if name != site.file.name}
            self._masks = Masks(site.file.name, site.mask_key, others)

    def _costs(self) -> dict[str, Charge]:
        """Until there is a plan, training is taken to cost all that the settings allow."""
        terms, study, privacy = self.terms, self._study, self.terms.setup.job.privacy
        if study:
            own = study.plan.clients[0 if study.together else self._index].ledger
            ledgers: dict[str, Ledger] = {
                "training": own,
                SCORES: study.plan.ledger.where(purpose=SCORES),
            }
            costs = {part: (each.epsilon(), each.delta()) for part, each in ledgers.items()}
        else:
            costs = {"intended": (privacy.epsilon, privacy.delta * bool(terms.sizes))}
        if terms.sizes and not study:
            entry = terms.estimator(Streams(0)).entry
            costs["schema"] = entry.epsilon, entry.delta
        rows = {"training": "training", "intended": "intended"}
        return {
            part: Charge(
                terms.study, part, rows.get(part, "held-out"), *cost, self._split, self._digest
            )
            for part, cost in costs.items()
        }

    def release(self, asked: _Request, message: Message, request: bytes) -> bytes:
        purpose, round, step = asked.purpose, asked.round, asked.step
        planned = self.releases and self.releases.covers(purpose, round, step)
        if not (planned or ("schema" in self._charges and asked == _Request(purpose="schema"))):
            raise RefusalError(f"Its plan has no {purpose} in round {round}, step {step}.")
        charge = self._charges.get(purpose) or self._charges["training"]
        key = hashlib.sha256(self.terms.model_dump_json().encode() + request).digest()

        def answer() -> bytes:
            if not (self.releases and self._study):
                return Message({"schema": self._schema()}).packed()
            with np.errstate(all="ignore"):
                values = self.releases.make(purpose, round, step, message)
            if not np.isfinite(values).all():
                raise FlDpError("The model's numbers overflowed, so nothing was sent.")
            if self._study.together:
                bound = self._study.bound(purpose, self.releases.weights(message))
                values = self._masks.masked(values, bound, key)
            return Message({}, {"values": values}).packed()

        return self._site.spending.once(charge, f"{purpose} {round}.{step}", key, answer)

    def _schema(self) -> list[Any]:
        firsts = np.unique(self._site.table.units[self._held_out], return_index=True)[1]
        rows, estimator = (
            self._frame[self._held_out].iloc[firsts],
            self.terms.estimator(Streams(self._seed)),
        )
        return schema.estimate(self.terms.setup, rows, self._known, estimator)


def _check(site: Site, terms: Terms) -> None:
    """The terms against the site's own file."""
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
