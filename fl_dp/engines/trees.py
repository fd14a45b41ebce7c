"""Grows the trees of `model=trees`, by scikit-learn's histogram gradient boosting, on the host."""

from functools import partial
from importlib.metadata import version
from typing import Any

import numpy as np

from fl_dp.data.dataset import Split
from fl_dp.engines.lane import blanks_of
from fl_dp.errors import FlDpError
from fl_dp.models.losses import CROSS_ENTROPY, CauseHazards, Hazard
from fl_dp.models.trees import LEAF, Ensemble, FittedTrees, Forest
from fl_dp.streams import Streams

_MOST_CELLS = 2 * 10**8  # of the training rows; beyond this, a random part of them is used
_ROWS_FOR_A_LEAF = 2000
_FEWEST_LEAVES, _MOST_LEAVES = 4, 31
_LEAST_TO_STOP_EARLY = 10  # rows of each class, so that a tenth of them can say when to stop
_ROWS_COMPARED = 100  # on which the copied trees must agree with scikit-learn


def grow_trees(forest: Forest, train: Split, rows: np.ndarray, streams: Streams) -> FittedTrees:
    """Fit boosted trees to the training rows with these indices, leaving out any blank ones.

    The same rows and streams give the same trees.
    """
    generator = streams.generator("trees")
    copies = forest.outputs if isinstance(forest.loss, Hazard | CauseHazards) else 1
    most_rows = _MOST_CELLS // (train.features.shape[1] * copies)
    usable = rows[~blanks_of(train)[rows]]
    sample = train[np.sort(generator.permutation(usable)[:most_rows])]
    seed = int(generator.integers(2**31))

    inputs, weights = np.asarray(sample.features), None
    classes: tuple[int, ...] = ()
    if forest.loss == CROSS_ENTROPY:
        targets = sample.labels
        classes = tuple(np.unique(targets).tolist())
    elif isinstance(forest.loss, Hazard | CauseHazards):
        inputs, targets, weights = _by_interval(sample, forest.loss, forest.outputs)
    else:
        targets = sample.targets(1)[:, 0]
    booster = _boosted(inputs, targets, weights, seed)
    return FittedTrees(forest, ensemble_of(booster, inputs[:_ROWS_COMPARED]), classes)


def _by_interval(
    rows: Split, loss: Hazard | CauseHazards, outputs: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Repeat each row for every output's interval in which it was at risk, with that output's index
    as its last input.

    The result is those inputs, their targets, and the part of the interval for which the row was at
    risk. A target is whether the event came then, or for `CauseHazards` the rate of that.
    """
    exposed, events = loss.exposure(np.zeros((len(rows), outputs)), rows.targets(outputs))
    row, output = np.nonzero(exposed > 0)
    inputs = np.column_stack([np.asarray(rows.features)[row], output])
    exposed, events = exposed[row, output], events[row, output]
    if isinstance(loss, CauseHazards):
        return inputs, events / exposed, exposed
    return inputs, (events > 0).astype(int), exposed


def _boosted(inputs: np.ndarray, targets: np.ndarray, weights: np.ndarray | None, seed: int) -> Any:
    """Fit scikit-learn's classifier if the targets are integers, and otherwise its regressor.

    Numbers with weights are rates, and get the Poisson loss.
    """
    from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

    if targets.dtype.kind == "i":
        kind = HistGradientBoostingClassifier
        fewest_rows = np.unique(targets, return_counts=True)[1].min()
    elif weights is not None:
        kind = partial(HistGradientBoostingRegressor, loss="poisson")
        fewest_rows = np.count_nonzero(targets)
    else:
        kind = HistGradientBoostingRegressor
        fewest_rows = len(targets)
    stops_early = bool(fewest_rows >= _LEAST_TO_STOP_EARLY)
    booster = kind(
        max_iter=500 if stops_early else 50,
        max_leaf_nodes=int(np.clip(len(inputs) // _ROWS_FOR_A_LEAF, _FEWEST_LEAVES, _MOST_LEAVES)),
        l2_regularization=1,
        early_stopping=stops_early,
        random_state=seed,
    )
    return booster.fit(inputs, targets, weights)


def ensemble_of(booster: Any, inputs: np.ndarray) -> Ensemble:
    """Copy the trees of a fitted scikit-learn booster, whose inputs are all finite numbers.

    scikit-learn has no public way to read these trees, and a pickle would run code and open only
    in the same version. So the copy rests on two private attributes, and is refused unless it
    gives the booster's own predictions for `inputs`.
    """
    refusal = FlDpError(
        f"model=trees cannot read the trees of scikit-learn {version('scikit-learn')}. Install an "
        "earlier version of it."
    )
    try:
        ensemble = _copied(booster)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise refusal from error
    sums = getattr(booster, "decision_function", booster.predict)(inputs)
    if booster.loss == "poisson":
        sums = np.log(sums)
    if not np.allclose(ensemble.sums(inputs), sums.reshape(len(inputs), -1)):
        raise refusal
    return ensemble


def _copied(booster: Any) -> Ensemble:
    trees = [tree.nodes for iteration in booster._predictors for tree in iteration]
    sizes = [len(tree) for tree in trees]
    roots = np.cumsum([0, *sizes[:-1]], dtype=np.int64)
    nodes = np.concatenate(trees)
    is_leaf = nodes["is_leaf"].astype(bool)
    within_tree = np.column_stack([nodes["left"], nodes["right"]])
    return Ensemble(
        baseline=booster._baseline_prediction.ravel().astype(np.float64),
        roots=roots.reshape(-1, booster.n_trees_per_iteration_),
        columns=np.where(is_leaf, LEAF, nodes["feature_idx"]).astype(np.int64),
        numbers=np.where(is_leaf, nodes["value"], nodes["num_threshold"]),
        children=within_tree + np.repeat(roots, sizes)[:, None],
    )
