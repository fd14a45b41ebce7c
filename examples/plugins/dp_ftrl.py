"""DP-FTRL with tree aggregation (Kairouz et al. 2021), which takes no sample of the rows.

The steps are the leaves of a binary tree, and each node has one Gaussian. The running sum of the
gradients gets the noise of the few nodes that cover it. One tree spans all the rounds.
"""

from dataclasses import dataclass

from fl_dp.extend import Correlation, DpSgd


@dataclass(frozen=True)
class Tree(Correlation):
    """A step's Gaussian belongs to the largest node that ends with that step."""

    def gaussians(self, step):
        """The new node enters the running sum, and the nodes that it covers leave it."""
        weights, width = {step: 1.0}, 1
        while step & width:
            weights[step - width] = -1.0
            width *= 2
        return weights


@dataclass(frozen=True)
class DpFtrl(DpSgd):
    """fl_dp batches the rows in a fixed cycle, and works out the tree's sensitivity."""

    correlation = Tree()
