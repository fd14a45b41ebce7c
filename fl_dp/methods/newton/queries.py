"""The sums that Newton's method asks for.

Clipping a gradient would bias the coefficients, since its length depends on the outcome. So each
row gets a weight that keeps its parts within their bounds whatever its outcome is, and that is 1
for most rows (Mallows' weights; Avella-Medina, Bradshaw and Loh 2023). The guarantee does not rest
on this, since the gate clips every part all the same.

The public arrays are:

- `basis`, of (inputs + 1, inputs), which takes a row's inputs and a 1 to its whitened inputs;
- `skipped`, of (inputs + 1,), which takes them to at least 1 if the row is to have no weight;
- `point`, the scaled intercepts and then the whitened inputs' coefficients;
- `bounds`, a `Bounds`;
- `residual`, up to which a quantity's residual counts in full, even in the longest row;
- `followed`, for how many of its lengths each interval of time counts; 0 leaves it out.
"""

import math
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from fl_dp.data.dataset import Split
from fl_dp.gate.moments import Moment, OuterProducts
from fl_dp.gate.query import Arrays, Query
from fl_dp.methods.newton.families import Derivatives, Family

LARGEST_NUMBER = 2.5  # a standardised number counts up to this size in the first sums
RESIDUALS_PART = 0.25  # of a gradient's message, for the size of a quantity's residuals


class Bounds(NamedTuple):
    """The most that one row may add."""

    gradient: float  # in length
    curvature: float  # in trace
    spread: float  # the length of a gradient in `Spread`, which shortens the few longer ones


def intercept_scale(family: Family) -> float:
    """The input that goes with each intercept, which makes the intercepts about white too."""
    return math.sqrt(family.intercepts)


def gradient_part(family: Family) -> float:
    """The length in its message of a gradient that reaches its bound."""
    return 1.0 if family.is_ratio else math.sqrt(1 - RESIDUALS_PART**2)


def _inputs(rows: Split, public: Arrays) -> tuple[np.ndarray, np.ndarray]:
    """The rows' inputs in the public basis, and whether each row counts."""
    features, basis, skipped = np.asarray(rows.features, float), public["basis"], public["skipped"]
    return features @ basis[:-1] + basis[-1], features @ skipped[:-1] + skipped[-1] < 0.5


@dataclass(frozen=True)
class Means(Moment):
    """The sums of the inputs, of the numbers' squares, and of the family's outcomes.

    It gets `numbers`, which is 1 for each input that is a standardised number, and `length`.
    """

    family: Family

    key = "newton means"
    purpose = "training"

    def factors(self, rows: Split, public: Arrays) -> np.ndarray:
        inputs, numbers = _inputs(rows, public)[0], public["numbers"]
        inputs = (inputs / np.where(numbers > 0, LARGEST_NUMBER, 1)).clip(-1, 1)
        parts = inputs, numbers * inputs**2, self.family.outcomes(rows)
        return np.hstack(parts) / public["length"]


@dataclass(frozen=True)
class SecondMoment(OuterProducts):
    """The sum of the inputs' outer products, with rows that are longer than `length` shortened."""

    key = "newton second moment"
    purpose = "training"

    def factors(self, rows: Split, public: Arrays) -> np.ndarray:
        inputs, counts = _inputs(rows, public)
        return (inputs * (counts / public["length"])[:, None])[:, None]


class _Weighted(NamedTuple):
    """Some rows at the public point, as all the derivatives see them."""

    inputs: np.ndarray
    derivatives: Derivatives
    weights: np.ndarray
    scale: float
    bounds: Bounds

    @classmethod
    def of(cls, family: Family, rows: Split, public: Arrays) -> "_Weighted":
        inputs, counts = _inputs(rows, public)
        # The bounds stay NumPy's numbers, since Python's would raise an error if one were zero.
        bounds, scale = Bounds(*public["bounds"].astype(float)), intercept_scale(family)
        intercepts, coefficients = np.split(public["point"], [family.intercepts])
        predictors = scale * intercepts + (inputs @ coefficients)[:, None]
        squares = np.einsum("ij,ij->i", inputs, inputs)
        limits = np.maximum(public["residual"], bounds.gradient / np.sqrt(squares + scale**2))
        derivatives = family.derivatives(rows, predictors, {**public, "residual": limits})
        longest = np.sqrt(
            derivatives.most_slope**2 * squares + (scale * derivatives.most_length) ** 2
        )
        most_trace = derivatives.most_curvature * (squares + scale**2)
        excess = np.maximum(longest / bounds.gradient, most_trace / bounds.curvature)
        return cls(inputs, derivatives, counts / excess.clip(min=1), scale, bounds)

    @property
    def gradients(self) -> np.ndarray:
        """Each row's weighted gradient, in units of its bound."""
        slopes = self.derivatives.slopes * (self.weights / self.bounds.gradient)[:, None]
        return np.hstack([self.scale * slopes, slopes.sum(axis=1)[:, None] * self.inputs])


@dataclass(frozen=True)
class Gradient(Moment):
    """The sum of the gradients. A last number has a quantity's squared residuals."""

    family: Family

    key = "newton gradient"
    purpose = "training"

    def factors(self, rows: Split, public: Arrays) -> np.ndarray:
        weighted = _Weighted.of(self.family, rows, public)
        squares = np.zeros(len(rows))
        if not self.family.is_ratio:
            residuals = weighted.derivatives.slopes[:, 0] / public["residual"]
            squares = RESIDUALS_PART * (residuals**2).clip(max=1) * (weighted.weights > 0)
        return np.column_stack([gradient_part(self.family) * weighted.gradients, squares])


@dataclass(frozen=True)
class Hessian(OuterProducts):
    """The sum of the weighted Hessians."""

    family: Family

    key = "newton hessian"
    purpose = "training"

    def factors(self, rows: Split, public: Arrays) -> np.ndarray:
        weighted, count = _Weighted.of(self.family, rows, public), self.family.intercepts
        cells = np.empty((len(rows), count, count + weighted.inputs.shape[1]))
        cells[:, :, :count] = weighted.scale * np.eye(count)
        cells[:, :, count:] = weighted.inputs[:, None]
        curvatures = weighted.derivatives.curvatures * weighted.weights[:, None]
        return cells * np.sqrt(curvatures / weighted.bounds.curvature)[:, :, None]


@dataclass(frozen=True)
class Spread(OuterProducts):
    """The sum of the outer products of the people's gradients: the middle of the sandwich."""

    family: Family

    key = "newton spread"
    purpose = "training"
    of_means: ClassVar = True

    def factors(self, rows: Split, public: Arrays) -> np.ndarray:
        weighted = _Weighted.of(self.family, rows, public)
        return weighted.gradients[:, None] * (weighted.bounds.gradient / weighted.bounds.spread)


def planned(family: Family, inputs: int) -> list[tuple[Query, Arrays]]:
    """Every query of a fit to so many inputs, each with public arrays of the right shapes."""
    rows = {"basis": np.eye(inputs + 1, inputs), "skipped": np.zeros(inputs + 1)}
    moments = rows | {"length": np.ones(1)}
    at_a_point = rows | {"point": np.zeros(family.intercepts + inputs), "bounds": np.ones(3)}
    at_a_point |= {"residual": np.ones(1), "followed": np.ones(family.intercepts)}
    return [
        (Means(family), moments | {"numbers": np.ones(inputs)}),
        (SecondMoment(), moments),
        *((kind(family), at_a_point) for kind in (Gradient, Hessian, Spread)),
    ]
