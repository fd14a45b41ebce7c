"""Classes with hooks, as a job's mechanism and algorithm; and the job, as those hooks see it."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, cast

from fl_dp.accounting.ledger import Charge
from fl_dp.accounting.schedule import Schedule
from fl_dp.data.dataset import Dataset
from fl_dp.errors import FlDpError
from fl_dp.federated.algorithm import Algorithm
from fl_dp.federated.job import Job
from fl_dp.federated.mechanism import PrivacyMechanism
from fl_dp.federated.parts import Parts, WeightedMean
from fl_dp.identity import is_users, lineage
from fl_dp.methods.released import hooks


def adapted(part: Any) -> Any:
    """A part that a `Job` takes, from one of either kind."""
    if isinstance(part, hooks.Mechanism):
        return HookedMechanism(part)
    return HookedAlgorithm(part.weighting, part) if isinstance(part, hooks.FedAvg) else part


def as_written(part: Any) -> Any:
    """The inverse of `adapted`."""
    return part.hooks if isinstance(part, HookedMechanism | HookedAlgorithm) else part


def overrides(mechanism: Any, hook: str) -> bool:
    own = getattr(type(mechanism), hook, None)
    return isinstance(mechanism, hooks.Mechanism) and own is not getattr(hooks.Mechanism, hook)


class _View:
    """An object, with some attributes replaced."""

    def __init__(self, behind: Any, **replaced: Any) -> None:
        vars(self).update(replaced, _behind=behind)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_behind"), name)


def job_view(job: Job) -> Any:
    algorithm = as_written(job.algorithm)
    if algorithm is job.algorithm:
        proximal = job.unprotected.step.proximal
        algorithm = _View(algorithm, pull=proximal, budget_share=job.query_share)
    return _View(job, mechanism=as_written(job.mechanism), algorithm=algorithm)


def _of_hooks(name: str) -> Any:
    return property(lambda self: getattr(self.hooks, name))


@dataclass(frozen=True)
class HookedMechanism(PrivacyMechanism):
    hooks: hooks.Mechanism

    unit, guarantee, neighbours = map(_of_hooks, ("unit", "guarantee", "neighbours"))
    reads, warning, clips = map(_of_hooks, ("reads", "warning", "clips"))
    follows_ledger: ClassVar = False

    def check(self, job: Job) -> None:
        aggregator = job.unprotected.aggregator
        hook = next((h for h in ("aggregate", "participants") if overrides(self.hooks, h)), None)
        if hook and not isinstance(aggregator, WeightedMean):
            raise FlDpError(
                f"{type(self.hooks).__name__}.{hook} needs a weighted mean of the clients, and "
                f"{type(aggregator).__name__} is none; choose another algorithm."
            )
        self.hooks.check(job_view(job))

    def plan(self, job: Job, rows: int, classes: int) -> tuple[Schedule, Charge]:
        plan = self.hooks.plan(job_view(job), rows, classes)
        return plan.schedule, plan.ledger

    def protect(self, parts: Parts, job: Job) -> Parts:
        """These say that the parts exist, for packing. `HookedRun` makes the calls."""
        if overrides(self.hooks, "prepare"):
            parts = replace(parts, row_release=cast(Any, self.hooks.prepare))
        says = any("solves" in vars(kind) for kind in lineage([type(self.hooks)]) if is_users(kind))
        if self.hooks.solves if says else overrides(self.hooks, "solve"):
            parts = replace(parts, solver=cast(Any, self.hooks.solve))
        return parts


@dataclass(frozen=True)
class HookedAlgorithm(Algorithm):
    hooks: hooks.FedAvg

    query_reads: ClassVar = ("composition", "accountant")
    follows_ledger: ClassVar = False

    def statistics(self, job: Job) -> Charge | None:
        return self.hooks.ledger(job_view(job))

    def check(self, data: Dataset) -> None:
        self.hooks.check(data)

    def configure(self, parts: Parts) -> Parts:
        """The hooks stand in for a query: they have its share, and add their own noise."""
        query = cast(Any, self.hooks) if self.hooks.budget_share else None
        return replace(parts, step=replace(parts.step, proximal=self.hooks.pull), query=query)
