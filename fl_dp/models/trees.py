"""`model=trees`: boosted trees on the pooled rows without DP, as a ceiling to compare with.

Trees take no gradient steps, so no engine trains them. `engines.trees` grows them, and they are
kept as plain arrays, which run no code when they are loaded.
"""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, NoReturn

import numpy as np

from fl_dp.errors import FlDpError, require
from fl_dp.models.fitted import Head
from fl_dp.models.interface import Inputs, shape_of
from fl_dp.models.losses import (
    CROSS_ENTROPY,
    HAZARD,
    HAZARD_START,
    SQUARED_ERROR,
    CauseHazards,
    Hazard,
    Loss,
    softmax,
)
from fl_dp.needs import Need
from fl_dp.streams import Streams

# The losses that trees can be grown on, by the names under which a stored model has them.
_LOSSES: dict[str, Loss] = {
    "classes": CROSS_ENTROPY,
    "quantity": SQUARED_ERROR,
    "hazards": HAZARD,
    "rates": CauseHazards(1),
    "competing rates": CauseHazards(2),
}
TREE_LOSSES = tuple(_LOSSES.values())
LEAF = -1  # in place of the column that a node splits on
_LEAST_PROBABILITY = 1e-9


@dataclass(frozen=True)
class Trees:
    """`model=trees`. It has no settings, since the trees' sizes follow from the rows."""

    dense: ClassVar[bool] = True  # it is built in, and takes no loss or module of the user's
    linear: ClassVar[bool] = False
    needs: ClassVar = (Need.POOLED_ROWS,)

    def build(self, features: Inputs, outputs: int, loss: Loss = CROSS_ENTROPY) -> "Forest":
        """Describe the trees to grow for these sizes. A loss of the user's own is refused."""
        require(loss in TREE_LOSSES, "model", "trees", "it needs a built-in task.")
        return Forest(shape_of(features), outputs, loss)


@dataclass(frozen=True)
class Forest:
    """Boosted trees that have yet to be grown: what they are given, and what they are to learn.

    A job plans with it as with an `Architecture`. Since a plan and a round need some weights, it
    has a single one, which stays zero and which no prediction reads.
    """

    shape: tuple[int, ...]
    outputs: int
    loss: Loss

    def initial(self, streams: Streams) -> np.ndarray:
        """Return the one unused weight."""
        return np.zeros(1, np.float32)

    def order(self) -> np.ndarray:
        """Return the index of the one unused weight."""
        return np.zeros(1, np.int64)


class Ensemble(NamedTuple):
    """Sums of regression trees, with the nodes of all the trees in one table.

    A row goes to a node's second child if its input in that node's column is above the node's
    number, and otherwise to the first. A leaf's number is what it adds to its tree's sum.
    """

    baseline: np.ndarray  # (sums,): each sum before the first tree
    roots: np.ndarray  # (iterations, sums): the first node of each tree
    columns: np.ndarray  # (nodes,): the input that a node splits on, or LEAF
    numbers: np.ndarray  # (nodes,)
    children: np.ndarray  # (nodes, 2): they come after their parent in the table

    def sums(self, inputs: np.ndarray) -> np.ndarray:
        """Compute the (rows, sums) of (rows, inputs)."""
        from fl_dp.models.tree_walk import add_leaves

        if not self._can_be_walked(inputs.shape[1]):
            raise FlDpError("The stored trees are damaged, or do not fit the model's encoding.")
        sums = np.tile(self.baseline, (len(inputs), 1))
        inputs = np.ascontiguousarray(inputs, np.float32)
        add_leaves(sums, inputs, self.roots, self.columns, self.numbers, self.children)
        return sums

    def _can_be_walked(self, width: int) -> bool:
        """Whether every index is in range, and every path ends. The compiled loop trusts both."""
        nodes = len(self.columns)
        shapes = self.numbers.shape, self.children.shape, self.roots.shape[1:]
        if shapes != ((nodes,), (nodes, 2), self.baseline.shape):
            return False
        parents = np.flatnonzero(self.columns > LEAF)
        children = self.children[parents]
        return bool(
            (self.columns < width).all()
            and ((self.roots >= 0) & (self.roots < nodes)).all()
            and ((children > parents[:, None]) & (children < nodes)).all()
        )


@dataclass(frozen=True, eq=False)
class FittedTrees:
    """Grown trees, as a `Fitted` model. Their scores mean what a network's do for the same loss."""

    forest: Forest
    ensemble: Ensemble
    classes: tuple[int, ...] = ()  # for a classifier, those that its training rows had
    head: Head | None = None

    @classmethod
    def from_export(
        cls, description: dict[str, Any], arrays: dict[str, np.ndarray]
    ) -> "FittedTrees":
        """Make the model again from what `export` gave."""
        loss = _LOSSES[description["trees"]]
        forest = Forest(tuple(description["shape"]), description["outputs"], loss)
        return cls(forest, Ensemble(**arrays), tuple(description["classes"]))

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of a row before it is flattened."""
        return self.forest.shape

    def scores(self, features: np.ndarray) -> np.ndarray:
        """Compute the (rows, outputs) scores of (rows, features) in float32, after any head."""
        if self.forest.loss == CROSS_ENTROPY:
            scores = self._log_probabilities(features)
        elif isinstance(self.forest.loss, Hazard | CauseHazards):
            scores = self._hazard_scores(features, self.forest.loss)
        else:
            scores = self.ensemble.sums(features)
        if self.head:
            scores = scores @ np.array(self.head.matrix) + self.head.offsets
        return scores.astype(np.float32)

    def _log_probabilities(self, features: np.ndarray) -> np.ndarray:
        """A class that no training row had gets the least probability."""
        logits = self.ensemble.sums(features)
        if logits.shape[1] == 1:  # which is the log-odds of the second class
            logits = np.pad(logits, ((0, 0), (1, 0)))
        probabilities = np.zeros((len(features), self.forest.outputs))
        probabilities[:, self.classes] = softmax(logits)[:, : len(self.classes)]
        return np.log(probabilities.clip(min=_LEAST_PROBABILITY))

    def _hazard_scores(self, features: np.ndarray, loss: Hazard | CauseHazards) -> np.ndarray:
        """Find the scores that the loss turns into the trees' log-odds for each output."""
        outputs = self.forest.outputs
        inputs = np.pad(features, ((0, 0), (0, 1)))  # the last one is the output's index
        log_odds = np.empty((len(features), outputs))
        for output in range(outputs):
            inputs[:, -1] = output
            log_odds[:, output] = self.ensemble.sums(inputs)[:, 0]
        if isinstance(loss, CauseHazards):  # whose trees give a hazard's logarithm
            hazards = np.exp(log_odds)
            log_odds = hazards + np.log(-np.expm1(-hazards))
        mixing = loss.log_odds(np.eye(outputs)) - HAZARD_START
        return (log_odds - HAZARD_START) @ np.linalg.inv(mixing)

    def with_head(self, head: Head) -> "FittedTrees":
        """Return the same trees, with this map after their scores."""
        return replace(self, head=head)

    def export(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """Return what the trees predict, and the arrays of their `Ensemble`."""
        names = {loss: name for name, loss in _LOSSES.items()}
        description = {
            "trees": names[self.forest.loss],
            "shape": list(self.forest.shape),
            "outputs": self.forest.outputs,
            "classes": list(self.classes),
        }
        return description, self.ensemble._asdict()

    def module(self) -> NoReturn:
        """Refuse, since trees are not made of PyTorch's layers."""
        raise FlDpError("model=trees has no PyTorch module; use predict or predict_proba.")
