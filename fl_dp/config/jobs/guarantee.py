"""Whether a job's model can be handed over.

A run is `proved` only if its noise is secret and it reads nothing outside the ledger. Any other run
of a sound mechanism is `simulated`.
"""

from typing import NamedTuple

from fl_dp.config.jobs.setup import Setup
from fl_dp.config.tune import NoTuning
from fl_dp.data.source import Source
from fl_dp.evaluation.decision import Decision
from fl_dp.tasks.built_in import built_in_tasks


class Fault(NamedTuple):
    """A reason why a run is a simulation, and the setting that mends it."""

    fault: str
    remedy: str


def faults(setup: Setup) -> list[Fault]:
    """List all that keeps a job's ε from covering its table."""
    job, schema, assembly, kind = setup.job, setup.schema, setup.assembly, type(setup.source)
    if assembly.guarantee == "none":
        return [Fault("It was trained without DP.", "Use mechanism=dpsgd with a finite epsilon.")]
    custom_loading = (kind.load, kind.screen) != (Source.load, Source.screen)
    applies = {
        (
            "Its ε is nominal: the run does not give it.",
            "Use mechanism=output or dpsgd, and not dataset.scaling=flamby.",
        ): assembly.guarantee == "nominal",
        (
            "It was seeded, and whoever knows or guesses the seed knows the noise.",
            "Set seed=null.",
        ): job.seed is not None,
        (
            "Which rows were held out depended on the other rows' labels and places.",
            "Set dataset.split=coins.",
        ): schema.split != "coins",
        (
            "Its classes, groups and encoding were fitted on held-out rows, without noise.",
            "Set epsilon in place of privacy.noise_multiplier."
            if "noise_multiplier" in assembly.reads
            else "Set dataset.schema=declared or private.",
        ): schema.schema == "held_out" or "noise_multiplier" in assembly.reads,
        (
            "Its partition reads labels or groups, so one row can move others between clients.",
            "Set partition=iid, quantity or column.",
        ): not job.partition.blind,
        (
            "Its thresholds were chosen on validation rows, without noise.",
            "Set decision.private=true.",
        ): type(job.decision) is not Decision and not job.decision.charged,
        (
            "Its settings were tuned on validation rows, without noise.",
            "Give the chosen values, with tune=none.",
        ): not isinstance(setup.tune, NoTuning),
        (
            "Its dataset or task reads the table in a way of its own, without noise.",
            "Save the table, and use dataset=table with a built-in task.",
        ): custom_loading or type(job.task) not in built_in_tasks().values(),
    }
    return [Fault(*texts) for texts in applies if applies[texts]]


def guarantee_of(setup: Setup) -> str:
    """Return the job's guarantee: "proved", "simulated", "nominal" or "none"."""
    claimed = setup.assembly.guarantee
    return "simulated" if claimed == "proved" and faults(setup) else claimed
