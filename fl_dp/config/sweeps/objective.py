"""What each job returns to a sweeper that optimises, such as Optuna's."""

from typing import Any

from fl_dp.config.parsing.overrides import Axes
from fl_dp.errors import require

_USUAL = {"minimize": "loss", "maximize": "auto"}


def direction_of(config: Any) -> str | None:
    """None for a sweeper that only lists jobs."""
    if (given := config.hydra.sweeper.get("direction")) is None:
        return None
    direction = str(getattr(given, "name", given))
    require(direction in _USUAL, "hydra.sweeper.direction", given, "give maximize or minimize.")
    return direction


def with_objective(axes: Axes, direction: str) -> tuple[Axes, str]:
    """The axes with validation rows, and the metric that `tune.metric` names."""
    (metric,) = axes.get("tune.metric", [_USUAL[direction]])
    rest = {key: values for key, values in axes.items() if key != "tune.metric" or "tune" in axes}
    (share,) = rest.setdefault("dataset.validation_fraction", [0.1])
    advice = "the sweeper chooses on validation rows; give a share above 0."
    require(share, "dataset.validation_fraction", share, advice)
    return rest, str(metric)
