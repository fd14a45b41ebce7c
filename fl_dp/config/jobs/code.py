"""The part of a job's id that its settings do not show: its parts' revisions, and users' code."""

from typing import Any, NamedTuple, cast

from fl_dp.config.jobs.setup import Setup
from fl_dp.data.reading import cells
from fl_dp.federated.job import Job
from fl_dp.identity import digest, own_code, revisions
from fl_dp.models.interface import Inputs


class Code(NamedTuple):
    digest: str  # empty if every part is built in, at its first revision
    of_model: str  # empty for a built-in model


def code_of(setup: Setup, features: Inputs, classes: int) -> Code:
    model, kinds = setup.job.model, [Job, *setup.kinds]
    of_model = "" if model.dense else cast(Any, model).digest(features, classes)
    found = [
        *own_code(kinds),
        *revisions(kinds),
        *(kind.__qualname__ for kind in setup.retargeted.values()),
        *filter(None, [of_model]),
    ]
    declared = {cells.fold(column) for column in setup.source.categories}
    if (
        setup.source.bounds
        or setup.schema.schema == "private"
        or cells.fold(setup.source.target) in declared
    ):
        found.append("encoding 2")  # the revision of what those settings mean
    if setup.own_loss:
        found.append(cast(Any, model).loss_digest(features, classes))
    return Code(digest(*found) if found else "", of_model)
