"""A program written against release b20e0ed. It prints each job's results as a line of JSON.
Its arguments are further settings.

Stored jobs are known by the classes here, so they must never change.
"""

import json
import sys
from dataclasses import dataclass

import pandas as pd
from torch import nn

import fl_dp
from fl_dp.extend import FedAvg


class Tiny(nn.Linear):
    def forward(self, rows):
        return 2 * super().forward(rows)


@dataclass(frozen=True)
class Squared(FedAvg):
    def shares(self, federation, engine):
        return federation.sizes**2.0


people = pd.read_csv("people.csv")
study = {
    "data": people,
    "dataset": {"target": "hired", "protected": ["sex"]},
    "tracking": {"experiment": "program"},
    "nodes": 3,
    "rounds": 2,
    "device": "cpu",
}
settings = study, *sys.argv[1:]
swept = fl_dp.sweep(*settings, {"model.hidden": [4, 3]}, epsilon=[1, 10], seed=range(2), n_jobs=1)
own = fl_dp.run(*settings, "partition=dirichlet", model=Tiny, algorithm={"_target_": Squared})
try:
    fl_dp.run(study, epsilon=-1)
    sys.exit("A negative budget was accepted.")
except fl_dp.FlDpError:
    pass

results, rounds = fl_dp.load_results("program"), fl_dp.load_results("program", by_round=True)
models = fl_dp.load_model(swept.iloc[0]), fl_dp.load_model(own["run_id"].item(), model=Tiny)
found = {
    "losses": [*swept["loss"], *own["loss"]],
    "rows": [len(results), len(rounds)],
    "probabilities": [model.predict_proba(people.head(5)).tolist() for model in models],
    "predictions": [[*model.classes, *model.predict(people.head(5))] for model in models],
}
print(json.dumps(found))
