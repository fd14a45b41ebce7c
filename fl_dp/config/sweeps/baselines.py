"""The jobs that `baselines=true` puts beside each of a sweep's own."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import compress

from fl_dp.config.composing.composer import Tree
from fl_dp.config.jobs.build import CENTRALISED, UNSET, same_rows
from fl_dp.config.jobs.setup import Setup
from fl_dp.data.sources.arrays import Arrays
from fl_dp.errors import FlDpError
from fl_dp.models.trees import TREE_LOSSES
from fl_dp.tracking.params import label

BASELINES_OF_A_JOB = 6  # at most

TREES = "boosted trees, no DP"
_TREES: Tree = CENTRALISED | {"model": "trees", "mechanism": "none", "rounds": 1, "trust": "local"}
_TREES |= {"algorithm": "fedavg", "algorithm.weighting": "size", "algorithm.participation": 1}
_TREES |= {"constraint": "none", "audit": "none", "tune": "none", "local_metrics": False}
_TREES |= {"training.class_weights": None}
_OF_TRAINING = "training.", "privacy.", "model.", "algorithm.", "engine", "device"
_ALONE: Tree = {"algorithm": "local"}
# What needs a global model is left out where each client is alone.
_FEDERATED: Tree = {"constraint": "none", "algorithm.participation": 1, "privacy.clipping": "fixed"}


def baseline_name(private: bool, centralised: bool, alone: bool) -> str:
    words = {"centralised": centralised, "each client alone": alone, "no DP": not private}
    return ", ".join(word for word, applies in words.items() if applies)


def baselines_of(setups: Sequence[Setup], named: bool = False) -> Iterator[Setup]:
    """No DP; then centralised and each client alone, both with DP and without; and trees."""
    wanting = [setup for setup in setups if setup.basics.baselines]
    trees = [_trees(setup, named) for setup in wanting if _suits_trees(setup)]
    for changes in ({}, CENTRALISED, _ALONE):
        if changes is _ALONE:  # a site that is left out has no model of its own
            wanting = [setup for setup in wanting if setup.schema.folds != "clients"]
        # With client-level DP, one client has no others to hide among.
        found = [_vary(s, changes) for s in wanting if changes and s.job.mechanism.unit == "record"]
        for setup in found + [_vary(s, changes | _without_dp(s)) for s in wanting]:
            private = setup.assembly.private
            name = baseline_name(private, changes is CENTRALISED, changes is _ALONE)
            yield replace(setup, baselines=(name,) if named else ())
    yield from trees


def _suits_trees(setup: Setup) -> bool:
    """They are the usual ceiling for a table, and no match for a network on raw arrays."""
    return setup.job.task.loss in TREE_LOSSES and not isinstance(setup.source, Arrays)


def _trees(setup: Setup, named: bool) -> Setup:
    """It has the job's rows and decision, and the defaults for all else."""
    changes = _TREES | same_rows(setup)
    changes["dataset.validation_fraction"] = setup.validation.validation_fraction
    dropped = (key for key in setup.axes if key.startswith(_OF_TRAINING) and key not in changes)
    trees = setup.vary(dict.fromkeys(dropped, UNSET) | changes)
    return replace(trees, baselines=(TREES,) if named else ())


def _without_dp(setup: Setup) -> Tree:
    # Canaries audit the clipping, which training without DP lacks.
    return {"mechanism": "none"} | ({"audit": "none"} if setup.names["audit"] == "canary" else {})


def _vary(setup: Setup, changes: Tree) -> Setup:
    pinned = tuple(changes)
    # One client has nobody to share noise with, and only joint steps change training without DP.
    alone = changes.keys() & {"nodes", "algorithm"}
    if setup.job.trust.shares_noise and (alone or not setup.assembly.steps_together):
        changes = changes | {"trust": "local"}
    if changes.items() >= _ALONE.items():
        job, pinned = setup.job, (*changes, *_FEDERATED)
        used = (
            setup.assembly.view.unprotected.controllers,
            job.algorithm.participation < 1,
            job.privacy.clipping == "adaptive",
        )
        changes = changes | dict(compress(_FEDERATED.items(), used))
    try:
        return replace(setup.vary(changes | same_rows(setup)), pinned=pinned)
    except FlDpError as error:
        raise FlDpError(f"baselines=true cannot add {label(changes)}: {error}") from error
