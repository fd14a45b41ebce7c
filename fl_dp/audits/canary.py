"""A lower bound on ε from one run (Steinke, Nasr and Jagielski 2023).

A canary is an extra row of the largest client whose gradient is one huge coordinate. A coin decides
whether it is there or blank. The engine samples, clips and noises it like any other row. Canaries
have inputs of their own, zero in real rows, so that no real gradient hides them.
"""

import math
from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from fl_dp.arrays import Array
from fl_dp.data.dataset import Dataset, Split
from fl_dp.errors import require
from fl_dp.federated.audit import Audit, Target
from fl_dp.federated.context import Client, Memory, Round
from fl_dp.federated.job import Job
from fl_dp.models.dense import Network
from fl_dp.models.interface import Architecture
from fl_dp.streams import Streams

_MOST_INPUTS = 256  # added for canaries; bounds the memory that they cost
_GUESSED = 0.05  # of the canaries, at each end of the ranking
_RISK = 0.05


@dataclass(frozen=True)
class Canary(Audit):
    canaries: int

    def __post_init__(self) -> None:
        require(self.canaries >= 100, "audit.canaries", self.canaries, "give at least 100.")

    def check(self, job: Job) -> None:
        advice = "it audits per-row clipping; use mechanism=dpsgd with a finite ε, or clip_only."
        require(job.mechanism.clips(job.privacy.epsilon), "audit", "canary", advice)
        require(job.model.dense, "audit", "canary", "it needs model=mlp, logistic or svm.")

    def _coins(self, architecture: Architecture, seed: int) -> tuple[np.ndarray, int]:
        """Which canaries are present, and the units of the first layer, over which they lie."""
        units = cast(Network, architecture).sizes[1]
        generator = Streams(seed).generator("canaries")
        return generator.random(min(self.canaries, _MOST_INPUTS * units)) < 0.5, units

    def plant(
        self, data: Dataset, rows: list[np.ndarray], architecture: Architecture, seed: int
    ) -> tuple[Dataset, list[np.ndarray]]:
        present, units = self._coins(architecture, seed)
        count, real = len(present), len(data.train)
        inputs, indices = math.ceil(count / units), np.arange(count)
        features = np.pad(data.train.features, ((0, count), (0, inputs)))
        features[real + indices, data.width + indices // units] = present
        labels = np.concatenate([data.train.labels, -1 - indices % units])
        train = Split(features, labels, np.pad(data.train.groups, (0, count), constant_values=-1))
        test = replace(data.test, features=np.pad(data.test.features, ((0, 0), (0, inputs))))
        rows, host = list(rows), int(np.argmax([len(own) for own in rows]))
        rows[host] = np.concatenate([rows[host], real + indices])
        return replace(data, train=train, test=test), rows

    def init(self, target: Target) -> Memory:
        units = cast(Network, target.architecture).sizes[1]
        return {"canaries": np.zeros((target.data.width - target.source.width) * units, np.float32)}

    def observe(self, target: Target, models: Array, round: Round, memory: Memory) -> Memory:
        if (host := _host(target).index) not in round.participants:
            return memory
        place = round.participants.index(host)
        descent = round.start(place) - models[place]
        first_layer = cast(Network, target.architecture).layers(descent)[0]
        return {"canaries": memory["canaries"] + first_layer[:, target.source.width : -1].T.ravel()}

    def results(self, target: Target, model: np.ndarray, memory: Memory) -> dict[str, float]:
        present = self._coins(target.architecture, target.seed)[0]
        ranked = present[np.argsort(memory["canaries"][: len(present)])]
        each_end = int(_GUESSED * len(present))
        right = int(ranked[-each_end:].sum() + (~ranked[:each_end]).sum())
        delta = _host(target).ledger.training.delta
        return {"audit/epsilon_lower": lower_bound(len(present), 2 * each_end, right, delta)}


def _host(target: Target) -> Client:
    return max(target.clients, key=lambda client: client.size)


def lower_bound(canaries: int, guesses: int, right: int, delta: float) -> float:
    """The largest ε that so many right guesses rule out at 95% confidence (their Corollary 5.4)."""
    from scipy.optimize import brentq
    from scipy.special import bdtrc, expit

    def excess_chance(epsilon: float) -> float:
        at_least = bdtrc(np.arange(right - 1, -2, -1), guesses, expit(epsilon))
        slope = np.max((at_least[1:] - at_least[0]) / np.arange(1, right + 1), initial=0.0)
        return at_least[0] + 2 * canaries * delta * slope - _RISK

    return brentq(excess_chance, 0.0, 30.0) if excess_chance(0.0) < 0 else 0.0
