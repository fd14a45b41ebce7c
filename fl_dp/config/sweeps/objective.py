"""The settings for a sweeper that optimises, such as Optuna's: its direction and its metric."""

from typing import Any

from fl_dp.config.parsing.overrides import Axes
from fl_dp.errors import require

_DEFAULT_METRICS = {"minimize": "loss", "maximize": "auto"}


def direction_of(config: Any) -> str | None:
    """Return "minimize" or "maximize", or None for a sweeper that only lists jobs."""
    if (setting := config.hydra.sweeper.get("direction")) is None:
        return None
    direction = str(getattr(setting, "name", setting))
    advice = "give maximize or minimize."
    require(direction in _DEFAULT_METRICS, "hydra.sweeper.direction", setting, advice)
    return direction


def with_objective(axes: Axes, direction: str) -> tuple[Axes, str]:
    """Return the axes with a share of validation rows, and the metric that `tune.metric` names."""
    (metric,) = axes.get("tune.metric", [_DEFAULT_METRICS[direction]])
    rest = {key: values for key, values in axes.items() if key != "tune.metric" or "tune" in axes}
    (share,) = rest.setdefault("dataset.validation_fraction", [0.1])
    advice = "the sweeper chooses on validation rows; give a share above 0."
    require(share, "dataset.validation_fraction", share, advice)
    return rest, str(metric)
