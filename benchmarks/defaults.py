"""How far the default rate and clip norm are from those that `tune=grid` chooses.

    python -m benchmarks.defaults SETTINGS...

The sweep runs twice on the same training rows, as it is and tuned on validation rows. Each of its
points is then scored by its mean held-out AUC over the sweep's seeds, which the trials never use.
"""

import sys
import tempfile

import fl_dp

_POINT = ["nodes", "rounds", "epsilon"]
_SHOWN = ["training.lr", "privacy.clip_norm", "roc_auc"]
_AUTOMATIC = ["training/lr", "training/clip_norm", "roc_auc"]
_TARGET = 0.01


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        store = f"tracking.uri=sqlite:///{folder}/mlflow.db"
        settings = "dataset.validation_fraction=0.1", store, *sys.argv[1:]
        default = fl_dp.sweep(*settings).groupby(_POINT)[_AUTOMATIC].mean()
        tuned = fl_dp.sweep(*settings, "tune=grid").groupby(_POINT)[_SHOWN].mean()
    loss = tuned["roc_auc"] - default["roc_auc"]
    both = default.join(tuned.add_prefix("tuned ")).assign(loss=loss)
    print(both.to_string(float_format="{:.4f}".format))
    print(f"Within {_TARGET}: {(loss <= _TARGET).sum()} of {len(loss)}.", end=" ")
    print(f"The mean loss is {loss.mean():.4f}, and the largest {loss.max():.4f}.")


if __name__ == "__main__":
    try:
        main()
    except fl_dp.FlDpError as error:
        sys.exit(f"Error: {error}")
