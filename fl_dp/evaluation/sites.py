"""The task's metrics at each site or client, from a run's table of predictions."""

from collections.abc import Collection

import numpy as np
import pandas as pd

from fl_dp.data.dataset import POSITIVE
from fl_dp.evaluation.risks import logistic_line, logit
from fl_dp.evaluation.times import concordance, kaplan_meier, status_at

LEAST_EVENTS, LEAST_ROWS = 10, 20  # with which a site is judged; it needs as many non-events


def by_site(
    table: pd.DataFrame, column: str, logged: Collection[str], horizon: float | None = None
) -> pd.DataFrame:
    """A row for each value of `column`: its `rows`, its `events`, whether it is `judged`, and those
    metrics that the run has `logged` for all rows. A calibration slope needs a judged site."""
    table = table[table[column].notna()]
    event, score = table["label"] == POSITIVE, table["score"].astype(float)
    counted = "c_index" in logged or ("roc_auc" in logged and _has_positive(logged))

    def mean(values: pd.Series) -> pd.Series:
        return values.groupby(table[column], sort=False).mean()

    found = pd.DataFrame({"rows": event.groupby(table[column], sort=False).size()})
    found["judged"] = found["rows"] >= LEAST_ROWS
    if counted:
        found["events"] = events = event.groupby(table[column], sort=False).sum()
        found["judged"] &= np.minimum(events, found["rows"] - events) >= LEAST_EVENTS
    if "accuracy" in logged:
        found["accuracy"] = mean(table["label"] == table["prediction"])
    if counted and "roc_auc" in logged:
        ranks = mean(score.groupby(table[column]).rank().where(event))
        found["roc_auc"] = (ranks - (events + 1) / 2) / (found["rows"] - events).replace(0, np.nan)
    if "calibration/mean_error" in logged:
        outcome = table["target"].astype(float) if "target" in table else event.astype(float)
        errors = score - outcome
        found["predicted"], found["observed"] = mean(score), mean(outcome)
        found["mse" if "target" in table else "brier"] = mean(errors**2)
        if "target" in table:
            found["mae"] = mean(errors.abs())
        wanted = found.index if "time" in table else found.index[found["judged"]]
        places = table.groupby(column, sort=False).indices
        fitted = {site: _fitted(table.iloc[places[site]], horizon) for site in wanted}
        for name in next(iter(fitted.values()), ["calibration/slope"]):
            found[name] = pd.Series({site: own[name] for site, own in fitted.items()}, dtype=float)
        found["calibration/slope"] = found["calibration/slope"].where(found["judged"])
        found["calibration/mean_error"] = found["predicted"] - found["observed"]
    return found.rename_axis(column)


def _has_positive(logged: Collection[str]) -> bool:
    return "macro_roc_auc" not in logged or "calibration/mean_error" in logged


def _fitted(rows: pd.DataFrame, horizon: float | None) -> dict[str, float]:
    """The metrics that are no mean over rows."""
    score, event = rows["score"].to_numpy(float), rows["label"].to_numpy() == POSITIVE
    if "target" in rows:
        return {
            "calibration/slope": np.cov(score, rows["target"])[0, 1] / (score.var(ddof=1) or np.nan)
        }
    if "time" not in rows:
        return {
            "calibration/slope": logistic_line(logit(score), np.ones(len(rows)), 1.0 * event)[1]
        }
    time, when = rows["time"].to_numpy(), np.float32(horizon)
    had, weights = status_at(time, event, when)
    return {
        "c_index": concordance(time, event, score),
        "brier": float(np.mean(weights * (score - had) ** 2)),
        "observed": float(kaplan_meier(time, event, when)),
        "calibration/slope": logistic_line(logit(score), weights, weights * had)[1],
    }
