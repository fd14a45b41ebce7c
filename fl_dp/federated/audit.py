"""The `audit` group: an attacker who watches a run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from fl_dp.arrays import Array
from fl_dp.data.dataset import Dataset
from fl_dp.engines.lane import Engine
from fl_dp.federated.client import Client
from fl_dp.federated.mechanism import JobView
from fl_dp.federated.parts import Parts
from fl_dp.federated.round import Memory, Round
from fl_dp.federated.trust import Trust
from fl_dp.models.interface import Architecture
from fl_dp.needs import Need

VERDICT = "audit/verdict"


@dataclass(frozen=True, eq=False)
class Target:
    """What an audit knows of a run. Unlike a method, it may read private rows."""

    source: Dataset  # as loaded
    data: Dataset  # as trained on
    clients: Sequence[Client]
    architecture: Architecture
    seed: int
    job: JobView
    parts: Parts
    trust: Trust
    engine: Engine | None = None


def verdict(failed: bool, sharp: bool) -> dict[str, float]:
    """As a metric. An audit passes only if it was `sharp` enough to have caught a fault."""
    return {VERDICT: -1.0 if failed else float(sharp)}


def verdict_in(metrics: Mapping[str, float]) -> str:
    """Empty for a run that had no audit."""
    return {1.0: "passed", 0.0: "no power", -1.0: "failed"}.get(metrics.get(VERDICT, 2.0), "")


@dataclass(frozen=True)
class Audit:
    """No audit."""

    revision: ClassVar[int] = 1
    needs: ClassVar[tuple[Need, ...]] = ()

    def plant(
        self,
        data: Dataset,
        rows: list[np.ndarray],
        architecture: Architecture,
        seed: int,
        copies: int,
    ) -> tuple[Dataset, list[np.ndarray]]:
        """The data and each client's rows. Added features come last, and are not exported. Added
        rows come last too, all of them `copies` times over: a planted person has so many rows."""
        return data, rows

    def init(self, target: Target) -> Memory:
        return {}

    def observe(self, target: Target, models: Array, round: Round, memory: Memory) -> Memory:
        """See what the participants send."""
        return memory

    def results(self, target: Target, model: np.ndarray, memory: Memory) -> dict[str, float]:
        """Metrics to log with the last round. The arrays are on the host."""
        return {}
