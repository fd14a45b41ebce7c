"""What a job's methods make together, whatever its data, and whether they fit each other.

No pair of methods is named here. Each part says what it needs, and `_lacking` says what the
job as a whole cannot give.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace

from fl_dp.accounting.budget import Privacy
from fl_dp.data.dataset import Dataset
from fl_dp.engines.correlated_steps import CorrelatedSteps
from fl_dp.errors import FlDpError, require
from fl_dp.federated.algorithm import Constraint
from fl_dp.federated.audit import Audit
from fl_dp.federated.automatic import CLIP_NORM
from fl_dp.federated.averaging import Averaging
from fl_dp.federated.job_settings import JobSettings
from fl_dp.federated.mechanism import JobView
from fl_dp.federated.parts import Participation, Parts, WeightedMean
from fl_dp.federated.statistics import require_declared
from fl_dp.models.dense import Logistic, Svm
from fl_dp.models.trees import Trees
from fl_dp.needs import Need, Requirement, name_of, require_met


@dataclass(frozen=True, eq=False)
class Assembly:
    """A job's parts, and how its budget is shared out among them. It is `Job.assembly`."""

    parts: Parts
    view: JobView  # what the mechanism is told
    statistics_share: float  # of the budget, for all the statistics together
    calibration_share: float  # of the budget too; 0 if the model is not recalibrated
    clips: bool  # whether local steps clip each row's gradient
    reads: frozenset[str]  # the `privacy` settings that some part does not ignore
    guarantee: str  # of training with secret noise: "proved", "nominal" or "none"
    unit: str  # what ε protects: "record", "person" or "client"
    steps_together: bool  # whether all clients take each step as one, with a sum between them
    needs_of_parts: tuple[Requirement, ...]  # each under the name of the method that set the part

    @property
    def private(self) -> bool:
        """Whether the mechanism has a finite ε."""
        return not self.view.budget.noiseless

    @property
    def covers_own_models(self) -> bool:
        """Whether ε covers any models that the clients keep for themselves."""
        return not self.parts.finetuning or self.parts.finetuning.noise

    @property
    def server_adds_noise(self) -> bool:
        """Whether the mechanism adds its noise at the server.

        It is taken to if it has put a part there, and its local steps have no noise.
        """
        unprotected, optimizer = self.view.unprotected, self.parts.server_optimizer
        if isinstance(optimizer, Averaging):
            optimizer = optimizer.inner
        same_aggregator = self.parts.aggregator is unprotected.aggregator
        return not (self.clips or (same_aggregator and optimizer is unprotected.server_optimizer))

    @property
    def noise_is_in_postprocessors(self) -> bool:
        """Whether the job is private, and only a postprocessor can be the part that adds noise."""
        parts = self.parts
        elsewhere = self.clips or parts.solver or parts.row_release or self.server_adds_noise
        return self.private and not (elsewhere or parts.estimator)


def put_together(job: JobSettings) -> Assembly:
    """The job's parts and budget, before it is known whether they fit each other."""
    mechanism, privacy = job.mechanism, job.privacy
    plain = _plain_parts(job)
    of_algorithm = job.algorithm.configure(plain)
    unprotected = job.constraint.configure(of_algorithm)
    controllers = *unprotected.controllers, *mechanism.controllers(privacy)

    statistics_share = _statistics_share(job, replace(unprotected, controllers=controllers))
    calibration_share = 0.0
    if _is_recalibrated(job, unprotected):
        calibration_share = (1 - statistics_share) * job.calibration_share
    budget = _budget_of_mechanism(job, statistics_share + calibration_share)

    told = {f.name: getattr(job, f.name) for f in fields(JobView) if hasattr(job, f.name)}
    view = JobView(**told, budget=budget, unprotected=unprotected)
    mechanism.check(view)
    protected = mechanism.protect(unprotected, view)
    if protected.query is not unprotected.query or protected.controllers != unprotected.controllers:
        raise FlDpError(
            f"{type(mechanism).__name__}.protect changes the statistics, after the budget has been "
            "shared out. Return a mechanism's own from `controllers(privacy)`."
        )
    clips, private = mechanism.clips(budget.epsilon), not budget.noiseless
    average = job.training.average
    if protected.estimator:  # which takes no local steps
        clips, average = False, 0.0
    parts = replace(
        protected,
        step=replace(protected.step, automatic_clipping=clips and privacy.clipping == "automatic"),
        server_optimizer=Averaging.of(protected.server_optimizer, average, job.rounds),
        controllers=controllers,
        clip_rule=protected.clip_rule if clips or private else None,  # else it is plain SGD
        step_noise=CorrelatedSteps() if clips and private and mechanism.correlation else None,
    )
    needs_of_parts = (
        *of_algorithm.requirements(plain, "algorithm", job.algorithm, private),
        *unprotected.requirements(of_algorithm, "constraint", job.constraint, private),
        *parts.requirements(unprotected, "mechanism", mechanism, private),
    )

    guarantee = "nominal" if job.leak else mechanism.guarantee
    reads = _settings_read(job, private, statistics_share + calibration_share > 0, clips)
    if parts.estimator:
        reads = reads - {"clip_norm", "clipping", "accountant", "composition"} | {"unit"}
    sums_steps = mechanism.unit == "record" and not parts.solver
    return Assembly(
        parts=parts,
        view=view,
        statistics_share=statistics_share,
        calibration_share=calibration_share,
        clips=clips,
        reads=reads,
        guarantee=guarantee if private else "none",
        unit="person" if "unit" in reads and privacy.unit == "person" else mechanism.unit,
        steps_together=(
            job.trust.shares_noise and sums_steps and (mechanism.sums_clients or not private)
        ),
        needs_of_parts=needs_of_parts,
    )


def check_fit(job: JobSettings, assembly: Assembly) -> None:
    """Refuse settings that cannot go together."""
    _check_estimator(job, assembly)
    _check_noise(job, assembly)
    _check_clip_rule(job, assembly.parts)
    _check_correlation(job, assembly)
    _check_local_steps(job, assembly.parts)
    require_met(_requirements(job, assembly), _lacking(job, assembly))
    _check_privacy_settings(job, assembly)


def check_data(job: JobSettings, assembly: Assembly, data: Dataset, rows: int = 0) -> None:
    """Refuse a job that does not suit the data. `rows` counts training rows that lie elsewhere."""
    rows = rows or len(data.train)
    require(job.nodes <= rows, "nodes", job.nodes, f"there are only {rows:,} training rows.")
    met = {
        Need.GROUPS: bool(data.groups),
        Need.CLASSES: data.train.values is None,
        Need.HELD_OUT: data.folds is None,
        Need.TWO_CLASSES: len(data.classes) == 2,
        Need.VALIDATION: len(set(data.validation.labels)) == 2,
    }
    require_met(_requirements(job, assembly), [need for need in met if not met[need]])
    if (weights := job.training.class_weights) is not None:
        advice = f"give one for each class, in this order: {', '.join(data.classes)}."
        require(len(weights) == len(data.classes), "training.class_weights", list(weights), advice)
    if assembly.parts.estimator and data.person:
        advice = "an interval must allow for a person's rows being alike; leave it unset."
        require(assembly.unit == "person", "privacy.unit", "row", advice)
    if job.training.augment:
        from fl_dp.engines.copies import require_usable, row_shape  # which imports PyTorch

        require_usable(job.training.augment, row_shape(data))
    job.algorithm.check(data)
    job.constraint.check(data)


def _plain_parts(job: JobSettings) -> Parts:
    return Parts(job.training.step, WeightedMean(job.algorithm.weighting))


def _spends(job: JobSettings) -> bool:
    """Whether the job has a finite ε, and a mechanism that uses it."""
    return not job.privacy.noiseless and "epsilon" in job.mechanism.reads


def _statistics_share(job: JobSettings, parts: Parts) -> float:
    for statistic in parts.statistics:
        require_declared(statistic)
    shares = [statistic.budget_share for statistic in parts.statistics]
    if _spends(job) and shares and (min(shares) <= 0 or sum(shares) >= 1):
        raise FlDpError(
            f"The statistics take {' + '.join(f'{share:g}' for share in shares)} of the budget. "
            "Set each statistics_share, or budget_share, above 0, and leave some for training."
        )
    return sum(shares)


def _budget_of_mechanism(job: JobSettings, share_taken: float) -> Privacy:
    if _spends(job):
        return job.privacy.share(1 - share_taken)
    return replace(job.privacy, epsilon=math.inf)


def _is_recalibrated(job: JobSettings, unprotected: Parts) -> bool:
    """Whether the job is recalibrated.

    It is not if class weights, a constraint or a user's loss shift its predictions on purpose,
    or if an estimator fits it, which clips no gradient.
    """
    if job.calibration != "auto" or unprotected.estimator:
        return False
    if unprotected.step.class_weights or unprotected.controllers:
        return False
    if getattr(job.model, "loss", None) or isinstance(job.model, Svm | Trees):
        return False
    can_be_asked = job.algorithm.communicates and job.mechanism.recalibrates
    return bool(job.task.derivative_bounds and can_be_asked)


def _settings_read(
    job: JobSettings, private: bool, has_queries: bool, clips: bool
) -> frozenset[str]:
    """The `privacy` settings that make a difference to the job."""
    reads, privacy = set(job.mechanism.reads), job.privacy
    if has_queries and private:
        reads |= {"delta", "composition"}
        if privacy.composes_jointly:
            reads.add("accountant")
    if job.mechanism.unit == "record" and private:
        reads.add("unit")
    if not private and not clips:
        reads.discard("clipping")
    if "clipping" in reads and privacy.clipping == "adaptive":
        reads.add("clip_quantile")
    if "noise_multiplier" in reads:
        reads.remove("epsilon" if privacy.noise_multiplier and private else "noise_multiplier")
    if privacy.budgets and "epsilon" in reads:
        reads.add("budgets")
    return frozenset(reads)


def _requirements(job: JobSettings, assembly: Assembly) -> Iterator[Requirement]:
    """All that the job's methods, parts and settings say that they need."""
    for group in ("model", "mechanism", "algorithm", "constraint", "decision", "audit"):
        method = getattr(job, group)
        yield Requirement(group, name_of(method), getattr(method, "needs", ()))
    if assembly.private:
        yield from job.mechanism.requirements(assembly.server_adds_noise)
    yield from assembly.needs_of_parts
    yield from job.algorithm.requirements()
    yield from job.decision.requirements(assembly.private)
    yield from job.audit.requirements()
    yield from job.requirements(assembly.reads)


def _lacking(job: JobSettings, assembly: Assembly) -> list[Need]:
    """What this job cannot give a part, whatever its data."""
    parts, mechanism, trust = assembly.parts, job.mechanism, job.trust
    by_row = mechanism.unit == "record"
    # Whole updates are clipped however they were made, and a server that adds the noise sees all.
    only_sum_is_seen = trust.shares_noise and by_row
    only_sum_is_seen &= mechanism.sums_clients or not assembly.server_adds_noise
    is_pooled = job.nodes == job.rounds == 1 and parts == _plain_parts(job)
    is_pooled &= not (assembly.private or assembly.clips or job.training.class_weights)
    met = {
        Need.ROUNDS: job.rounds > 1,
        Need.GLOBAL_MODEL: job.algorithm.aggregates,
        Need.CONVEX_LOSS: job.model.linear,
        Need.BUILT_IN_MODEL: job.model.dense,
        Need.LOCAL_STEPS: not parts.solver,
        Need.PLAIN_SGD: not parts.step.has_memory,
        Need.CLIPPING: assembly.clips,
        Need.NOISE_IN_STEPS: (assembly.clips or not assembly.private)
        and by_row
        and not parts.solver,
        Need.SENT_AS_TRAINED: not parts.solver
        and parts.postprocessors == assembly.view.unprotected.postprocessors,
        Need.OWN_NOISE: by_row,
        Need.PRIVATE_MODELS: assembly.covers_own_models or not assembly.private,
        Need.POOLED_ROWS: is_pooled and type(job.audit) is Audit and not job.local_metrics,
        Need.EACH_MESSAGE: not only_sum_is_seen,
        Need.STEPS_APART: not assembly.steps_together,
        Need.SUMMED_ANSWERS: assembly.steps_together or not only_sum_is_seen,
        Need.SUM_OF_CLIENTS: not trust.shares_noise,
        Need.TRUSTED_SERVER: trust.trusts_server,
    }
    return [need for need in met if not met[need]]


def _check_estimator(job: JobSettings, assembly: Assembly) -> None:
    """Refuse the settings that an estimator would ignore, since it takes no local steps."""
    if not (estimator := assembly.parts.estimator):
        return
    estimator.check_task(job.task)
    mechanism, privacy, training = job.mechanism, job.privacy, job.training
    is_gaussian = mechanism.sums_clients and mechanism.clips(1.0) and mechanism.unit == "record"
    is_plain = assembly.parts == replace(assembly.view.unprotected, step=assembly.parts.step)
    is_linear = isinstance(job.model, Logistic) and not isinstance(job.model, Svm)
    needs = {
        "model=logistic or additive": is_linear,
        "privacy.clipping=fixed": privacy.clipping == "fixed",
        "mechanism=dpsgd or none": is_plain and (is_gaussian or not mechanism.reads),
        "constraint=none": type(job.constraint) is Constraint,
        "audit=none": type(job.audit) is Audit,
        "mechanism.bands=1": not mechanism.correlation,
        "rounds=1": job.rounds == 1,
        "algorithm.participation=1": job.algorithm.participation == 1,
        "epsilon in place of privacy.noise_multiplier": not privacy.noise_multiplier,
        "no client optimiser": not assembly.parts.client_optimizer,
        "training.l2=0": not training.l2,
        "training.class_weights=null": training.class_weights is None,
        "local_metrics=false": not job.local_metrics,
    }
    for need, is_met in needs.items():
        require(is_met, "algorithm", name_of(job.algorithm), f"it needs {need}.")


def _check_noise(job: JobSettings, assembly: Assembly) -> None:
    """In a private job, only the mechanism may read rows, and one of its parts must add noise."""
    unprotected, parts = assembly.view.unprotected, assembly.parts
    if not assembly.private:
        return
    if assembly.clips:
        job.mechanism.require_zero_out()
    if unprotected.solver or unprotected.row_release:
        raise FlDpError(
            f"{type(job.algorithm).__name__} sets a solver or a row release, which would read rows "
            "past the mechanism's noise. Set it in a mechanism that declares its cost."
        )
    if assembly.noise_is_in_postprocessors and parts.postprocessors == unprotected.postprocessors:
        raise FlDpError(
            f"{type(job.mechanism).__name__} reads epsilon, but none of its parts can add noise. "
            "Let `clips` return True, or add such a part in `protect`."
        )


def _check_correlation(job: JobSettings, assembly: Assembly) -> None:
    """Refuse what would leave a step out, since later noise is made of every earlier step's."""
    if not (assembly.private and job.mechanism.correlation):
        return
    if assembly.parts.step_noise and type(assembly.parts.participation) is not Participation:
        raise FlDpError(
            f"{type(assembly.parts.participation).__name__} could leave out steps, and correlated "
            "noise needs them all. Use algorithm.participation, which is planned before training."
        )
    require_no_dropouts(job)


def require_no_dropouts(job: JobSettings) -> None:
    """Refuse a trust that allows for dropouts, in a job whose noise is correlated."""
    dropouts = getattr(job.trust, "dropouts", 0)
    advice = "correlated noise needs each client's share in every step; use 0."
    require(not dropouts, "trust.dropouts", dropouts, advice)


def _check_clip_rule(job: JobSettings, parts: Parts) -> None:
    """Refuse a clip rule whose counts have no share of the noise, or that has a rival."""
    if not (rule := parts.clip_rule):
        return
    name = type(rule).__name__
    advice = f"{name} weights the rows in its place; use fixed or adaptive."
    require(not parts.step.automatic_clipping, "privacy.clipping", job.privacy.clipping, advice)
    if not parts.of_a_step.has_counts:
        return
    if not 0 < getattr(rule, "count_share", 0) < 1:
        raise FlDpError(
            f"{name} has counts, so it needs a `count_share` above 0 and below 1, such as 0.05."
        )
    if parts.step_noise:
        raise FlDpError(
            f"{name} has counts, which are accounted only with noise that is independent from step "
            "to step. Use mechanism=dpsgd with one band."
        )


def _check_local_steps(job: JobSettings, parts: Parts) -> None:
    """Refuse augmentation without local steps, and a schedule for steps that lie in one round."""
    takes_steps = not (parts.solver or parts.estimator or isinstance(job.model, Trees))
    if augment := job.training.augment:
        advice = "it copies the rows of local steps, and this job takes none; leave it unset."
        require(takes_steps, "training.augment", augment.name, advice)
    if takes_steps and job.training.is_scheduled:
        advice = "training.schedule and .warmup change the rate between rounds; give at least 2."
        require(job.rounds > 1, "rounds", job.rounds, advice)


def _check_privacy_settings(job: JobSettings, assembly: Assembly) -> None:
    """Refuse a `privacy` setting that the mechanism would otherwise ignore or misread."""
    privacy, reads = job.privacy, job.mechanism.reads
    if CLIP_NORM in job.automatic and "clip_norm" in assembly.reads and assembly.private:
        advice = "it is for a row's gradient, which is not clipped here; give a number."
        require(assembly.clips, CLIP_NORM, "auto", advice)
    if privacy.clipping != "fixed" and {"clip_norm", "epsilon"}.intersection(reads):
        advice = "it is for mechanism=dpsgd, clip_only or client_level; use fixed."
        require("clipping" in reads, "privacy.clipping", privacy.clipping, advice)
    if (sigma := privacy.noise_multiplier) and "epsilon" in reads:
        advice = "it is for mechanism=dpsgd or client_level; set epsilon."
        require("noise_multiplier" in reads, "privacy.noise_multiplier", sigma, advice)
        advice = "each client's ε follows from it; leave privacy.budgets unset."
        require(not privacy.budgets, "privacy.noise_multiplier", sigma, advice)
    if "budgets" in assembly.reads:
        advice = "the other clients need a finite epsilon too."
        require(not privacy.noiseless, "privacy.budgets", privacy.budgets, advice)
