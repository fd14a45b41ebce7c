"""The compiled loop that sends rows down decision trees. Importing it imports Numba."""

import numpy as np

from fl_dp.compiling import compiled


@compiled
def add_leaves(
    sums: np.ndarray,
    inputs: np.ndarray,
    roots: np.ndarray,
    columns: np.ndarray,
    numbers: np.ndarray,
    children: np.ndarray,
) -> None:
    """Add the value of each leaf that a row reaches to its `sums`, of (rows, sums).

    `inputs` is (rows, inputs), and the other arrays are those of `trees.Ensemble`. No index is
    checked here.
    """
    for row in range(len(inputs)):
        for iteration in range(len(roots)):
            for output in range(roots.shape[1]):
                node = roots[iteration, output]
                while columns[node] >= 0:
                    goes_right = inputs[row, columns[node]] > numbers[node]
                    node = children[node, 1 if goes_right else 0]
                sums[row, output] += numbers[node]
