"""The jobs that `baselines=true` puts beside each of a sweep's own."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import compress

from fl_dp.config.compose import Tree
from fl_dp.config.params import label
from fl_dp.config.setup import Setup
from fl_dp.errors import FlDpError

_CENTRALISED: Tree = {"nodes": 1, "partition": "iid", "privacy.budgets": {}}
_ALONE: Tree = {"algorithm": "local"}
# What needs a global model is left out where each client is alone.
_FEDERATED: Tree = {"constraint": "none", "algorithm.participation": 1, "privacy.clipping": "fixed"}


def baselines_of(setups: Sequence[Setup]) -> Iterator[Setup]:
    """No DP; then centralised and each client alone, both with DP and without."""
    wanting = [setup for setup in setups if setup.basics.baselines]
    for changes in ({}, _CENTRALISED, _ALONE):
        # With client-level DP, one client has no others to hide among.
        yield from (_vary(s, changes) for s in wanting if s.job.mechanism.unit == "record")
        yield from (_vary(setup, changes | _without_dp(setup)) for setup in wanting)


def _without_dp(setup: Setup) -> Tree:
    # Canaries audit the clipping, which training without DP lacks.
    return {"mechanism": "none"} | ({"audit": "none"} if setup.names["audit"] == "canary" else {})


def _vary(setup: Setup, changes: Tree) -> Setup:
    same_rows: Tree = {}  # and the same features, whatever the partition and the mechanism
    if (column := setup.schema.client_column) is not None:
        same_rows = {"dataset.client_column": column, "dataset.hold_out": setup.schema.hold_out}
    pinned = tuple(changes)
    if changes.items() >= _ALONE.items():
        job, pinned = setup.job, (*changes, *_FEDERATED)
        used = (
            job.unprotected.controllers,
            job.algorithm.participation < 1,
            job.privacy.clipping == "adaptive",
        )
        changes = changes | dict(compress(_FEDERATED.items(), used))
    try:
        return replace(setup.vary(changes | same_rows), pinned=pinned)
    except FlDpError as error:
        raise FlDpError(f"baselines=true cannot add {label(changes)}: {error}") from error
