"""A cohort's description on real sites: the plan that all parties work out, and a site's half.

It is a study whose settings have `describe`, and is approved, charged and logged as any other. It
trains nothing, so all of a site's rows are held out. A person is their first row.
"""

from collections.abc import Callable

import numpy as np
import pandas as pd
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from fl_dp.accounting.ledger import Ledger
from fl_dp.cohort.counts import DESCRIPTION
from fl_dp.cohort.layout import Layout
from fl_dp.cohort.plan import NEIGHBOURS, CohortPlan
from fl_dp.data.reading import cells
from fl_dp.gate.gate import Gate
from fl_dp.gate.query import Arrays, Public, Query
from fl_dp.gate.rows import FixedRows
from fl_dp.gate.sums import sensitivity_of
from fl_dp.network import tables
from fl_dp.network.files import SiteFile
from fl_dp.network.masks import Masks, sum_limit
from fl_dp.network.settings import DESCRIBE
from fl_dp.network.site_study import SiteStudy
from fl_dp.network.site_table import SiteTable
from fl_dp.network.spending import Charge, Spending
from fl_dp.network.terms import Terms
from fl_dp.network.wire import Message, Request


def plan_of(terms: Terms) -> CohortPlan:
    """Return the plan that follows from complete terms. It reads no row."""
    setup = terms.setup
    no_rows = pd.DataFrame(columns=tables.columns_of(setup), dtype="str")
    data = tables.table_of(setup, no_rows, np.zeros(0, bool), tables.declarations(setup))
    layout = Layout(data, setup.schema, terms.settings[DESCRIBE], terms.estimated)
    schema = terms.schema_entry if terms.estimated else None
    plan = CohortPlan(layout, terms.sizes, setup.job.privacy, setup.job.trust, schema)
    if plan.trust.shares_noise:  # to refuse a grid that is too coarse, in good time
        limit_of(plan, 1.0, max(layout.shares))
    return plan


def limit_of(plan: CohortPlan, sensitivity: float, share: float) -> float:
    """Return the largest number that a secure sum of the plan can hold, which sets its grid."""
    return sum_limit(plan.entry, plan.clients[0].size, sensitivity, share)


class SiteDescription(SiteStudy):
    """A description that a site has joined. It has a plan once the terms are complete."""

    def __init__(
        self,
        terms: Terms,
        plan: CohortPlan | None,
        file: SiteFile,
        table: SiteTable,
        spending: Spending,
        mask_key: X25519PrivateKey | None,
        seed: int,
    ) -> None:
        self._plan = plan
        super().__init__(terms, None, file, table, spending, mask_key, seed)
        if not plan:
            return
        setup, firsts = terms.setup, np.unique(table.units, return_index=True)[1]
        frame = cells.without_marks(table.frame, tables.marks(setup)).iloc[firsts]
        notation = file.table.decimal_mark, file.table.date_order or "dmy"
        declared = tables.declarations(setup, *notation)
        data = tables.table_of(setup, frame, np.zeros(len(frame), bool), declared)
        self._gate = Gate(Ledger((plan.entry,)), seed, NEIGHBOURS)
        self._gate.hold("held_out", FixedRows(self._index, plan.layout.coded(data)))
        self._queries = {query.key: (query, {}) for query in plan.layout.queries}
        if plan.trust.shares_noise and mask_key:
            peers = {name: file.peers[name] for name in terms.sites if name != file.name}
            self._masks = Masks(file.name, mask_key, peers)
        self._say_joined(f"{len(frame):,} to describe", data.notes)

    def _sides(self, table: SiteTable) -> tuple[np.ndarray, np.ndarray]:
        """Both of the sizes that it gives are of all its rows."""
        every_row = np.ones(len(table.units), bool)
        return every_row, every_row

    def _costs(self, split: str) -> dict[str, Charge]:
        if not self._plan:
            return super()._costs(split)
        cost = self._plan.entry.epsilon, self._plan.entry.delta
        agreed = self._terms_digest.hexdigest()
        # The schema's charge names the same rows, so the two add up.
        return {
            DESCRIPTION: Charge(self.terms.study, DESCRIPTION, "held-out", *cost, split, agreed)
        }

    def release(
        self, request: Request, message: Message, packed: bytes, permit: Callable[[bool], None]
    ) -> bytes:
        """The reply to a request. The last is the one that uses up the description's noise."""
        reply = super().release(request, message, packed, permit)
        if self._plan:
            noise = self._gate.private_sum(self._index, request.round, DESCRIPTION)
            self.is_complete |= noise.is_drawn
        return reply

    def _answer(
        self, query: Query, like: Arrays, request: Request, message: Message
    ) -> Callable[[bytes], Message]:
        plan = self._plan
        if not (plan and plan.trust.shares_noise):
            return super()._answer(query, like, request, message)

        def masked_answer(request_digest: bytes) -> Message:
            (values,) = self._gate.ask(query, Public(request.round), request.share).values
            limit = limit_of(plan, sensitivity_of(query, NEIGHBOURS), request.share)
            return Message({}, {"values": self._masks.masked(values, limit, request_digest)})

        return masked_answer
