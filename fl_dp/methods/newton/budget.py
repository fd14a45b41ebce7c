"""How a private fit divides its budget among its sums.

Shares are of the precision, 1/σ², and add up to 1. An interval needs a Hessian and the gradients'
spread, which are matrices and so cost much. Where their noise would leave the terms without
numbers all the same, the fit asks for gradients alone, and predicts better for it. Two small sums
tell how far the limits on a row have shifted the terms.
"""

import math
from typing import NamedTuple

MEANS_SHARE, SECOND_MOMENT_SHARE = 0.05, 0.04
_CLEAR = 1.5  # standard deviations of noise, beyond the spread of the noise's own eigenvalues


class Budget(NamedTuple):
    """The sums that follow the whitening. The late gradients have all that the others leave."""

    early_share: float  # of each early gradient
    late_steps: int
    # The square of the gradient's bound, over that of a mean row. Below 1 most rows lose weight and
    # end up alike in length. That leaves less noise, and shifts the effects if the model is wrong.
    room: float
    first_hessian_share: float = 0.0
    last_hessian_share: float = 0.0
    spread_share: float = 0.0
    omitted_share: float = 0.0
    shapes_share: float = 0.0

    def late_share(self, early_steps: int) -> float:
        """The share of all the late gradients together, after so many early ones."""
        of_matrices = self.first_hessian_share + self.last_hessian_share + self.spread_share
        of_shift, of_early = self.omitted_share + self.shapes_share, early_steps * self.early_share
        return 1 - MEANS_SHARE - SECOND_MOMENT_SHARE - of_early - of_matrices - of_shift

    @property
    def gives_effects(self) -> bool:
        """Whether it pays for the matrices that an interval needs."""
        return self.last_hessian_share > 0


FOR_EFFECTS = Budget(
    early_share=0.013,
    late_steps=10,
    room=1.25,
    first_hessian_share=0.03,
    last_hessian_share=0.14,
    spread_share=0.07,
    omitted_share=0.025,
    shapes_share=0.015,
)
FOR_PREDICTION = Budget(early_share=0.025, late_steps=16, room=0.35)


def least_known_eigenvalue(noise: float, size: int) -> float:
    """The least eigenvalue that noise does not explain, in a symmetric matrix of this size."""
    return noise * (_CLEAR + math.sqrt(size / 2))
