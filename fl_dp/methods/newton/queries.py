"""The sums that Newton's method asks for.

Clipping a gradient would bias the coefficients, since its length depends on the outcome. So each
row gets a weight that keeps its gradient within the bound whatever its outcome is (Mallows'
weights; Avella-Medina, Bradshaw and Loh 2023). The guarantee does not rest on this, since the gate
clips every part all the same. It does shorten some rows' Hessians, which only widens the intervals.
Where the model is wrong the weights do shift the coefficients, which `shift.py` allows for.

A level can be set apart. Its rows then add to that level's own coefficient and to no other, so they
bias no other term, however rough that coefficient is, and the whole of their bound goes to it.

The public arrays are:

- `basis`, of (inputs + 1, inputs), which takes a row's inputs and a 1 to its whitened inputs;
- `apart`, which is 1 for each whitened input that marks a level that is set apart;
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
from fl_dp.gate.moments import Factors, Inputs, Moment, OuterProducts, OuterProductsOfMeans
from fl_dp.gate.query import Arrays, Query
from fl_dp.methods.newton.families import Derivatives, Family, Limits, Predictor

NO_LIMIT = 1e6  # for a length, a residual or a time, without DP
LARGEST_NUMBER = 2.5  # a standardised number counts up to this size in the first sums
RESIDUALS_PART = 0.25  # of a gradient's message, for the size of a quantity's residuals
_NEAR_THE_MEAN = 0.25  # standard deviations, within which a value is partly on either side of it


class Bounds(NamedTuple):
    """The most that one row may add."""

    gradient: float  # in length
    curvature: float  # in trace
    spread: float  # the length of a gradient in `Spread`, which shortens the few longer ones
    omitted: float = 1.0  # in length, of the part of a gradient that is left out


def intercept_scale(family: Family) -> float:
    """The input that goes with each intercept, which makes the intercepts about white too."""
    return math.sqrt(family.intercepts)


def gradient_part(family: Family) -> float:
    """The length in its message of a gradient that reaches its bound."""
    return 1.0 if family.is_ratio else math.sqrt(1 - RESIDUALS_PART**2)


def _inputs(rows: Split, public: Arrays) -> np.ndarray:
    """The rows' inputs in the public basis. A row with a level that is set apart has no others."""
    is_apart = public["apart"] > 0
    return _in_basis(rows, public) * (is_apart[:, None] | _is_ordinary(rows, public))


def _in_basis(rows: Split, public: Arrays) -> np.ndarray:
    """All of each row's inputs in the public basis, as (inputs, rows)."""
    basis = public["basis"].astype(float)
    return basis[:-1].T @ np.asarray(rows.features, float).T + basis[-1][:, None]


def _is_ordinary(rows: Split, public: Arrays) -> np.ndarray:
    """Whether each row has none of the levels that are set apart."""
    return _scores(rows, public, public["apart"]) < 0.5


def _scores(rows: Split, public: Arrays, coefficients: np.ndarray) -> np.ndarray:
    """Multiply all of each row's inputs in the public basis by their coefficients."""
    slopes = public["basis"] @ coefficients.astype(float)
    return rows.features @ slopes[:-1] + slopes[-1]


def _predictor(family: Family, rows: Split, public: Arrays) -> Predictor:
    intercepts, coefficients = np.split(public["point"], [family.intercepts])
    return Predictor(intercept_scale(family) * intercepts, _scores(rows, public, coefficients))


def _unlimited_slopes(family: Family, rows: Split, public: Arrays) -> np.ndarray:
    """The slopes of the rows' losses at the public point, with no weight and no cut residual."""
    limits = Limits(np.full(len(rows), NO_LIMIT), public["followed"])
    return family.derivatives(rows, _predictor(family, rows, public), limits).slopes


class _InBasis(Moment):
    """A query of the fit whose parts are multiples of the rows' whitened inputs."""

    purpose = "training"
    inputs_need: ClassVar = "basis", "apart"
    inputs = staticmethod(_inputs)


@dataclass(frozen=True)
class Means(Moment):
    """The sums of the inputs, of the numbers' squares, and of the family's outcomes.

    It gets `numbers`, which is 1 for each input that is a standardised number, and `length`.
    """

    family: Family

    key = "newton means"
    purpose = "training"

    def factors(self, rows: Split, inputs: Inputs, public: Arrays) -> Factors:
        numbers = public["numbers"][:, None]
        plain = (_in_basis(rows, public) / np.where(numbers > 0, LARGEST_NUMBER, 1)).clip(-1, 1)
        parts = np.vstack([plain, numbers * plain**2, self.family.outcomes(rows)])
        return Factors(parts[None] / public["length"], np.zeros((1, len(rows))))


@dataclass(frozen=True)
class SecondMoment(_InBasis, OuterProducts):
    """The sum of the inputs' outer products, with rows that are longer than `length` shortened."""

    key = "newton second moment"

    def factors(self, rows: Split, inputs: Inputs, public: Arrays) -> Factors:
        return Factors(np.empty((1, 0, len(rows))), np.ones((1, len(rows))) / public["length"])


class _Weighted(NamedTuple):
    """Some rows at the public point, as all the derivatives see them."""

    derivatives: Derivatives
    weights: np.ndarray  # (rows,)
    constants: np.ndarray  # (rows,); the input that goes with each intercept
    bounds: Bounds

    @classmethod
    def of(cls, family: Family, rows: Split, inputs: Inputs, public: Arrays) -> "_Weighted":
        # The bounds stay NumPy's numbers, since Python's would raise an error if one were zero.
        bounds, scale = Bounds(*public["bounds"].astype(float)), intercept_scale(family)
        predictor = _predictor(family, rows, public)
        constants = scale * _is_ordinary(rows, public)
        lengths = np.sqrt(inputs.squares + constants**2)
        residuals = np.maximum(public["residual"], bounds.gradient / lengths)
        derivatives = family.derivatives(rows, predictor, Limits(residuals, public["followed"]))
        longest = np.sqrt(
            derivatives.most_slope**2 * inputs.squares + (constants * derivatives.most_length) ** 2
        )
        return cls(derivatives, np.minimum(bounds.gradient / longest, 1), constants, bounds)

    def gradients(self, unit: float) -> Factors:
        """Each row's weighted gradient, in this unit."""
        slopes = self.derivatives.slopes * (self.weights / unit)
        return Factors((self.constants * slopes)[None], slopes.sum(axis=0, keepdims=True))


@dataclass(frozen=True)
class Gradient(_InBasis):
    """The sum of the gradients. For a quantity, a first number has the squared residuals."""

    family: Family

    key = "newton gradient"

    def factors(self, rows: Split, inputs: Inputs, public: Arrays) -> Factors:
        weighted = _Weighted.of(self.family, rows, inputs, public)
        gradients = weighted.gradients(weighted.bounds.gradient / gradient_part(self.family))
        if self.family.is_ratio:
            return gradients
        residuals = weighted.derivatives.slopes[None] / public["residual"]
        squares = RESIDUALS_PART * np.minimum(residuals**2, 1)
        return gradients._replace(heads=np.concatenate([squares, gradients.heads], axis=1))


@dataclass(frozen=True)
class OmittedGradient(_InBasis):
    """The sum of what the weights and the limit on a residual take from the gradients."""

    family: Family

    key = "newton omitted gradient"

    def factors(self, rows: Split, inputs: Inputs, public: Arrays) -> Factors:
        weighted = _Weighted.of(self.family, rows, inputs, public)
        whole = _unlimited_slopes(self.family, rows, public)
        slopes = (whole - weighted.derivatives.slopes * weighted.weights) / weighted.bounds.omitted
        return Factors((weighted.constants * slopes)[None], slopes.sum(axis=0, keepdims=True))


@dataclass(frozen=True)
class Shapes(Moment):
    """The count of the rows, and two sums for each input and for a quantity's residual.

    The imbalance is about the sign of a standardised value, and the bulk is its square up to 1.
    It also gets `centres` and `scales`, which standardise those values, and `length`. A value with
    the scale 0 is left out.
    """

    family: Family

    key = "newton shapes"
    purpose = "training"

    def factors(self, rows: Split, inputs: Inputs, public: Arrays) -> Factors:
        residuals = _unlimited_slopes(self.family, rows, public)[0]
        values = np.column_stack([np.asarray(rows.features, float), residuals])
        standard = ((values - public["centres"]) * public["scales"]).T
        imbalances, bulks = (standard / _NEAR_THE_MEAN).clip(-1, 1), np.minimum(standard**2, 1)
        parts = np.vstack([np.ones(len(rows)), imbalances, bulks])
        return Factors(parts[None] / public["length"], np.zeros((1, len(rows))))


@dataclass(frozen=True)
class Hessian(_InBasis, OuterProducts):
    """The sum of the weighted Hessians."""

    family: Family

    key = "newton hessian"

    def factors(self, rows: Split, inputs: Inputs, public: Arrays) -> Factors:
        derivatives, weights, constants, bounds = _Weighted.of(self.family, rows, inputs, public)
        roots = np.sqrt(derivatives.curvatures * (weights / bounds.curvature))
        return Factors(np.eye(self.family.intercepts)[:, :, None] * (constants * roots), roots)


@dataclass(frozen=True)
class Spread(_InBasis, OuterProductsOfMeans):
    """The sum of the outer products of the people's gradients: the middle of the sandwich."""

    family: Family

    key = "newton spread"

    def factors(self, rows: Split, inputs: Inputs, public: Arrays) -> Factors:
        weighted = _Weighted.of(self.family, rows, inputs, public)
        return weighted.gradients(weighted.bounds.spread)


def planned(family: Family, inputs: int) -> list[tuple[Query, Arrays]]:
    """Every query of a fit to so many inputs, each with public arrays of the right shapes."""
    basis, length = {"basis": np.eye(inputs + 1, inputs)}, {"length": np.ones(1)}
    rows = basis | {"apart": np.zeros(inputs)}
    at_a_point = rows | {"point": np.zeros(family.intercepts + inputs), "bounds": np.ones(4)}
    at_a_point |= {"residual": np.ones(1), "followed": np.ones(family.intercepts)}
    standardising = {"centres": np.zeros(inputs + 1), "scales": np.ones(inputs + 1)}
    return [
        (Means(family), basis | length | {"numbers": np.ones(inputs)}),
        (SecondMoment(), rows | length),
        *((kind(family), at_a_point) for kind in (Gradient, OmittedGradient, Hessian, Spread)),
        (Shapes(family), at_a_point | standardising | length),
    ]
