"""The gate, which alone holds private rows and alone draws noise.

`ask` releases Σ clip(query(row)) + N(0, σ²·sensitivity²/share) for each client. The σ, the set of
rows and the number of releases in a round are those of the ledger's entry for the query's purpose.
So however often a query is asked, all the answers together are the Gaussian releases that the
ledger has charged for.
"""

from collections import defaultdict
from functools import partial

import numpy as np
import pandas as pd

from fl_dp.accounting.entry import Entry, Rows
from fl_dp.accounting.ledger import Ledger
from fl_dp.arrays import namespace
from fl_dp.gate.client import SERVER
from fl_dp.gate.private_sum import PrivateSum, RoundsDraws, UnchargedError
from fl_dp.gate.query import Answers, KeyCounts, Public, Query
from fl_dp.gate.rows import PrivateRows
from fl_dp.gate.sums import bounded_sums, key_counts, sensitivity_of
from fl_dp.streams import Streams


class Gate:
    """Answers queries about the rows that it holds, within one ledger."""

    def __init__(self, ledger: Ledger, seed: int, neighbours: str, private: bool = True) -> None:
        """A gate that is not `private` serves a job without DP, and answers exactly."""
        self._seed, self._neighbours, self._private = seed, neighbours, private
        self._entries: dict[tuple[str, int | None], Entry] = {}
        for entry in ledger.entries:
            if entry.trial is None and entry.steps:
                self._entries[entry.purpose, entry.client] = entry
                # Clients that are all in one sum have the same entry, which the server draws.
                self._entries.setdefault((entry.purpose, SERVER), entry)
        self._rows: dict[Rows, PrivateRows] = {}
        self._sums: dict[tuple[str, int, int], PrivateSum] = {}
        self._draws: dict[int, RoundsDraws] = defaultdict(partial(RoundsDraws, {}))
        self._last_closed = -1

    def hold(self, kind: Rows, rows: PrivateRows) -> None:
        """Take the rows that the ledger's entries of this kind are about."""
        self._rows[kind] = rows

    def ask(self, query: Query, public: Public, share: float = 1.0) -> Answers:
        """Each client's noisy answer, which takes `share` of one of its entry's releases."""
        kind = self._entry(query.purpose, SERVER).rows if self._private else "training"
        if kind not in self._rows:
            raise UnchargedError(f"no query can read the {kind} rows here")
        selection = self._rows[kind].select(query, public)
        clients, stds = selection.clients, np.zeros(len(selection.clients))
        if not self._private:
            return Answers(clients, bounded_sums(query, selection, public.arrays), stds)

        sensitivity = sensitivity_of(query, self._neighbours)
        noises = [self.private_sum(each.index, public.round, query.purpose) for each in clients]
        for noise in noises:
            noise.require_left(share)
        if isinstance(query, KeyCounts):
            counts = key_counts(query, selection.rows)
            exact = counts.to_numpy(float)[None]
        else:
            exact = bounded_sums(query, selection, public.arrays)

        values = []
        for place, (client, noise) in enumerate(zip(clients, noises, strict=True)):
            alone = client.members == 1
            stds[place] = noise.std(sensitivity, share, one_client=alone)
            values.append(
                noise.release(exact[place], sensitivity, share, query.stream, one_client=alone)
            )
        if isinstance(query, KeyCounts):
            noisy_counts = pd.Series(values[0], counts.index, name="rows")
            return Answers(clients, [_common(noisy_counts, stds[0], query.exposure)], stds)
        return Answers(clients, namespace(values[0]).stack(values), stds)

    def private_sum(self, client: int, round: int, purpose: str = "training") -> PrivateSum:
        """The `PrivateSum` for this client, round and purpose, which is made on first use."""
        if (key := (purpose, client, round)) not in self._sums:
            entry = self._entry(purpose, client)
            if round <= self._last_closed or not entry.covers_round(round):
                raise UnchargedError(f"the ledger does not cover {purpose} in round {round}")
            if client == SERVER and not self._is_alike_for_all(entry):
                raise UnchargedError(
                    f"the clients' entries for {purpose} differ, as under privacy.budgets, so one "
                    "noise on their sum cannot serve them all"
                )
            self._sums[key] = self._opened(entry, client, round)
        return self._sums[key]

    def close(self, round: int) -> None:
        """End a round. Nothing can be drawn for it, or for an earlier one, from here on."""
        self._last_closed = max(round, self._last_closed)
        self._sums = {key: noise for key, noise in self._sums.items() if key[2] > round}
        self._draws.pop(round, None)

    def _opened(self, entry: Entry, client: int, round: int) -> PrivateSum:
        return PrivateSum(entry, Streams(self._seed, client, round), self._draws[round])

    def _is_alike_for_all(self, entry: Entry) -> bool:
        def noise_of(each: Entry) -> tuple[object, ...]:
            return each.noise_multiplier, each.sample_rate, each.steps, each.rounds, each.cycle

        others = (each for each in self._entries.values() if each.purpose == entry.purpose)
        return all(noise_of(each) == noise_of(entry) for each in others)

    def _entry(self, purpose: str, client: int) -> Entry:
        entry = self._entries.get((purpose, client)) or self._entries.get((purpose, None))
        if not entry:
            raise UnchargedError(f"the ledger does not cover {purpose}")
        return entry


def _common(noisy_counts: pd.Series, std: float, exposure: float) -> pd.DataFrame:
    """The keys whose noisy count is clearly more than one row's, with that count as `rows`."""
    from scipy.special import ndtri

    return noisy_counts[noisy_counts > 1 - std * ndtri(exposure)].reset_index()
