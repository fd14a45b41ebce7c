"""How often the intervals of `algorithm=newton` cover, and how wide they are.

    python -m benchmarks.effects --tries 500
    python -m benchmarks.effects --timing

A table is the population, and its exact fit is the truth. Each try draws rows from it with
replacement, and fits them through a gate. A trust changes only how much noise the sum over the
clients has, so one client with that noise stands for them all. It needs FL_DP_DATA.
"""

import argparse
import itertools
import math
import os
import time
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from fl_dp.accounting.entry import Entry
from fl_dp.accounting.gaussian import multiplier
from fl_dp.accounting.ledger import Ledger
from fl_dp.data.dataset import Dataset, Split
from fl_dp.data.encoding.features import Number
from fl_dp.data.encoding.schema import Schema
from fl_dp.data.sources.adult import Adult
from fl_dp.data.sources.stroke import Stroke
from fl_dp.data.sources.table import Table
from fl_dp.federated.round import Memory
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
_TERM = ["column", "level"]
_TRIES_WITHOUT_A_NUMBER = 25  # after which a cell is given up


class _Question(NamedTuple):
    """A regression to fit to a table."""

    task: Task
    target: str
    features: str  # with spaces between them, and the exposure first
    event: str | None = None


_OF_STROKE = {
    "classes": _Question(Classification(), "DEAD6M", " ".join(FEATURES)),
    "quantity": _Question(Regression(), "RSBP", "RXASP AGE SEX RCONSC STYPE"),
    "survival": _Question(Survival(), "TD", " ".join(FEATURES), "DIED"),
}
_OF_ADULT = {
    "adult": _Question(
        Classification(), "income", "sex age education_num hours_per_week race relationship"
    ),
    "adult_gains": _Question(Classification(), "income", "sex age capital_gain hours_per_week"),
    "adult_capital": _Question(Regression(), "capital_gain", "sex age education_num"),
    "adult_hours": _Question(Regression(), "hours_per_week", "sex age capital_gain education_num"),
}
_RECURRENCE = _Question(Survival(), "rfstime", "hormon age meno size nodes", "status")
_OF_FILES = {
    "contraception": ("contraception.csv", _Question(Classification(), "use", "urban age livch")),
    "gbsg": ("gbsg.csv", _RECURRENCE),
    "gbsg_log": ("gbsg.csv", _RECURRENCE),
    "gbsg_receptors": ("gbsg.csv", _Question(Survival(), "rfstime", "hormon age pgr er", "status")),
    "gbsg_pgr": ("gbsg.csv", _Question(Regression(), "pgr", "hormon age meno size er")),
    "opt_crp": ("opt.csv.xz", _Question(Regression(), "OCRP1", "Group Age BMI BL.PD.avg")),
    "opt": ("opt.csv.xz", _Question(Regression(), "Birthweight", "Group Age BMI BL.CAL.avg")),
}
QUESTIONS = *_OF_STROKE, *_OF_ADULT, *_OF_FILES


def population(
    frame: pd.DataFrame, task: Task, schema: Schema, **settings: object
) -> tuple[Dataset, Task]:
    """A table with all its rows as training rows, and the task that is fitted to it."""
    task = task.configured(schema)
    data = Table(frame=frame, **settings).load(schema, read_target=task.read)  # type: ignore[arg-type]
    task = task.fitted(data)
    data = encoded(data, task)
    return replace(data, train=Split.joined(data.train, data.test)), task


def _stroke() -> pd.DataFrame:
    return Stroke(path=_path("stroke"), target="DEAD6M").read()


def _path(name: str) -> str:
    return str(Path(os.environ["FL_DP_DATA"], name))


def question(name: str, declared: bool = True) -> tuple[Dataset, Task]:
    """Load one of the `QUESTIONS`. Unless `declared`, its numbers' ranges are the held-out rows'.

    The first three are the stroke trial's death by six months, blood pressure, and time to death.
    """
    if name in _OF_STROKE:
        asked, frame = _OF_STROKE[name], _stroke()
    elif name in _OF_ADULT:
        asked, frame = _OF_ADULT[name], Adult(path=_path("adult"), target="income").read()
    else:
        file, asked = _OF_FILES[name]
        frame = pd.read_csv(_path(f"effects/{file}"))
    if name == "gbsg_log":  # in which the model is about right
        frame["nodes"] = np.log(frame["nodes"])
    exposure, *others = features = tuple(asked.features.split())
    references = {column: REFERENCES[column] for column in others if column in REFERENCES}
    schema = Schema(exposure=exposure, event=asked.event, reference=dict(references))
    settings = {"target": asked.target, "features": features}
    data, task = population(frame, asked.task, schema, **settings)
    if not declared:
        return data, task
    numbers = [feature.column for feature in data.encoding.features if isinstance(feature, Number)]
    values = frame[numbers].apply(pd.to_numeric, errors="coerce")
    bounds = {column: (values[column].min(), values[column].max()) for column in numbers}
    return population(frame, asked.task, schema, bounds=bounds, **settings)


def fit(data: Dataset, task: Task, rows: Split, sigma: float, seed: int = 0) -> pd.DataFrame:
    """The effects in these rows, with this noise multiplier, by column and level."""
    return _effects(data, task, rows, sigma, seed).set_index(_TERM)


def _effects(data: Dataset, task: Task, rows: Split, sigma: float, seed: int) -> pd.DataFrame:
    _, memory = through_a_gate(data, task, rows, sigma, seed)
    return Newton("size").effects(memory, data, task, sigma > 0)


def through_a_gate(
    data: Dataset, task: Task, rows: Split, sigma: float, seed: int
) -> tuple[np.ndarray, Memory]:
    """The weights and the memory of a fit to one client's rows, with this noise multiplier."""
    ledger = Ledger((Entry(1.0, 1, sigma, DELTA, "gaussian", (1.0,)),))
    gate = Gate(ledger, seed, "add_remove", private=sigma > 0)
    columns = {"on_host": rows, "labels": rows.labels}
    gate.hold("training", FixedRows(0, ScoredRows(columns.__getitem__, len(rows), 0, 0)))
    return Newton("size").fit(gate.ask, Public(1), data, task, by_person=False)


def coverage(
    data: Dataset, task: Task, rows: int, sigma: float, tries: int, uncut: Dataset | None = None
) -> pd.DataFrame:
    """By term: in how many tries it got a number, how many of those covered, and the median width
    over that of an exact fit to so many rows. The truth is the exact fit to `uncut`, which is the
    same table with ranges that cut no value, or else to `data`."""
    uncut = uncut or data
    truth, results = fit(uncut, task, uncut.train, 0.0), []
    for seed in range(tries):
        drawn = np.random.default_rng([1, seed]).integers(len(data.train), size=rows)
        results.append(_effects(data, task, data.train[drawn], sigma, seed))
        if len(results) == _TRIES_WITHOUT_A_NUMBER and pd.concat(results)["ratio"].isna().all():
            break
    effects = pd.concat(results).join(truth.add_suffix("_true"), on=_TERM)
    # A missing number is compared with the centre, which two schemas may put in different places.
    effects = effects[effects["reference"] == effects["reference_true"]]
    errors = effects["standard_error"]
    effects["covered"] = effects["ratio_true"].between(effects["ci_low"], effects["ci_high"])
    effects["width"] = errors / effects["standard_error_true"] * math.sqrt(rows / len(data.train))
    effects["bias"] = (effects["estimate"] - effects["estimate_true"]) / errors
    by_term = effects.groupby(_TERM)
    summary = by_term.agg(
        numbers=("ratio", "count"),
        covered=("covered", "sum"),
        width=("width", "median"),
        bias=("bias", "mean"),
    )
    return summary.reindex(truth.index[truth["ratio"].notna()]).dropna(subset="numbers")


def timing(fits: int = 100) -> None:
    """Print the CPU time of private fits of the stroke trial, and of statsmodels' exact ones.

    Ours start from encoded rows, as the jobs of a sweep do, and are not stored.
    """
    import statsmodels.api as sm
    import statsmodels.formula.api as smf

    (data, task), sigma = question("classes"), multiplier(1, DELTA) * TRUSTS["secure_sum"]
    frame = _stroke()[[*FEATURES, "DEAD6M"]].dropna()
    frame = frame.astype({"DEAD6M": int, "AGE": float, "RSBP": float})
    formula = f"DEAD6M ~ {' + '.join(FEATURES)}"
    model = smf.logit(formula, frame)
    ways = {
        "newton at ε = 1": lambda seed: fit(data, task, data.train, sigma, seed),
        "statsmodels, from a formula": lambda _: smf.logit(formula, frame).fit(disp=0).conf_int(),
        "statsmodels, from arrays": lambda _: (
            sm.Logit(model.endog, model.exog).fit(disp=0).conf_int()
        ),
    }
    for name, fit_once in ways.items():
        started = time.process_time()
        for seed in range(fits):
            fit_once(seed)
        print(f"{fits} fits by {name}: {time.process_time() - started:.2f} s")


def main() -> None:
    """Print a line for each cell, and write every term's figures if asked to."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tries", type=int, default=500)
    parser.add_argument("--outcomes", nargs="+", default=QUESTIONS[:3], choices=QUESTIONS)
    parser.add_argument("--rows", nargs="+", type=int, default=[600, 4000, 19_000])
    parser.add_argument("--epsilons", nargs="+", type=float, default=[0.3, 1, 3, 8])
    parser.add_argument("--trusts", nargs="+", default=list(TRUSTS), choices=list(TRUSTS))
    parser.add_argument("--undeclared", action="store_true", help="declare no number's bounds")
    parser.add_argument("--out", help="a CSV file for every term's figures")
    parser.add_argument("--timing", action="store_true", help="time 100 fits, and do nothing else")
    asked, tables = parser.parse_args(), {}
    if asked.timing:
        timing()
        return
    print("outcome, rows, epsilon, trust: terms with a number, coverage of all, of the worst term")
    for outcome in asked.outcomes:
        uncut, task = question(outcome)
        data = question(outcome, declared=False)[0] if asked.undeclared else uncut
        for rows, epsilon, trust in itertools.product(asked.rows, asked.epsilons, asked.trusts):
            sigma = multiplier(epsilon, DELTA) * TRUSTS[trust]
            table = coverage(data, task, rows, sigma, asked.tries, uncut)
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
