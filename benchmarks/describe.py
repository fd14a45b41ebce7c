"""How near `describe` comes to the stroke trial's exact table and curves, and how often it covers.

    python -m benchmarks.describe FOLDER [REPEATS] [KEY=VALUE ...]

FOLDER has the trial's file. The settings are those of examples/describe/stroke.yaml, and each
repeat has other seeded noise. The exact figures come from pandas and scikit-survival.
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from sksurv.nonparametric import cumulative_incidence_competing_risks, kaplan_meier_estimator

from fl_dp.cohort.estimates import QUARTILES, Description
from fl_dp.cohort.layout import ALL, MISSING
from fl_dp.config.parsing.python import axes_from
from fl_dp.describing import setup_to_describe, stated_settings
from fl_dp.runner.description import Cohort, load_cohort, simulate

STUDY = Path(__file__).parents[1] / "examples" / "describe" / "stroke.yaml"


def cohort_of(*settings: object) -> Cohort:
    """Load the table that these settings describe."""
    axes, _ = stated_settings(axes_from(settings, {}, sweeps=False), None)  # type: ignore[arg-type]
    return load_cohort(setup_to_describe(axes, None))


def exact_table(description: Description, groups: dict[str, pd.DataFrame]) -> np.ndarray:
    """Return the true value of each line of the table, given each group's rows."""
    values = []
    for column, level, group, statistic, *_ in description.table.to_numpy():
        rows = groups[group]
        if not column:
            values.append(len(rows))
        elif level:
            counted = rows[column].isna() if level == MISSING else rows[column] == level
            values.append(counted.sum() if statistic == "count" else counted.mean())
        else:
            numbers = rows[column].dropna().clip(*description.bounds[column])
            of_numbers = {"mean": numbers.mean(), "sd": numbers.std(ddof=0)}
            for name, share in QUARTILES.items():
                of_numbers[name] = np.quantile(numbers, share, method="inverted_cdf")
            values.append(of_numbers[statistic])
    return np.array(values, float)


def exact_curves(
    description: Description, groups: dict[str, pd.DataFrame], ending: str, entry: str | None = None
) -> np.ndarray:
    """Return the true value of each point of the curves. `ending` names a column of endings."""
    values = []
    for (group, statistic), points in description.curves.groupby(
        ["group", "statistic"], sort=False
    ):
        rows = groups[str(group)].dropna(subset=[description.time, ending])
        time, at = rows[description.time].to_numpy(), points["time"].to_numpy()
        cause = rows[ending].map({"censored": 0, "event": 1, "competing event": 2}).to_numpy(int)
        entered = rows[entry].to_numpy() if entry else None
        if statistic == "at_risk":
            lasts = (time > at[:, None]) | ((time == at[:, None]) & ((cause == 0) | (time == 0)))
            has_entered = True if entered is None else entered <= at[:, None]
            values.append((lasts & has_entered).sum(axis=1))
            continue
        if statistic == "survival":
            steps, curve = kaplan_meier_estimator(cause == 1, time, entered)
        else:
            steps, by_cause = cumulative_incidence_competing_risks(cause, time)
            curve = by_cause[1 if statistic == "incidence" else 2]
        first = float(statistic == "survival")
        at_times = np.r_[first, curve][np.searchsorted(steps, at, "right")]
        values.append(np.where(at == at[0], first, at_times))
    return np.concatenate(values)


def against(estimates: pd.DataFrame, exact: np.ndarray) -> pd.DataFrame:
    """Return the lines that got a number, with each one's error and whether its interval covers."""
    covers = (estimates["ci_low"] - 1e-9 <= exact) & (exact <= estimates["ci_high"] + 1e-9)
    judged = estimates.assign(exact=exact, error=abs(estimates["value"] - exact), covers=covers)
    return judged.dropna(subset="value")


def main(folder: str, repeats: int, settings: list[str]) -> None:
    """Print each statistic's coverage, and its largest error in an arm over the repeats."""
    with TemporaryDirectory() as store:
        where = f"dataset.path={folder}", f"tracking.uri=sqlite:///{store}/mlflow.db"
        cohort = cohort_of(STUDY, *where, *settings)
    rows = cohort.setup.source.read()
    rows["DIED"] = rows["DIED"].map({0: "censored", 1: "event"}).where(rows["TD"].notna())
    groups = {ALL: rows, **dict(list(rows.groupby("RXASP")))}
    judged, exact = [], None
    for seed in range(repeats):
        _, made = simulate(cohort, "exposure", seed)
        exact = exact or (exact_table(made, groups), exact_curves(made, groups, "DIED"))
        judged += [
            against(estimates, truth).assign(seed=seed)
            for estimates, truth in zip((made.table, made.curves), exact, strict=True)
        ]
    lines = pd.concat(judged)
    inner = lines[(lines["exact"] > 0) & (lines["ci_low"] < lines["ci_high"])]
    largest = lines[lines["group"] != ALL].groupby(["statistic", "seed"])["error"].max().unstack()
    summary = {
        "coverage": inner.groupby("statistic")["covers"].mean(),
        "median of largest error": largest.median(axis=1),
        "largest error": largest.max(axis=1),
    }
    print(pd.DataFrame(summary).to_string(float_format="{:.4f}".format))
    for statistic in ("share", "survival"):
        within = (largest.loc[statistic] <= 0.01).sum()
        print(f"Every {statistic} by arm was within 0.01 in {within} of {repeats} repeats.")


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]) if sys.argv[2:] else 100, sys.argv[3:])
