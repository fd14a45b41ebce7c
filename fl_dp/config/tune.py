"""The settings of the `tune` group."""

from dataclasses import dataclass
from typing import Any, Literal

from fl_dp.errors import require

# A trial with another of these would be another point of the sweep, or be scored on other rows.
_FIXED = (
    "epsilon",
    "seed",
    "tune",
    "tracking",
    "experiment",
    "baselines",
    "dry_run",
    "metrics",
    "dataset",
    "trust",
    "privacy.delta",
    "privacy.unit",
    "privacy.budgets",
    "privacy.noise_multiplier",
)
_TUNABLE = ("dataset.features", "dataset.drop", "trust.steps")  # the exceptions to those


@dataclass(frozen=True)
class NoTuning:
    """`tune=none`, which runs each job with the settings that it was given."""


@dataclass(frozen=True)
class GridSearch:
    """`tune=grid`, which tries every combination in `space` and keeps the best by `metric`."""

    metric: str
    space: dict[str, Any]
    seed: int
    noise: Literal["shared", "independent"]

    def __post_init__(self) -> None:
        for key, values in self.axes.items():
            fixed = {key, key.partition(".")[0]} & set(_FIXED)
            require(
                not fixed or key in _TUNABLE,
                f"tune.space.{key}",
                values,
                "this cannot be tuned; sweep it.",
            )
            require(values, f"tune.space.{key}", values, "give the values to try, in [ ].")

    @property
    def axes(self) -> dict[str, list[Any]]:
        """The values to try for each dotted key."""
        return axes_of(self.space)


def axes_of(space: dict[str, Any]) -> dict[str, list[Any]]:
    """List the values that a space has for each dotted key. Its sections may also be nested."""
    flat: dict[str, Any] = {}
    for key, node in space.items():
        if isinstance(node, dict):
            flat |= {f"{key}.{name}": values for name, values in node.items()}
        else:
            flat[key] = node
    return {key: node if isinstance(node, list) else [node] for key, node in flat.items()}


@dataclass(frozen=True)
class Trial:
    """The `tune` settings of a trial. They omit the space, so a wider search finds it done."""

    seed: int
