"""The `tune` group."""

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
_TUNABLE = ("dataset.features", "dataset.drop", "trust.steps")  # within those


@dataclass(frozen=True)
class NoTuning:
    pass


@dataclass(frozen=True)
class GridSearch:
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
        """`space`, whose sections may be nested or dotted."""
        flat: dict[str, Any] = {}
        for key, node in self.space.items():
            flat |= (
                {f"{key}.{k}": v for k, v in node.items()}
                if isinstance(node, dict)
                else {key: node}
            )
        return {key: node if isinstance(node, list) else [node] for key, node in flat.items()}


@dataclass(frozen=True)
class Trial:
    """What a trial keeps of its search, so that a wider one finds it done."""

    seed: int
