"""The one definition of a metric: its name, its direction, its value and each row's influence.

Every round's results, the results by group and by site, their intervals, and the estimates from
real sites' histograms all follow from it.
"""

import math
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np

from fl_dp.arrays import Array
from fl_dp.errors import FlDpError, require
from fl_dp.evaluation.rows import PredictedRows

SHARE, SIZE = (0.0, 1.0), (0.0, math.inf)  # the usual `limits`
_MOST_JACKKNIFE_BLOCKS = 256  # which give an interval's width to about 4%


@dataclass(frozen=True)
class Metric:
    """A logged number. Subclass it and define `value`, and it gets intervals and results by site.

    A run stores the fields of each metric that its evaluator declares, so they must be plain data.
    """

    name: str  # as it is logged; also of a family such as fairness/tpr, which has /GROUP added
    label: str  # for tables and figures
    better: Literal["higher", "lower"] | None = None  # None for one that ranks nothing
    meaning: str = ""
    limits: tuple[float, float] = -math.inf, math.inf
    by_group: str = ""  # the name under which its value in each group is logged, before /GROUP
    heading: str = ""  # of its column in the terminal's table; without one, it has no column
    figure: Literal["utility", "fairness", "audit", "risks", ""] = ""  # where a report draws it
    # The short lists that it is on: a report's cost of privacy, and what real sites print.
    listed_in: tuple[Literal["cost", "real sites"], ...] = ()

    by_site: ClassVar[bool] = True  # whether its value is also computed at each site
    by_horizon: ClassVar[bool] = False  # and at each horizon of a survival model
    needs_positive: ClassVar[bool] = False  # whether `value` needs one class to be the positive one
    needs_many_rows: ClassVar[bool] = False  # whether a site that is too small to judge has none
    pooled_as_log_odds: ClassVar[bool] = False  # the scale on which sites' values are pooled

    def __post_init__(self) -> None:
        valid = self.better in ("higher", "lower", None)
        require(valid, f"Metric({self.name!r}).better", self.better, 'give "higher" or "lower".')

    def value(self, rows: PredictedRows) -> Array:
        """Compute the metric, counting each row `rows.weights` times. It is NaN if undefined."""
        raise NotImplementedError

    def influence(self, rows: PredictedRows) -> np.ndarray:
        """Return how far each row moves the metric: its derivative by that row's weight, at 1.

        An interval then takes one product, where the metric itself may take a sort or a fit.
        Without a formula, this is a grouped jackknife. It leaves out each of some blocks of rows in
        turn, and gives the block's whole effect to its first row. The blocks depend only on the
        number of rows, so two models' influences on the same rows are paired.
        """
        size = len(rows)
        if size < 2:
            return np.full(size, np.nan)
        influence, whole = np.zeros(size), self.value(rows)
        shuffled = np.random.default_rng(0).permutation(size)
        for block in np.array_split(shuffled, min(size, _MOST_JACKKNIFE_BLOCKS)):
            kept_share = 1 - len(block) / size
            weights = np.full(size, 1 / kept_share)  # so that a total stays comparable
            weights[block] = 0
            influence[block[0]] = kept_share * (whole - self.value(rows.reweighted(weights)))
        return influence

    @property
    def has_value(self) -> bool:
        """Whether it defines `value`. Otherwise it only describes a number that is logged."""
        return type(self).value is not Metric.value

    def applies_to(self, rows: PredictedRows) -> bool:
        """Tell whether these rows are enough to compute it."""
        return self.has_value and (rows.has_positive or not self.needs_positive)

    def require_direction(self, setting: str) -> "Metric":
        """Return the metric, or refuse the setting that would rank by one without a direction."""
        if not self.better:
            raise FlDpError(
                f"{setting}: {self.name} does not say whether higher or lower is better, so "
                "nothing can be ranked by it. For a metric of your own, add a Metric with `better` "
                "to its evaluator's `declared`."
            )
        return self

    def badness(self, value: float) -> float:
        """Turn a value into one to minimise. An undefined value is the worst."""
        sign = 1 if self.require_direction("ranking").better == "lower" else -1
        return math.inf if math.isnan(value) else sign * value


def influence_on_mean(values: np.ndarray) -> np.ndarray:
    """Return each row's influence on the mean of these values."""
    return (values - values.mean()) / len(values)


def name_at(metric: str, horizon: float) -> str:
    """Return the name under which a metric is logged for one horizon."""
    return f"{metric}/at_{horizon:.10g}"


def horizons_among(names: Iterable[str], metric: Metric) -> tuple[float, ...]:
    """Find the horizons at which a metric was logged, in rising order."""
    prefix = f"{metric.name}/at_"
    return tuple(sorted(float(n.removeprefix(prefix)) for n in names if n.startswith(prefix)))


def recomputable(
    metrics: Iterable[Metric], logged: Collection[str], rows: PredictedRows
) -> list[Metric]:
    """Pick the metrics that a run logged, and that its stored rows are enough to compute again.

    Of two such metrics with one name, the later is taken.
    """
    usable = (metric for metric in metrics if metric.name in logged and metric.applies_to(rows))
    return list({metric.name: metric for metric in usable}.values())


def values_of(
    metrics: Iterable[Metric], rows: PredictedRows, groups: Mapping[str, Array]
) -> dict[str, Array]:
    """Compute metrics on all the rows, and at each horizon and in each group where they ask for it.

    `groups` has the indices of each group's rows. The result is by the names that are logged.
    """
    values: dict[str, Array] = {}
    members = {group: rows.subset(indices, "group") for group, indices in groups.items()}
    for metric in metrics:
        values |= _overall(metric, metric.value, rows)
        if metric.by_group:
            for group, group_rows in members.items():
                values[f"{metric.by_group}/{group}"] = metric.value(group_rows)
    return values


def influences_of(metrics: Iterable[Metric], rows: PredictedRows) -> dict[str, np.ndarray]:
    """Return every row's influence on each of the values that `values_of` gives."""
    influences: dict[str, np.ndarray] = {}
    groups = rows.indices_by("group")
    for metric in metrics:
        influences |= _overall(metric, metric.influence, rows)
        if metric.by_group:
            for group, indices in groups.items():
                within = metric.influence(rows.subset(indices, "group"))
                influences[f"{metric.by_group}/{group}"] = np.bincount(indices, within, len(rows))
    return influences


def _overall(
    metric: Metric, compute: Callable[[PredictedRows], Array], rows: PredictedRows
) -> dict[str, Array]:
    """Compute something of a metric for all the rows, and again for each of its horizons."""
    results = {metric.name: compute(rows)}
    if metric.by_horizon:
        for horizon, rows_then in rows.by_horizon.items():
            result = results[metric.name] if rows_then is rows else compute(rows_then)
            results[name_at(metric.name, horizon)] = result
    return results
