"""Cells with invented metrics, for which the right verdict on a claim is known."""

import random
import uuid
from dataclasses import dataclass, field
from typing import NamedTuple

from fl_dp.papers.grid import Grid
from fl_dp.reporting.runs.cell import Cell
from fl_dp.tracking.params import spell
from fl_dp.tracking.runs import StoredRun

ROUNDS = 20
RISE = "rise"  # stands among the metrics for the round in which F1 jumps from 0 to 1
# Each seed moves every metric alike, by more than many claimed effects. Only pairing cancels that.
_LUCK = (-0.01, 0.0, 0.01)
_TAGS = {
    "format": "1",
    "data.synthetic": "false",
    "privacy.guarantee": "proved",
    "privacy.unit": "record",
    "privacy.trust": "local",
}


@dataclass(frozen=True)
class Curves:
    """Stands in for the store, from which a cell reads only its F1 by round."""

    experiment: str = ""
    rises: dict = field(default_factory=dict)

    def curve(self, run_id, key):
        return {step: float(step >= round(self.rises[run_id])) for step in range(1, ROUNDS + 1)}


class Fault(NamedTuple):
    """A value that contradicts a claim, in the cells that have the settings `where`."""

    where: dict
    metric: str
    value: float
    noisy: bool = False  # if so, the seeds differ so much that one of them has the true value

    def by_seed(self, true):
        spread = self.value - true if self.noisy else 0
        return [self.value - spread, self.value, self.value + spread]


def cell(settings, metrics, faults):
    values = {metric: [value] * len(_LUCK) for metric, value in metrics.items()}
    for fault in faults:
        if fault.where.items() <= settings.items():
            values[fault.metric] = fault.by_seed(metrics[fault.metric])
    params, runs = {key: spell(value) for key, value in settings.items()}, []
    for seed, luck in enumerate(_LUCK):
        own = {metric: each[seed] + luck for metric, each in values.items()}
        # An interval of no width decides nothing, so each cell has a little luck of its own.
        wobble = random.Random(f"{settings} {seed}")
        own = {metric: value + wobble.gauss(0, 1e-5) for metric, value in own.items()}
        if RISE in own:
            own[RISE] += seed == 0 and "partition.alpha" in settings
        seeded = params | {"seed": str(seed)}
        runs.append(StoredRun(uuid.uuid4().hex, "", "FINISHED", seeded, _TAGS, own))
    store = Curves(rises={run.id: run.metrics.get(RISE) for run in runs})
    return Cell(store, params, tuple(runs), None)


def grid(points, faults=()):
    """A grid from pairs of settings and metrics."""
    return Grid([cell(settings, metrics, faults) for settings, metrics in points], [], [])


def verdicts_in(sections):
    (table,) = (part for part in sections[0].parts if getattr(part, "name", "") == "claims")
    return dict(zip(table.frame["claim"], table.frame["verdict"], strict=True))
