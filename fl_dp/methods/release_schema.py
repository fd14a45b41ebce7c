"""A release's schema, estimated under DP from the held-out rows and the training rows together.

`word_questions` has the queries. Each goes to the held-out rows, which are the server's, and to the
training rows, each within its own entry of the ledger. Each entry is one Gaussian release, with a
further δ for the thresholds on words and classes. A secure sum cannot add up counts whose keys are
unknown, so for those each client adds all its own noise, unless the server is trusted.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from fl_dp.accounting.after_schema import SCHEMA
from fl_dp.accounting.entry import Entry, Sharing
from fl_dp.accounting.ledger import Ledger
from fl_dp.data.encoding.fitting import Declarations
from fl_dp.data.encoding.schema import Estimate, TrainingCells
from fl_dp.data.reading import cells
from fl_dp.federated.trust import Trust
from fl_dp.gate.client import SERVER, ClientPlan
from fl_dp.gate.gate import Gate
from fl_dp.gate.query import Answers, Ask, KeyCounts, Public, Query
from fl_dp.gate.rows import FixedRows, Selection
from fl_dp.methods.private_schema import PrivateSchema
from fl_dp.methods.schema_queries import (
    TEXT,
    Cells,
    Values,
    word_of,
)
from fl_dp.methods.word_questions import FOR_COUNTS, WordQuestions

_MOST_OF_HELD_OUT = 0.8  # of their ε and δ; the rest is left for scoring the model
_MOST_OF_TRAINING = 0.15  # of their precision, 1/σ², which adds 8% to the noise in training
_DELTA_OF_TRAINING = 0.2  # of their δ, where the schema's cost is counted alone
_FOR_THRESHOLDS = 0.1  # of an entry's δ
_ENOUGH = 0.001  # the noise in a word's frequency at which more rows are not worth their budget
_LEAST_GAIN = 0.25  # in what the counts tell, for which the training rows are asked at all


@dataclass(frozen=True)
class ReleaseSchema(PrivateSchema):
    """Estimates a schema from the held-out rows and, as far as that pays, the training rows.

    `epsilon` and `delta` are a row's whole budget. Where no column names the clients, each training
    row goes to one of `nodes` by a coin.
    """

    share: float = 1.0  # dataset.schema_share
    nodes: int = 0  # 0 if the training rows cannot be asked
    trust: Trust = field(default_factory=Trust)
    centres_declared: bool = True  # False under dataset.schema=declared, where bounds decide all

    @property
    def entry(self) -> Entry:
        """What the schema and the means cost the held-out rows."""
        from fl_dp.accounting.gaussian import multiplier

        share = min(self.share, _MOST_OF_HELD_OUT)
        epsilon, delta = share * self.epsilon, share * self.delta
        sigma = multiplier(epsilon, delta * (1 - _FOR_THRESHOLDS))
        return replace(_entry(sigma, epsilon, delta), rows="held_out")

    def training_entry(self, share: float) -> Entry:
        """What the schema costs the training rows, if it takes this share of their precision."""
        from fl_dp.accounting import gaussian

        sigma = gaussian.multiplier(self.epsilon, self.delta) / math.sqrt(share)
        delta = _DELTA_OF_TRAINING * self.delta
        return _entry(sigma, gaussian.epsilon(sigma, delta * (1 - _FOR_THRESHOLDS)), delta)

    def __call__(
        self,
        inputs: pd.DataFrame,
        labels: pd.DataFrame,
        declarations: Declarations,
        fingerprint: str,
        training: TrainingCells | None = None,
    ) -> Estimate:
        """Estimate the features of the inputs, and the common values of the labels."""
        stream, gate = f"schema {fingerprint}", self._gate(1 - self.for_means)
        gate.hold("held_out", FixedRows(SERVER, _with_words(inputs, labels, declarations)))
        holders = [_Holder(len(inputs), gate.ask, [gate.ask])]
        exposed, share = self.entry.threshold_delta, 0.0
        unknown = sum(not declarations.declares(name) for name in inputs) + labels.shape[1]
        if training and self.nodes and unknown:
            clients = training.clients
            if clients is None:
                coins = self.streams.generator(f"clients {fingerprint}")
                clients = coins.integers(self.nodes, size=len(training.inputs))
            share = self._training_share(len(inputs), clients, unknown)
            if share:
                entry = self.training_entry(share)
                rows = _with_words(training.inputs, training.labels, declarations)
                holders.append(self._clients(entry, rows, clients))
                exposed = min(exposed, entry.threshold_delta)
        questions = WordQuestions(
            list(inputs), list(labels), declarations, exposed, stream, self.centres_declared
        )
        everyone = _Everyone(holders)
        estimate, _ = questions.estimate(everyone.ask, everyone.rows, inputs.attrs)
        return estimate._replace(training_share=share)

    def _sharing(self, clients: np.ndarray) -> tuple[Trust, Sharing]:
        count = len(np.unique(clients))
        trust = self.trust.among(count)
        return trust, trust.sharing(count)

    def _training_share(self, held_out: int, clients: np.ndarray, columns: int) -> float:
        """The share of the training rows' precision that the schema takes. Only sizes decide it.

        It is 0 if the held-out rows are enough, or if the clients' own noise would drown their
        counts. What rows tell of a frequency is the square of their number over their noise.
        """
        if not len(clients):
            return 0.0
        of_held_out = (1 - self.for_means) * (held_out / self.entry.noise_multiplier) ** 2
        noise = self.training_entry(1.0).noise_multiplier * self._sharing(clients)[1].whole
        of_training = (len(clients) / noise) ** 2
        needed = columns / FOR_COUNTS / _ENOUGH**2 - of_held_out
        share = min(needed / of_training, _MOST_OF_TRAINING * self.share)
        return round(share, 4) if share * of_training > _LEAST_GAIN * of_held_out else 0.0

    def _clients(self, entry: Entry, rows: Cells, clients: np.ndarray) -> "_Holder":
        """Put the training rows behind gates: one for sums, and each client's for its keys."""
        trust, sharing = self._sharing(clients)

        def ask(index: int, entry: Entry, held: Cells, members: int = 1) -> Ask:
            gate = Gate(Ledger((entry,)), self.streams.seed, self.neighbours)
            party = replace(ClientPlan.without_training(index, len(held)), members=members)
            gate.hold("training", _PartysRows(party, held))
            return gate.ask

        together = ask(0, replace(entry, sharing=sharing), rows, sharing.clients)
        if trust.trusts_server:
            return _Holder(len(rows), together, [together])
        parts = (rows[clients == client] for client in np.unique(clients))
        apart = [ask(index, entry, part) for index, part in enumerate(parts, 1)]
        return _Holder(len(rows), together, apart)


def _entry(sigma: float, epsilon: float, delta: float) -> Entry:
    details = {"threshold_delta": _FOR_THRESHOLDS * delta}
    entry = Entry(1.0, 1, sigma, delta, "sparse_histogram", (epsilon,), details)
    return replace(entry, purpose=SCHEMA, rounds=(0,))


def _with_words(inputs: pd.DataFrame, labels: pd.DataFrame, declarations: Declarations) -> Cells:
    rows, words = Cells(inputs, labels), {}
    for name in inputs:
        if name in declarations.categories:
            words[name] = cells.each(inputs[name], lambda c: word_of(TEXT, 0, text=cells.name(c)))
        else:
            words[name] = Values(column=name, exposure=0, declarations=declarations).words(rows)
    return replace(rows, words=pd.DataFrame(words, range(len(rows)), dtype=object))


class _PartysRows(NamedTuple):
    """The cells of one client, or of all those that answer as one."""

    party: ClientPlan
    rows: Cells

    def select(self, query: Query, public: Public) -> Selection:
        """All the rows answer."""
        return Selection([self.party], self.rows, [0, len(self.rows)], None)


class _Holder(NamedTuple):
    """The held-out rows or the training rows, as far as a query can reach them."""

    rows: int
    ask_sum: Ask
    ask_keys: Sequence[Ask]  # one for each party that applies a threshold


@dataclass(frozen=True)
class _Everyone:
    """Asks all the holders. The first one's gate refuses shares that add up to more than 1."""

    holders: Sequence[_Holder]

    @property
    def rows(self) -> int:
        """The number of rows that are asked."""
        return sum(holder.rows for holder in self.holders)

    def ask(self, query: Query, public: Public, share: float) -> Answers:
        """Return every party's keys, or counts for all the rows, which weigh each holder's
        frequencies by their precision."""
        if isinstance(query, KeyCounts):
            parties = [ask(query, public, share) for h in self.holders for ask in h.ask_keys]
            noise = np.concatenate([answers.noise for answers in parties])
            return Answers([], [answers.values[0] for answers in parties], noise)
        asked = [(holder.rows, holder.ask_sum(query, public, share)) for holder in self.holders]
        precision = sum((rows / answers.pooled_noise) ** 2 for rows, answers in asked)
        weighted = sum(rows * answers.total / answers.pooled_noise**2 for rows, answers in asked)
        counts = np.array([self.rows * weighted / precision])
        return Answers([], counts, np.array([self.rows / math.sqrt(precision)]))
