"""The example of DP-FTRL, and strategies as dense matrices, built from their definitions."""

import runpy
from pathlib import Path

import numpy as np
from scipy.linalg import toeplitz

# By its path, since Opacus installs a package named `examples`.
EXAMPLE = Path(__file__).parents[1] / "examples" / "plugins" / "dp_ftrl.py"
_NAMES = runpy.run_path(str(EXAMPLE))
Tree, DpFtrl = _NAMES["Tree"], _NAMES["DpFtrl"]


def tree_strategy(steps):
    """A row for each node that some running sum reads, which marks the steps below that node."""
    nodes = set()
    for length in range(1, steps + 1):
        start = 0
        for level in reversed(range(length.bit_length())):
            if length >> level & 1:
                nodes.add((start + 2**level, start))
                start += 2**level
    return np.array(
        [[start <= i < end for i in range(steps)] for end, start in sorted(nodes)], float
    )


def banded_strategy(cycle):
    column = cycle.correlation.column
    return np.tril(toeplitz(np.pad(column, (0, cycle.steps - len(column)))))
