"""The coordinator's half of a cohort's description on real sites."""

from contextlib import closing
from pathlib import Path

import numpy as np

from fl_dp.cohort.estimates import estimate
from fl_dp.cohort.layout import By
from fl_dp.cohort.plan import CohortPlan
from fl_dp.config.parsing.overrides import Axes
from fl_dp.network.commands import write_study
from fl_dp.network.coordinator import Coordinator
from fl_dp.network.endpoint import CoordinatorFile
from fl_dp.network.masks import unmasked
from fl_dp.network.remote import Link, SiteQueries, arrays_in
from fl_dp.network.settings import DESCRIBE
from fl_dp.network.site_description import limit_of, plan_of
from fl_dp.network.terms import Terms
from fl_dp.network.wire import Message, Notice
from fl_dp.runner.description import store_description
from fl_dp.terminal import say
from fl_dp.tracking.runs import FINGERPRINT_TAG, STUDY_TAG, StoredRun
from fl_dp.tracking.store import Store


def write_for_sites(axes: Axes, by: By, network: Path, path: Path) -> None:
    """Write a description's study as a file for the sites to check and approve."""
    write_study(axes | {DESCRIBE: [by]}, CoordinatorFile.read(network).sites, path)


def describe_on_sites(axes: Axes, by: By, network: Path) -> tuple[Store, StoredRun]:
    """Describe the cohort of the sites that the `network` file names, unless that is done."""
    from fl_dp.network.transport import GrpcLink

    file = CoordinatorFile.read(network)
    describer = Describer(axes | {DESCRIBE: [by]}, file.sites)
    if run := describer.finished():
        say("This description was made before, so nothing more is spent.")
        return describer.store, run
    with closing(GrpcLink(file)) as link:
        say(f"Study {describer.terms.study[:8]} is listening on {file.listen_address}.")
        return describer.store, describer.describe(link)


class Describer(Coordinator):
    """Agrees a description with the sites, and asks them for it."""

    def describe(self, link: Link) -> StoredRun:
        """Return the stored run. After a restart, the sites repeat their answers at no cost."""
        self.settle_terms(link)
        terms, plan = self.terms, plan_of(self.terms)
        answers = plan.answers(_DescribedSites(terms, plan, link).ask)
        description = estimate(plan.layout, answers, terms.sites)
        tags = {STUDY_TAG: terms.study, FINGERPRINT_TAG: terms.study}
        run = store_description(self.store, terms.setup, plan, description, tags)
        link.tell(Message(Notice(finished=True).model_dump()).packed())
        return run


class _DescribedSites(SiteQueries):
    """Asks the sites a description's queries. Under a secure sum, they answer as one."""

    def __init__(self, terms: Terms, plan: CohortPlan, link: Link) -> None:
        super().__init__(terms, link)
        self._plan, self._ledger, self._clients = plan, plan.ledger, plan.clients

    def _values(
        self, replies: list[Message], purpose: str, sensitivity: float, share: float
    ) -> np.ndarray:
        if not self._plan.trust.shares_noise:
            return super()._values(replies, purpose, sensitivity, share)
        return unmasked(arrays_in(replies), limit_of(self._plan, sensitivity, share))[None]
