"""An invented trial, and the settings that declare it."""

import numpy as np
import pandas as pd

from fl_dp.cohort.layout import ALL

DECLARED = {
    "dataset.bounds": {"age": [20, 90], "days": [0, 360]},
    "dataset.categories": {"arm": ["Drug", "Placebo"], "ward": ["East", "West", "North"]},
    "dataset.features": ["age", "ward"],
    "dataset.exposure": "arm",
    "dataset.target": "days",
    "dataset.event": "end",
    "dataset.positive": "event",
    "dataset.horizons": 240,
}


def patients(rows, seed=0, competing=False, late=False):
    draw = np.random.default_rng(seed)
    arm = draw.choice(["Drug", "Placebo", None], rows, p=[0.55, 0.43, 0.02])
    waits = draw.exponential([[500], [300], [400 if competing else 1e9]], (3, rows))
    waits[1] *= np.where(arm == "Drug", 2, 1)
    table = pd.DataFrame(
        {
            "arm": arm,
            "age": np.where(draw.random(rows) < 0.1, np.nan, draw.normal(66, 13, rows).round(1)),
            "ward": draw.choice(["East", "West", "North", None], rows, p=[0.5, 0.3, 0.15, 0.05]),
            "days": (waits.min(axis=0) + 0.01).round(2),
            "end": np.array(["censored", "event", "competing event"])[waits.argmin(axis=0)],
            "clinic": draw.choice(["a", "b", "c", "d"], rows),
        }
    )
    if late:
        table["start"] = (draw.random(rows) < 0.5) * draw.uniform(0, 150, rows).round(2)
        table = table[table["start"] < table["days"]].reset_index(drop=True)
    return table


def groups_of(table, column="arm"):
    return {ALL: table, **dict(list(table.groupby(column)))}
