"""A model's metrics at each site or client, from its predictions for the held-out rows."""

from collections.abc import Iterable

import numpy as np
import pandas as pd

from fl_dp.evaluation.metric import Metric
from fl_dp.evaluation.risks import MEAN_ERROR
from fl_dp.evaluation.rows import PredictedRows

LEAST_EVENTS, LEAST_ROWS = 10, 20  # with which a site is judged; it needs as many non-events
DESCRIPTIONS = "rows", "judged", "events", "predicted", "observed"  # the columns of no metric


def is_judged(site: PredictedRows) -> bool:
    """Tell whether a site has enough rows, and enough with and without the event, to be judged."""
    if not site.has_positive:
        return len(site) >= LEAST_ROWS
    events = int(site.positive.sum())
    return len(site) >= LEAST_ROWS and min(events, len(site) - events) >= LEAST_EVENTS


def by_site(rows: PredictedRows, column: str, metrics: Iterable[Metric]) -> pd.DataFrame:
    """Make a table with a row for each value of `column`, of `DESCRIPTIONS` and of the metrics."""
    metrics = [metric for metric in metrics if metric.by_site]
    sites = rows.indices_by(column)
    results = [_of_site(rows.subset(indices, column), metrics) for indices in sites.values()]
    columns = None if results else ["rows", "judged"]
    return pd.DataFrame(results, pd.Index(list(sites), name=column), columns)


def _of_site(site: PredictedRows, metrics: list[Metric]) -> dict[str, float]:
    judged = is_judged(site)
    results: dict[str, float] = {"rows": len(site), "judged": judged}
    if site.has_positive:
        results["events"] = int(site.positive.sum())
    for metric in metrics:
        if metric is MEAN_ERROR:
            results |= {"predicted": site.mean(site.scores), "observed": site.observed}
        defined = judged or not metric.needs_many_rows
        results[metric.name] = float(metric.value(site)) if defined else np.nan
    return results
