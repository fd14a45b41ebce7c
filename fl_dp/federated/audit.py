"""The `audit` group: an attacker who watches a run."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from fl_dp.arrays import Array
from fl_dp.data.dataset import Dataset
from fl_dp.engines.lane import Engine, Lane, Trained
from fl_dp.engines.step_parts import StepParts
from fl_dp.federated.mechanism import JobView
from fl_dp.federated.parts import Parts
from fl_dp.federated.round import Memory, Round
from fl_dp.federated.trust import Trust
from fl_dp.gate.client import Client
from fl_dp.models.interface import Architecture
from fl_dp.needs import Need, Requirement, name_of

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
    # For `observe`: the round's lanes, and their results before any postprocessor.
    lanes: Sequence[Lane] = ()
    trained: Trained | None = None


def verdict(failed: bool, sharp: bool) -> dict[str, float]:
    """The verdict as a metric. An audit passes only if it was `sharp` enough to catch a fault."""
    return {VERDICT: -1.0 if failed else float(sharp)}


def verdict_in(metrics: Mapping[str, float]) -> str:
    """The verdict in a run's metrics, as a word. It is empty for a run that had no audit."""
    return {1.0: "passed", 0.0: "no power", -1.0: "failed"}.get(metrics.get(VERDICT, 2.0), "")


@dataclass(frozen=True)
class Audit:
    """No audit. A subclass watches the run, and attacks it."""

    revision: ClassVar[int] = 1
    needs: ClassVar[tuple[Need, ...]] = ()

    def requirements(self) -> Iterator[Requirement]:
        """Any audit needs rows that the model has not seen."""
        if type(self) is not Audit:
            yield Requirement("audit", name_of(self), [Need.HELD_OUT])

    def plant(
        self,
        data: Dataset,
        rows: list[np.ndarray],
        architecture: Architecture,
        seed: int,
        copies: int,
    ) -> tuple[Dataset, list[np.ndarray]]:
        """The data to train on and each client's rows, with whatever the audit adds to them.

        Added features come last, and are not exported. Added rows come last too, all of them
        `copies` times over, since a planted person has so many rows.
        """
        return data, rows

    def watch(self, parts: StepParts) -> StepParts:
        """The parts that the clients' steps run, which the audit may wrap to see their inputs."""
        return parts

    def init(self, target: Target) -> Memory:
        """The audit's memory before the first round."""
        return {}

    def observe(self, target: Target, models: Array, round: Round, memory: Memory) -> Memory:
        """The next memory, after seeing the models that the participants send."""
        return memory

    def results(self, target: Target, model: np.ndarray, memory: Memory) -> dict[str, float]:
        """The metrics to log with the last round. The arrays that it is given are on the host."""
        return {}
