"""The jobs that `baselines=true` puts beside each of a sweep's own."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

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
_TREES |= {"training.class_weights": None, "training.augment": None, "training.augmentations": 1}
# The starts of the keys that mean nothing to boosted trees.
_OF_TRAINING = "training.", "privacy.", "model.", "algorithm.", "engine", "device"
_ALONE: Tree = {"algorithm": "local"}
# What needs a global model is left out where each client is alone.
_FEDERATED: Tree = {"constraint": "none", "algorithm.participation": 1, "privacy.clipping": "fixed"}


def baseline_name(private: bool, centralised: bool, alone: bool) -> str:
    """Name a baseline by how it differs from its job, as in "centralised, no DP"."""
    words = {"centralised": centralised, "each client alone": alone, "no DP": not private}
    return ", ".join(word for word, applies in words.items() if applies)


def baselines_of(setups: Sequence[Setup], named: bool = False) -> Iterator[Setup]:
    """Yield the baselines of the jobs that ask for them. With `named`, each carries its name.

    They are the job without DP; the job centralised, and with each client alone, both with DP and
    without; and boosted trees.
    """
    wanting = [setup for setup in setups if setup.basics.baselines]
    trees = [_trees(setup, named) for setup in wanting if _suits_trees(setup)]
    for changes in ({}, CENTRALISED, _ALONE):
        if changes is _ALONE:  # a site that is left out has no model of its own
            wanting = [setup for setup in wanting if setup.schema.folds != "clients"]
        # With client-level DP, one client has no others to hide among.
        with_dp = [
            _vary(s, changes) for s in wanting if changes and s.job.mechanism.unit == "record"
        ]
        without_dp = [_vary(setup, changes | _without_dp(setup)) for setup in wanting]
        for setup in with_dp + without_dp:
            name = baseline_name(setup.assembly.private, changes is CENTRALISED, changes is _ALONE)
            yield replace(setup, baselines=(name,) if named else ())
    yield from trees


def _suits_trees(setup: Setup) -> bool:
    """Say whether trees are a fair ceiling. On raw arrays they are no match for a network."""
    return setup.job.task.loss in TREE_LOSSES and not isinstance(setup.source, Arrays)


def _trees(setup: Setup, named: bool) -> Setup:
    """Return boosted trees with the job's rows and decision, and the defaults for all else."""
    changes = _TREES | same_rows(setup)
    changes["dataset.validation_fraction"] = setup.validation.validation_fraction
    dropped = (key for key in setup.axes if key.startswith(_OF_TRAINING) and key not in changes)
    trees = setup.vary(dict.fromkeys(dropped, UNSET) | changes)
    return replace(trees, baselines=(TREES,) if named else ())


def _without_dp(setup: Setup) -> Tree:
    changes: Tree = {"mechanism": "none"}
    if setup.names["audit"] == "canary":  # it audits the clipping, which training without DP lacks
        changes["audit"] = "none"
    return changes


def _vary(setup: Setup, changes: Tree) -> Setup:
    """Return a job with a baseline's changes, and without the settings that those rule out."""
    pinned = tuple(changes)
    # One client has nobody to share noise with, and only joint steps change training without DP.
    alone = changes.keys() & {"nodes", "algorithm"}
    if setup.job.trust.shares_noise and (alone or not setup.assembly.steps_together):
        changes = changes | {"trust": "local"}
    if changes.items() >= _ALONE.items():
        pinned = (*changes, *_FEDERATED)
        in_use = {
            "constraint": setup.assembly.view.unprotected.controllers,
            "algorithm.participation": setup.job.algorithm.participation < 1,
            "privacy.clipping": setup.job.privacy.clipping == "adaptive",
        }
        changes = changes | {key: value for key, value in _FEDERATED.items() if in_use[key]}
    try:
        return replace(setup.vary(changes | same_rows(setup)), pinned=pinned)
    except FlDpError as error:
        raise FlDpError(f"baselines=true cannot add {label(changes)}: {error}") from error
