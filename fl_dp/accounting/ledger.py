"""The list of all that a run releases. Every ε that is logged or exported is a question put to it.

Entries that read the same rows add up, unless one was composed with the other and covers it. Of
entries that read different rows, the worst counts (parallel composition). Across tuning trials,
Rényi divergences add up (Mironov 2017), each trial counting with its worst client at every order.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fl_dp.accounting.budget import Privacy
from fl_dp.accounting.entry import Entry, Observer
from fl_dp.accounting.events import Term, composed

# Tight figures for an entry's earlier rounds take several times as long as its calibration. A
# ledger with more distinct entries than this keeps their loose bounds.
_MOST_TRACED = 4


@dataclass(frozen=True)
class Ledger:
    """A run's noisy releases, as entries, and what they cost together."""

    entries: tuple[Entry, ...] = ()

    def where(self, **wanted: Any) -> "Ledger":
        """Select the entries whose fields have these values, as in `where(rows="validation")`."""
        entries: Iterable[Entry] = self.entries
        for name, value in wanted.items():
            entries = [entry for entry in entries if getattr(entry, name) == value]
        return Ledger(tuple(entries))

    def find(self, purpose: str) -> Entry | None:
        """Return the first entry with this purpose, or None if there is none."""
        return next((entry for entry in self.entries if entry.purpose == purpose), None)

    @property
    def training(self) -> Entry:
        """The mechanism's entry in one client's ledger. It is empty if the client never trains."""
        return self.find("training") or Entry.unused()

    def epsilon(self, observer: Observer = "clients") -> float:
        """Return the run's ε against `observer`, for its worst-off unit and without tuning."""
        groups = zip(self._grouped_by_rows(observer), self._accounts(observer), strict=True)
        totals = (_epsilon_against(entries, account, observer) for entries, account in groups)
        return float(max(totals, default=0.0))

    def delta(self, observer: Observer = "clients") -> float:
        """Return the run's δ against `observer`, for its worst-off unit and without tuning."""
        totals = (sum(entry.delta for entry in account) for account in self._accounts(observer))
        return max(totals, default=0.0)

    def by_round(self, rounds: int) -> np.ndarray:
        """Return the ε that the worst-off unit has spent after each round, against the clients."""
        # Many clients have equal accounts, and one of each kind is enough.
        accounts = {
            tuple((entry.spent, entry.rounds) for entry in account): account
            for account in self._accounts()
        }.values()
        loose = {entry.spent: entry for account in accounts for entry in account if entry.trace}
        tightened = {}
        if len(loose) <= _MOST_TRACED:
            tightened = {spent: entry.traced().spent for spent, entry in loose.items()}

        def curve(entry: Entry) -> np.ndarray:
            return replace(entry, spent=tightened.get(entry.spent, entry.spent)).by_round(rounds)

        totals = [np.sum([curve(entry) for entry in account], axis=0) for account in accounts]
        return np.max([np.zeros(rounds), *totals], axis=0)

    def with_tuning(self, delta: float) -> tuple[float, float]:
        """Return the (ε, δ) of the run and its tuning trials together.

        Their noise must be independent. If all their releases are Gaussian, they are composed by
        RDP at the given δ. Otherwise their ε and δ are added up.
        """
        from fl_dp.accounting import rdp

        seen = Ledger(tuple(entry for entry in self.entries if "outsider" in entry.seen_by))
        runs = [
            Ledger(tuple(replace(entry, trial=None) for entry in seen.where(trial=trial).entries))
            for trial in {entry.trial for entry in seen.entries}
        ]
        if all(entry.releases or not entry.steps for entry in seen.entries):
            return rdp.to_epsilon(np.sum([run._divergences() for run in runs], 0), delta), delta
        epsilon = sum(run.epsilon() for run in runs)
        total_delta = sum(run.delta() for run in runs) if epsilon < math.inf else 0.0
        return epsilon, total_delta

    def event(self) -> Any:
        """Express one client's releases as a `dp_accounting` event, for an independent check."""
        import dp_accounting as events

        return events.ComposedDpEvent([entry.event() for entry in self.entries])

    def accounts_as_json(self) -> list[list[dict[str, Any]]]:
        """List, for each set of rows, the terms that add up to its ε and δ, for privacy.json.

        Equal lists are given once. The largest of their sums is `epsilon()`.
        """
        distinct = {}
        for group, account in zip(self._grouped_by_rows(), self._accounts(), strict=True):
            if terms := [term for entry in account for term in _with_covered(entry, group)]:
                distinct[repr(terms)] = [term.as_json() for term in terms]
        return list(distinct.values())

    def _grouped_by_rows(self, observer: Observer = "clients") -> list[list[Entry]]:
        """Group the run's own entries that `observer` sees by the rows that they read."""
        groups = defaultdict(list)
        for entry in self.entries:
            if entry.trial is None and observer in entry.seen_by:
                groups[entry.rows, entry.client].append(entry)
        return list(groups.values())

    def _accounts(self, observer: Observer = "clients") -> list[list[Entry]]:
        """For each set of rows, list the entries whose ε and δ add up: those that none covers."""
        return [
            [entry for entry in group if not any(entry.purpose in other.covers for other in group)]
            for group in self._grouped_by_rows(observer)
        ]

    def _divergences(self) -> Any:
        """Return the Rényi divergence of the worst-off set of rows, at each order."""
        from fl_dp.accounting import rdp

        distinct_groups = {
            tuple(releases for entry in group if entry.steps and (releases := entry.releases))
            for group in self._grouped_by_rows()
        }
        curves = [
            np.sum([rdp.curve(sigma, rate, steps) for sigma, rate, steps in group], axis=0)
            for group in distinct_groups
            if group
        ]
        return np.max(curves, axis=0)


def _epsilon_against(entries: list[Entry], account: list[Entry], observer: Observer) -> float:
    """Return the ε of one set of rows against `observer`.

    `entries` are all that read those rows, and `account` those whose ε add up. An observer who
    knows no share of the noise faces more of it than was accounted, and so gets a smaller ε. Only
    the first entry is credited for sampling.
    """
    spent = sum(entry.epsilon for entry in account)
    first, *others = entries
    factor = first.sharing.against(observer)
    if factor == 1 or not first.releases or not all(entry.is_gaussian for entry in others):
        return spent
    from fl_dp.accounting.calibration import epsilon_with_more_noise

    precision = sum(entry.steps / entry.noise_multiplier**2 for entry in others)
    delta = sum(entry.delta for entry in account)
    accounted = Privacy(spent, delta, clip_norm=1, accountant="pld", composition="tight")
    return epsilon_with_more_noise(factor, *first.releases, precision, accounted)


def _with_covered(entry: Entry, group: list[Entry]) -> tuple[Term, ...]:
    """Return an entry's terms, with the events of the group's entries that its ε includes."""
    if not (covered := [other for other in group if other.purpose in entry.covers]):
        return entry.terms()
    (term,) = entry.terms()
    events = [term.event, *(other.terms()[0].event for other in covered)]
    exposed = sum(other.threshold_delta for other in covered)
    together = term._replace(event=composed(events), delta=term.delta - exposed)
    return (together, Term(None, 0.0, exposed)) if exposed else (together,)
