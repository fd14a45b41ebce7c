"""What a description costs, and how its queries are put to simulated clients.

Nothing is trained, so all the rows are held out. The tables together are one Gaussian release of
them. Any estimate of the schema reads the same rows, so its ε and δ add to that release's.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from fl_dp.accounting.budget import Privacy
from fl_dp.accounting.costs import Gaussian
from fl_dp.accounting.entry import Entry
from fl_dp.accounting.ledger import Ledger
from fl_dp.cohort.counts import DESCRIPTION
from fl_dp.cohort.layout import MOST_GROUPS, Layout
from fl_dp.errors import require
from fl_dp.federated.trust import Trust
from fl_dp.gate.client import ClientPlan
from fl_dp.gate.gate import Gate
from fl_dp.gate.query import Answers, Ask, Public, Query
from fl_dp.gate.rows import Selection

SCHEMA_SHARE = 0.2  # of ε and δ, where some columns are not declared
NEIGHBOURS = "add_remove"
ROUND = 1


class CohortPlan:
    """The noise of a description, for clients of these sizes. It reads no row."""

    def __init__(
        self,
        layout: Layout,
        sizes: Sequence[int],
        privacy: Privacy,
        trust: Trust,
        schema: Entry | None,
    ) -> None:
        """`schema` is what an estimate of the schema has spent of the budget, if there was one."""
        self.layout, count = layout, len(sizes)
        self.trust = trust.among(count)
        if layout.by == "site":
            advice = f"there are {count:,}, and a table has room for {MOST_GROUPS}."
            require(count <= MOST_GROUPS, "--by", "site", advice)
            self.trust = Trust()  # each site's own counts are shown, so each needs all the noise
        budget = privacy.share(1 - schema.epsilon / privacy.epsilon) if schema else privacy
        entry = replace(Gaussian().calibrate(budget, 1), purpose=DESCRIPTION, rows="held_out")
        self.clients = [ClientPlan.without_training(*client) for client in enumerate(sizes)]
        if self.trust.shares_noise:
            entry = replace(entry, sharing=self.trust.sharing(count))
            self.clients = [replace(ClientPlan.without_training(0, sum(sizes)), members=count)]
        self.entry = entry
        self.ledger = Ledger((schema, entry) if schema else (entry,))

    def answers(self, ask: Ask) -> list[Answers]:
        """Ask for each of the layout's tables, which uses up the ledger's entry."""
        tables = zip(self.layout.queries, self.layout.shares, strict=True)
        return [ask(query, Public(ROUND), share) for query, share in tables]

    def simulated_gate(self, rows: np.ndarray, blank: np.ndarray, seed: int) -> Gate:
        """Return a gate that holds each client's coded rows in turn, one for each unit."""
        gate = Gate(Ledger((self.entry,)), seed, NEIGHBOURS)
        gate.hold("held_out", _ClientsRows(self.clients, rows, blank))
        return gate


@dataclass(frozen=True, eq=False)
class _ClientsRows:
    """The coded rows of all the simulated clients."""

    clients: Sequence[ClientPlan]
    rows: np.ndarray
    blank: np.ndarray

    def select(self, query: Query, public: Public) -> Selection:
        """Every client answers about all its rows."""
        ends = np.cumsum([0, *(client.size for client in self.clients)]).tolist()
        return Selection(self.clients, self.rows, ends, self.blank)
