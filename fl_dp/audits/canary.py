"""An audit of DP-SGD in one run, by canaries (Steinke, Nasr and Jagielski 2023).

A canary is an extra row, or person, of the largest client whose gradient is one huge coordinate. A
coin decides whether it is there or blank. The engine samples, clips and noises it like any other
row. Canaries have inputs of their own, zero in real rows, so that no real gradient hides them.

Under a secure sum the attacker is an insider, who takes the colluders' shares of the noise away.
"""

import math
from dataclasses import dataclass, replace
from typing import ClassVar, Literal, cast

import numpy as np

from fl_dp.arrays import Array, beside
from fl_dp.audits import gauges
from fl_dp.audits.bounds import gaussian_bound, generic_bound
from fl_dp.data.dataset import Dataset, Split
from fl_dp.data.encoding.sparse import joined, one_each, widened
from fl_dp.errors import require
from fl_dp.federated.audit import Audit, Target, verdict
from fl_dp.federated.round import Memory, Round
from fl_dp.gate.client import Client, Steering
from fl_dp.models.dense import Network
from fl_dp.models.interface import Architecture
from fl_dp.needs import Need
from fl_dp.streams import Streams

_MOST_INPUTS = 256  # added for canaries; bounds the memory that they cost


@dataclass(frozen=True)
class Canary(Audit):
    canaries: int
    bound: Literal["gaussian", "generic"] = "gaussian"

    needs: ClassVar = Need.CLIPPING, Need.BUILT_IN_MODEL

    def __post_init__(self) -> None:
        require(self.canaries >= 100, "audit.canaries", self.canaries, "give at least 100.")

    def _coins(self, architecture: Architecture, seed: int) -> tuple[np.ndarray, int]:
        """Which canaries are present, and the units of the first layer, over which they lie."""
        units = cast(Network, architecture).sizes[1]
        generator = Streams(seed).generator("canaries")
        return generator.random(min(self.canaries, _MOST_INPUTS * units)) < 0.5, units

    def plant(
        self,
        data: Dataset,
        rows: list[np.ndarray],
        architecture: Architecture,
        seed: int,
        copies: int,
    ) -> tuple[Dataset, list[np.ndarray]]:
        present, units = self._coins(architecture, seed)
        inputs, real = math.ceil(len(present) / units), len(data.train)
        if copies > 1:  # a row's unit follows from its number, so each copy starts at the first
            present = np.pad(present, (0, inputs * units - len(present)))
        places, count = np.tile(np.arange(len(present)) // units, copies), copies * len(present)
        added = one_each(data.train.features, data.width + places, np.tile(present, copies), inputs)
        features = joined([widened(data.train.features, inputs), added])
        labels, values = np.pad(data.train.labels, (0, count)), data.train.values
        groups = np.pad(data.train.groups, (0, count), constant_values=-1)
        values = values if values is None else np.pad(values, ((0, count), (0, 0)))
        blank = data.train.blank
        blank = blank if blank is None else np.pad(blank, (0, count))
        train = Split(features, labels, groups, values, blank, count)
        test = replace(data.test, features=widened(data.test.features, inputs))
        rows, host = list(rows), int(np.argmax([len(own) for own in rows]))
        rows[host] = np.concatenate([rows[host], real + np.arange(count)])
        return replace(data, train=train, test=test), rows

    def _present(self, target: Target) -> np.ndarray:
        """For each of the added weights, whether a row touches it."""
        present, units = self._coins(target.architecture, target.seed)
        return np.pad(present, (0, -len(present) % units))

    def init(self, target: Target) -> Memory:
        weights = len(self._present(target))
        moves = {"canaries": np.zeros(weights, np.float32)}
        return moves | gauges.first_memory(len(target.clients), weights)

    def observe(self, target: Target, models: Array, round: Round, memory: Memory) -> Memory:
        host, participants = _host(target).index, list(round.participants)
        if not participants:
            return memory
        starts, moves = (_added(target, each) for each in (round.weights, round.weights - models))
        present = self._present(target)
        # Adam's movement is no sum of its steps' noise, so no share can be taken from it.
        if _host(target).members > 1 and target.trust.known_shares and not target.parts.step.adam:
            moves = moves - _known_noise(target, round, moves, present)
        if gauges.measurable(target):
            found = gauges.measure(target, participants, host, starts, moves, present, memory)
            memory = memory | found
        if host not in participants:
            return memory
        return memory | {"canaries": memory["canaries"] + moves[participants.index(host)]}

    def results(self, target: Target, model: np.ndarray, memory: Memory) -> dict[str, float]:
        host, coins = _host(target), self._coins(target.architecture, target.seed)[0]
        if not host.schedule.steps:  # it joined no round
            return {"audit/epsilon_lower": 0.0} | verdict(failed=False, sharp=False)
        ranked, delta = coins[np.argsort(memory["canaries"][: len(coins)])], host.ledger.delta()
        if self.bound == "generic":
            bound = generic_bound(ranked, host.ledger.training.delta)
        else:
            bound = gaussian_bound(ranked, delta or target.job.privacy.delta)
        found, failed, sharp = {"audit/epsilon_lower": bound}, bound > host.ledger.epsilon(), False
        if memory["rounds"][host.index]:
            seen = memory, host.index, self._present(target)
            noise, pull = gauges.noise(*seen), gauges.pull(*seen, gauges.Planned.of(target, host))
            found |= {"audit/noise_ratio": noise.ratio, "audit/pull_ratio": pull.ratio}
            failed, sharp = failed or noise.failed or pull.failed, pull.sharp
        return found | verdict(failed, sharp)


def _known_noise(target: Target, round: Round, moves: Array, present: np.ndarray) -> Array:
    """The part of a round's movement that the insiders' own shares of the noise made.

    The engine draws the sum of the K shares as one Gaussian. Given that sum, a fraction f of the
    shares is f times the sum, and a rest that is independent of it. The sum is what the same
    batches do not explain, and the rest is sized by it, so nothing here takes the plan's word.
    """
    assert target.engine
    together, steering = target.clients[0], Steering(target.parts.step, round.clip_norm)
    lane = together.lane(round.weights, steering, round.streams(0), None)
    faint = lane.schedule.noise_multiplier * 1e-20  # with none, a secret lane draws other batches
    quiet = replace(lane, schedule=replace(lane.schedule, noise_multiplier=faint))
    noise = moves - _added(target, round.weights - target.engine.train([quiet]))
    known = target.trust.known_shares / together.members
    rest = round.streams().generator("insiders").normal(size=len(present)).astype(np.float32)
    size = (known * (1 - known) * (noise**2).mean()) ** 0.5
    return known * noise + size * beside(noise, rest)


def _host(target: Target) -> Client:
    """The client that has the canaries. It has the most rows, but perhaps not the most people."""
    return max(target.clients, key=lambda client: len(client.rows) - client.size)


def _added(target: Target, weights: Array) -> Array:
    """Of (..., weights), those of the canaries' inputs, in the canaries' order."""
    first_layer = cast(Network, target.architecture).layers(weights)[0]
    added = first_layer[..., target.source.width : -1].swapaxes(-1, -2)
    return added.reshape(*weights.shape[:-1], -1)
