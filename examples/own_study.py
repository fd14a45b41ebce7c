"""A study of your own: a DataFrame, a PyTorch module, a sweep, and predictions from raw rows."""

import numpy as np
import pandas as pd
from torch import Tensor, nn

import fl_dp


class Net(nn.Module):
    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(in_features, 8), nn.Tanh(), nn.Linear(8, out_features)
        )

    def forward(self, rows: Tensor) -> Tensor:
        return self.layers(rows)


# Synthetic patients stand in for your table.
random = np.random.default_rng(0)
patients = pd.DataFrame(
    {
        "age": random.integers(20, 90, 2000),
        "sex": random.choice(["F", "M"], 2000),
        "hospital": random.choice(["north", "south", "east"], 2000),
    }
)
patients["readmitted"] = np.where(patients["age"] + random.normal(0, 10, 2000) > 65, "yes", "no")

study = {
    "data": patients,
    "dataset": {"target": "readmitted", "protected": "sex"},
    "partition": {"name": "column", "column": "hospital"},
    "tracking": {"experiment": "synthetic_patients"},
    "model": Net,
    "rounds": 5,
}
fl_dp.sweep(study, epsilon=[1, 10], seed=range(2))
baseline = fl_dp.run(study, mechanism="none")

results = fl_dp.load_results("synthetic_patients")
print(results.groupby("epsilon")[["accuracy", "fairness/equalized_odds_difference"]].mean())

model = fl_dp.load_model(baseline)
print(model.predict(pd.DataFrame({"age": [25, 85], "sex": "F", "hospital": "north"})))
