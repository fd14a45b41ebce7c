"""An audit of DP-SGD in one run, by canaries (Steinke, Nasr and Jagielski 2023).

A canary is an extra row, or person, of the largest client whose gradient is one huge coordinate. A
coin decides whether it is there or blank. The engine samples, clips and noises it like any other
row. Canaries have inputs of their own, zero in real rows, so that no real gradient hides them.
Each canary moves one weight: that between one of these inputs and one unit of the first layer.

Under a secure sum the attacker is an insider, who takes the colluders' shares of the noise away.

The bound on ε is from the models as they are sent, after every part of the client's. With
correlated noise, it is from the whitened sums of their noisy gradients.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Literal

import numpy as np

from fl_dp.accounting.entry import Entry
from fl_dp.arrays import Array, beside, namespace
from fl_dp.audits import gauges, watching, whitening
from fl_dp.audits.bounds import gaussian_bound, generic_bound
from fl_dp.data.dataset import Dataset, Split
from fl_dp.data.encoding.sparse import Features, joined, one_each, widened
from fl_dp.engines.lane import Lane, Trained, train_with_memory
from fl_dp.engines.step_parts import StepParts
from fl_dp.errors import require
from fl_dp.federated.audit import Audit, Target, verdict
from fl_dp.federated.round import Memory, Round
from fl_dp.gate.client import Client
from fl_dp.models.dense import Network
from fl_dp.models.interface import Architecture
from fl_dp.needs import Need
from fl_dp.streams import Streams

_MOST_INPUTS = 256  # The inputs that are added for canaries are limited, to bound their memory.


@dataclass(frozen=True)
class Canary(Audit):
    """The canary audit, which compares a lower bound on ε with what the ledger claims.

    Where it can, it also measures the noise and the clipping, as `gauges` describes.
    """

    canaries: int
    bound: Literal["gaussian", "generic"] = "gaussian"

    needs: ClassVar = Need.CLIPPING, Need.BUILT_IN_MODEL

    def __post_init__(self) -> None:
        require(self.canaries >= 100, "audit.canaries", self.canaries, "give at least 100.")

    def _toss_coins(self, architecture: Architecture, seed: int) -> np.ndarray:
        """Decide whether each canary is present. A small first layer has room for fewer."""
        count = min(self.canaries, _MOST_INPUTS * _first_layer_units(architecture))
        return Streams(seed).generator("canaries").random(count) < 0.5

    def plant(
        self,
        data: Dataset,
        rows: list[np.ndarray],
        architecture: Architecture,
        seed: int,
        copies: int,
    ) -> tuple[Dataset, list[np.ndarray]]:
        """Add the canaries' inputs to the data, and their rows to the client with the most rows."""
        present = self._toss_coins(architecture, seed)
        units = _first_layer_units(architecture)
        inputs = math.ceil(len(present) / units)
        if copies > 1:  # a row's unit follows from its number, so each copy starts at the first
            present = np.pad(present, (0, inputs * units - len(present)))
        columns = data.width + np.tile(np.arange(len(present)) // units, copies)
        canary_features = one_each(data.train.features, columns, np.tile(present, copies), inputs)
        train = _with_canaries(data.train, canary_features, inputs)
        test = replace(data.test, features=widened(data.test.features, inputs))

        rows = list(rows)
        host = int(np.argmax([len(client_rows) for client_rows in rows]))
        rows[host] = np.concatenate([rows[host], np.arange(len(data.train), len(train))])
        return replace(data, train=train, test=test), rows

    def watch(self, parts: StepParts) -> StepParts:
        """Let the gauges see the noisy values that a step's own parts are given."""
        return watching.watched(parts)

    def _touched_weights(self, target: Target) -> np.ndarray:
        """Tell for each added weight whether a present canary moves it. The last may have none."""
        present = self._toss_coins(target.architecture, target.seed)
        return np.pad(present, (0, -len(present) % _first_layer_units(target.architecture)))

    def init(self, target: Target) -> Memory:
        """Start the sum of the added weights' movements, and the gauges' sums, at zero."""
        weights = len(self._touched_weights(target))
        moves = {"canaries": np.zeros(weights, np.float32)}
        return moves | gauges.first_memory(target, weights)

    def observe(self, target: Target, models: Array, round: Round, memory: Memory) -> Memory:
        """Record how far the added weights moved in the models that the participants sent."""
        host = _host(target)
        participants = list(round.participants)
        if not participants:
            return memory
        starts = _added_weights(target, round.weights)
        moves = _added_weights(target, round.weights - models)
        touched = self._touched_weights(target)
        gauged = _gauged_moves(target, round, target.lanes, target.trained)
        has_parts = target.parts.of_a_step.are_set
        # Adam's movement is no sum of its steps' noise, so no share can be taken from it. Nor can
        # one from the model that a step's own parts make.
        if (
            host.members > 1
            and target.trust.known_shares
            and (has_parts or not target.parts.step.adam)
        ):
            gauged = gauged - _known_noise(target, round, gauged, len(touched))
            if not has_parts:
                moves = gauged
        if gauges.measurable(target, round.lr):
            memory = gauges.measure(target, round, host.index, starts, gauged, touched, memory)
        if host.index not in participants:
            return memory
        return memory | {"canaries": memory["canaries"] + moves[participants.index(host.index)]}

    def results(self, target: Target, model: np.ndarray, memory: Memory) -> dict[str, float]:
        """Return the lower bound on ε, the gauges' readings if there are any, and the verdict."""
        host = _host(target)
        if not host.schedule.steps:  # it joined no round
            return {"audit/epsilon_lower": 0.0} | verdict(failed=False, sharp=False)
        present = self._toss_coins(target.architecture, target.seed)
        # Correlated noise cancels in part of the movement, which only the gauges' sum makes use of.
        moves = memory["of host" if "past" in memory else "canaries"]
        ranked = present[np.argsort(moves[: len(present)])]
        if self.bound == "generic":
            bound = generic_bound(ranked, host.ledger.training.delta)
        else:
            bound = gaussian_bound(ranked, host.ledger.delta() or target.job.privacy.delta)
        metrics = {"audit/epsilon_lower": bound}
        refuted = bound > host.ledger.epsilon()
        if not memory["rounds"][host.index]:  # the gauges measured nothing
            return metrics | verdict(refuted, sharp=False)

        touched = self._touched_weights(target)
        noise = gauges.noise(memory, host.index, touched)
        pull = gauges.pull(target, memory, host, touched)
        metrics |= {"audit/noise_ratio": noise.ratio, "audit/pull_ratio": pull.ratio}
        return metrics | verdict(refuted or noise.failed or pull.failed, pull.sharp)


def _with_canaries(train: Split, canary_features: Features, inputs: int) -> Split:
    """Append the canaries' rows, which have no group. The real rows get `inputs` zeros each."""
    count = canary_features.shape[0]
    return Split(
        features=joined([widened(train.features, inputs), canary_features]),
        labels=np.pad(train.labels, (0, count)),
        groups=np.pad(train.groups, (0, count), constant_values=-1),
        values=None if train.values is None else np.pad(train.values, ((0, count), (0, 0))),
        blank=None if train.blank is None else np.pad(train.blank, (0, count)),
        canaries=count,
    )


def _gauged_moves(
    target: Target, round: Round, lanes: Sequence[Lane], trained: Trained | None
) -> Array:
    """Return the added weights' movement that the gauges read, as (lanes, added weights)."""
    assert trained
    if not target.parts.of_a_step.are_set:
        return _added_weights(target, round.weights - trained.models)
    sums = list(map(watching.sum_of_gradients, lanes, trained.memories))
    return _added_weights(target, namespace(trained.models).stack(sums))


def _known_noise(target: Target, round: Round, moves: Array, weights: int) -> Array:
    """Draw the part of a round's movement that the insiders' own shares of the noise made.

    The engine draws the sum of the K shares as one Gaussian. Given that sum, a fraction f of the
    shares adds up to f times the sum, plus a residual that is independent of it. The sum is found
    by training on the same batches again with next to no noise, and the residual's size follows
    from the sum's. So nothing here relies on the noise that the plan states.
    """
    assert target.engine
    all_clients = target.clients[0]  # under a secure sum they step together, as one
    (lane,) = target.lanes
    faint = lane.schedule.noise_multiplier * 1e-20  # with none, a secret lane draws other batches
    quiet_lane = replace(lane, schedule=replace(lane.schedule, noise_multiplier=faint))
    quiet = train_with_memory(target.engine, [quiet_lane])
    noise = moves - _gauged_moves(target, round, [quiet_lane], quiet)

    fraction = target.trust.known_shares / all_clients.members
    residual = _unit_residual(all_clients.ledger.training, round, weights).astype(np.float32)
    residual_std = (fraction * (1 - fraction) * (noise**2).mean()) ** 0.5
    return fraction * noise + residual_std * beside(noise, residual)


def _unit_residual(entry: Entry, round: Round, weights: int) -> np.ndarray:
    """Draw standard normals for a round, which are correlated across rounds as the noise is."""

    def normals(number: int) -> np.ndarray:
        return replace(round.streams(), round=number).generator("insiders").normal(size=weights)

    if not whitening.can_be_whitened(entry):
        return normals(round.number)
    loadings = whitening.whitening_of(entry).factor[round.number - 1, : round.number]
    drawn = np.array([normals(number) for number in range(1, round.number + 1)])
    return loadings @ drawn / np.linalg.norm(loadings)


def _host(target: Target) -> Client:
    """Find the client that has the canaries, by the rows that it has beyond its public size.

    It had the most rows before they were planted, but perhaps not the most people.
    """
    return max(target.clients, key=lambda client: len(client.rows) - client.size)


def _dense_network(architecture: Architecture) -> Network:
    """Return the architecture as the stack of dense layers that the audit requires."""
    assert isinstance(architecture, Network)  # `Canary.needs` refuses any other model
    return architecture


def _first_layer_units(architecture: Architecture) -> int:
    """Count the units of the first layer. So many canaries share each added input."""
    return _dense_network(architecture).sizes[1]


def _added_weights(target: Target, weights: Array) -> Array:
    """Pick from (..., weights) those of the added inputs, in the order of their canaries."""
    first_layer = _dense_network(target.architecture).layers(weights)[0]  # (..., units, inputs + 1)
    added = first_layer[..., target.source.width : -1].swapaxes(-1, -2)
    return added.reshape(*weights.shape[:-1], -1)
