"""Where correlated noise helps: `mechanism.bands` and DP-FTRL beside DP-SGD, each tuned alike.

    python -m benchmarks.bands FOLDER

FOLDER has `adult/` and `mnist/`. Each mechanism gets the same five trials of the rate on validation
rows. The winner and the default rate then run for three seeds, on the same training rows.
"""

import sys
import tempfile
from pathlib import Path

import pandas as pd

import fl_dp

_PLUGINS = Path(__file__).parents[1] / "examples" / "plugins"
_RATES = "tune.space.training.lr=[auto,0.03,0.1,0.3,1]"
_BANDS = "mechanism.bands=1,16"
_SAMPLED_CLIENTS = "mechanism=client_level", "mechanism.sample_rate=0.05", "nodes=1000"
# For each study: its dataset, the metric that it is tuned and scored by, and its settings.
_STUDIES = {
    "Adult, 15 clients": ("adult", "roc_auc", "model=mlp", "nodes=15", "rounds=10"),
    "MNIST, one client": ("mnist", "accuracy", "model=mlp", "nodes=1", "rounds=3"),
    "MNIST, whole clients": ("mnist", "accuracy", "model=logistic", "rounds=60", *_SAMPLED_CLIENTS),
}


def _compare(metric: str, *settings: str) -> pd.DataFrame:
    """Return the metric's mean and standard deviation over the seeds, tuned and by default."""
    point = ["epsilon", "mechanism", "mechanism.bands"]
    results = {}
    for name, tuning in {
        "auto": (),
        "tuned": ("tune=grid", f"tune.metric={metric}", _RATES),
    }.items():
        runs = fl_dp.sweep(*settings, *tuning, config_dir=_PLUGINS / "conf", n_jobs=1)
        columns = {"lr": ("training/lr", "mean"), "mean": (metric, "mean"), "sd": (metric, "std")}
        results[name] = runs.groupby(point).agg(**columns)
    return pd.concat(results, axis=1)


def main() -> None:
    sys.path.append(str(_PLUGINS))
    tables = {}
    with tempfile.TemporaryDirectory() as folder:
        common = "epsilon=1,8", "seed=range(3)", "dataset.validation_fraction=0.1"
        store = f"tracking.uri=sqlite:///{folder}/mlflow.db"
        for name, (dataset, metric, *settings) in _STUDIES.items():
            settings += [f"dataset={dataset}", f"dataset.path={Path(sys.argv[1], dataset)}"]
            mechanisms = [_BANDS]
            if "mechanism=client_level" not in settings:
                mechanisms.append("mechanism=dp_ftrl")
            tables[name] = pd.concat(
                [_compare(metric, store, *common, *settings, each) for each in mechanisms]
            ).sort_index()
    print(pd.concat(tables).to_string(float_format="{:.4f}".format))


if __name__ == "__main__":
    main()
