"""How often the intervals of `algorithm=newton` cover, and how wide they are.

    python -m benchmarks.effects --tries 500

A table is the population, and its exact fit is the truth. Each try draws rows from it with
replacement, and fits them through a gate. A trust changes only how much noise the sum over the
clients has, so one client with that noise stands for them all. It needs FL_DP_DATA.
"""

import argparse
import itertools
import math
import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from fl_dp.accounting.entry import Entry
from fl_dp.accounting.gaussian import multiplier
from fl_dp.accounting.ledger import Ledger
from fl_dp.data.dataset import Dataset, Split
from fl_dp.data.encoding.schema import Schema
from fl_dp.data.sources.stroke import Stroke
from fl_dp.data.sources.table import Table
from fl_dp.gate.gate import Gate
from fl_dp.gate.query import Public
from fl_dp.gate.rows import FixedRows, ScoredRows
from fl_dp.methods.newton.algorithm import Newton
from fl_dp.runner.targets import encoded
from fl_dp.tasks.classification import Classification
from fl_dp.tasks.regression import Regression
from fl_dp.tasks.survival import Survival
from fl_dp.tasks.task import Task

CLIENTS, DELTA = 10, 1e-5
# The noise in the sum over the clients, over that of one release.
TRUSTS = {"server": 1.0, "secure_sum": math.sqrt(CLIENTS / (CLIENTS - 1)), "local": CLIENTS**0.5}
FEATURES = "RXASP", "AGE", "RSBP", "SEX", "RCONSC", "STYPE"
REFERENCES = {"RCONSC": "F", "STYPE": "LACS"}


def population(
    frame: pd.DataFrame, task: Task, schema: Schema, **settings: object
) -> tuple[Dataset, Task]:
    """A table with all its rows as training rows, and the task that is fitted to it."""
    task = task.configured(schema)
    data = Table(frame=frame, **settings).load(schema, read_target=task.read)  # type: ignore[arg-type]
    task = task.fitted(data)
    data = encoded(data, task)
    return replace(data, train=Split.joined(data.train, data.test)), task


def stroke(outcome: str) -> tuple[Dataset, Task]:
    """The stroke trial, for death by six months, blood pressure, or the time to death."""
    path = str(Path(os.environ["FL_DP_DATA"], "stroke"))
    frame = Stroke(path=path, target="DEAD6M").read()
    schema = Schema(exposure="RXASP", reference=dict(REFERENCES))
    if outcome == "classes":
        return population(frame, Classification(), schema, target="DEAD6M", features=FEATURES)
    if outcome == "quantity":
        features = tuple(name for name in FEATURES if name != "RSBP")
        return population(frame, Regression(), schema, target="RSBP", features=features)
    schema = replace(schema, event="DIED")
    return population(frame, Survival(), schema, target="TD", features=FEATURES)


def fit(data: Dataset, task: Task, rows: Split, sigma: float, seed: int = 0) -> pd.DataFrame:
    """The effects in these rows, with this noise multiplier, by column and term."""
    ledger = Ledger((Entry(1.0, 1, sigma, DELTA, "gaussian", (1.0,)),))
    gate, newton = Gate(ledger, seed, "add_remove", private=sigma > 0), Newton("size")
    columns = {"on_host": rows, "labels": rows.labels}
    gate.hold("training", FixedRows(0, ScoredRows(columns.__getitem__, len(rows), 0, 0)))
    _, memory = newton.fit(gate.ask, Public(1), data, task, by_person=False)
    return newton.effects(memory, data, task, sigma > 0).set_index(["column", "level"])


def coverage(data: Dataset, task: Task, rows: int, sigma: float, tries: int) -> pd.DataFrame:
    """By term: in how many tries it got a number, how many of those covered, and the median width
    over that of an exact fit to so many rows."""
    truth, results = fit(data, task, data.train, 0.0), []
    exact_error = truth["standard_error"] * math.sqrt(len(data.train) / rows)
    for seed in range(tries):
        drawn = np.random.default_rng([1, seed]).integers(len(data.train), size=rows)
        effects = fit(data, task, data.train[drawn], sigma, seed).reindex(truth.index)
        effects["covered"] = truth["ratio"].between(effects["ci_low"], effects["ci_high"])
        effects["width"] = effects["standard_error"] / exact_error
        effects["bias"] = (effects["estimate"] - truth["estimate"]) / effects["standard_error"]
        results.append(effects)
    by_term = pd.concat(results).groupby(["column", "level"], sort=False)
    summary = by_term.agg(
        numbers=("ratio", "count"),
        covered=("covered", "sum"),
        width=("width", "median"),
        bias=("bias", "mean"),
    )
    return summary[truth["ratio"].notna()]


def main() -> None:
    """Print a line for each cell, and write every term's figures if asked to."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tries", type=int, default=500)
    parser.add_argument("--outcomes", nargs="+", default=["classes", "quantity", "survival"])
    parser.add_argument("--rows", nargs="+", type=int, default=[600, 4000, 19_000])
    parser.add_argument("--epsilons", nargs="+", type=float, default=[0.3, 1, 3, 8])
    parser.add_argument("--trusts", nargs="+", default=list(TRUSTS), choices=list(TRUSTS))
    parser.add_argument("--out", help="a CSV file for every term's figures")
    asked, tables = parser.parse_args(), {}
    print("outcome, rows, epsilon, trust: terms with a number, coverage of all, of the worst term")
    for outcome in asked.outcomes:
        data, task = stroke(outcome)
        for rows, epsilon, trust in itertools.product(asked.rows, asked.epsilons, asked.trusts):
            sigma = multiplier(epsilon, DELTA) * TRUSTS[trust]
            table = coverage(data, task, rows, sigma, asked.tries)
            tables[outcome, rows, epsilon, trust] = table
            print(
                f"{outcome} {rows} {epsilon:g} {trust}: {_summary(table, asked.tries)}", flush=True
            )
            if asked.out:
                pd.concat(tables, names=["outcome", "rows", "epsilon", "trust"]).to_csv(asked.out)


def _summary(table: pd.DataFrame, tries: int) -> str:
    """The worst term is sought among those that got a number in a fifth of the tries or more."""
    numbers, often = table["numbers"].sum(), table[table["numbers"] >= tries / 5]
    text = f"{numbers / tries:.1f} of {len(table)}"
    if numbers:
        text += f", {table['covered'].sum() / numbers:.1%}"
    if len(often):
        shares = often["covered"] / often["numbers"]
        text += f", {shares.min():.1%} ({' '.join(shares.idxmin())})"
        text += f"; median width {often['width'].median():.2f} times the exact fit's"
    return text


if __name__ == "__main__":
    main()
