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

_MOST_TRACED = 4  # tracing an entry's ε over the rounds takes several times as long as calibration


@dataclass(frozen=True)
class Ledger:
    entries: tuple[Entry, ...] = ()

    def where(self, **wanted: Any) -> "Ledger":
        """The entries with these values, as in `where(rows="validation")`."""
        entries: Iterable[Entry] = self.entries
        for name, value in wanted.items():
            entries = [entry for entry in entries if getattr(entry, name) == value]
        return Ledger(tuple(entries))

    def find(self, purpose: str) -> Entry | None:
        return next((entry for entry in self.entries if entry.purpose == purpose), None)

    @property
    def training(self) -> Entry:
        """In one client's ledger, the entry of its mechanism."""
        return self.find("training") or Entry.unused()

    def epsilon(self, observer: Observer = "clients") -> float:
        """What the run, without any tuning, spends for its worst-off unit against this observer."""
        accounts = zip(self._by_rows(observer), self._accounts(observer), strict=True)
        totals = (_epsilon(entries, own, observer) for entries, own in accounts)
        return float(max(totals, default=0.0))

    def delta(self, observer: Observer = "clients") -> float:
        totals = (sum(entry.delta for entry in own) for own in self._accounts(observer))
        return max(totals, default=0.0)

    def by_round(self, rounds: int) -> np.ndarray:
        """`epsilon()` after each round."""
        accounts = {tuple((e.spent, e.rounds) for e in own): own for own in self._accounts()}
        loose = {e.spent: e for own in accounts.values() for e in own if e.trace}
        tight = {k: e.traced().spent for k, e in loose.items() if len(loose) <= _MOST_TRACED}
        curves = [
            np.sum([replace(e, spent=tight.get(e.spent, e.spent)).by_round(rounds) for e in own], 0)
            for own in accounts.values()
        ]
        return np.max([np.zeros(rounds), *curves], axis=0)

    def with_tuning(self, delta: float) -> tuple[float, float]:
        """(ε, δ) of the run and its trials together, whose noise must be independent. It is at
        the given δ if all their releases are Gaussian, and otherwise the plain sums."""
        from fl_dp.accounting import rdp

        seen = Ledger(tuple(entry for entry in self.entries if "outsider" in entry.seen_by))
        runs = [
            Ledger(tuple(replace(entry, trial=None) for entry in seen.where(trial=trial).entries))
            for trial in {entry.trial for entry in seen.entries}
        ]
        if all(entry.is_gaussian or not entry.steps for entry in seen.entries):
            return rdp.to_epsilon(np.sum([run._divergences() for run in runs], 0), delta), delta
        epsilon = sum(run.epsilon() for run in runs)
        return epsilon, sum(run.delta() for run in runs) if epsilon < math.inf else 0.0

    def event(self) -> Any:
        """One client's releases as a `dp_accounting` event, for an independent accountant."""
        import dp_accounting as events

        return events.ComposedDpEvent([entry.event() for entry in self.entries])

    def _by_rows(self, observer: Observer = "clients") -> list[list[Entry]]:
        found = defaultdict(list)
        for entry in self.entries:
            if entry.trial is None and observer in entry.seen_by:
                found[entry.rows, entry.client].append(entry)
        return list(found.values())

    def _accounts(self, observer: Observer = "clients") -> list[list[Entry]]:
        """For each set of rows, the entries whose ε and δ add up."""
        return [
            [entry for entry in own if not any(entry.purpose in other.covers for other in own)]
            for own in self._by_rows(observer)
        ]

    def _divergences(self) -> Any:
        from fl_dp.accounting import rdp

        distinct = {
            tuple((e.noise_multiplier, e.sample_rate, e.steps) for e in own if e.steps)
            for own in self._by_rows()
        }
        return np.max([np.sum([rdp.curve(*each) for each in own], 0) for own in distinct if own], 0)


def _epsilon(entries: list[Entry], account: list[Entry], observer: Observer) -> float:
    """Of one set of rows. An observer who knows no share of the noise faces more of it."""
    spent, first = sum(entry.epsilon for entry in account), entries[0]
    if (factor := first.sharing.against(observer)) == 1 or not all(e.is_gaussian for e in entries):
        return spent
    from fl_dp.accounting.calibration import epsilon_with_more_noise

    precision = sum(entry.steps / entry.noise_multiplier**2 for entry in entries[1:])
    releases = first.noise_multiplier, first.sample_rate, first.steps, precision
    delta = sum(entry.delta for entry in account)
    return epsilon_with_more_noise(factor, *releases, Privacy(spent, delta, 1, "pld", "tight"))
