"""What a job's methods make together, whatever its data, and whether they fit each other."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace

from fl_dp.accounting.budget import Privacy
from fl_dp.data.dataset import Dataset
from fl_dp.errors import FlDpError, require
from fl_dp.evaluation.decision import Decision
from fl_dp.federated.audit import Audit
from fl_dp.federated.automatic import CLIP_NORM
from fl_dp.federated.averaging import Averaging
from fl_dp.federated.job import Job
from fl_dp.federated.mechanism import JobView
from fl_dp.federated.parts import Participation, Parts, WeightedMean
from fl_dp.federated.statistics import check_declared
from fl_dp.models.dense import Svm
from fl_dp.models.trees import Trees
from fl_dp.needs import Need, require_met


@dataclass(frozen=True, eq=False)
class Assembly:
    parts: Parts
    view: JobView  # what the mechanism is told
    statistics_share: float  # of the budget, for all the statistics together
    calibration_share: float  # likewise; 0 if the model is not recalibrated
    clips: bool  # whether local steps clip each row's gradient
    reads: frozenset[str]  # the `privacy` settings that some part does not ignore
    guarantee: str  # of training with secret noise: "proved", "nominal" or "none"
    unit: str  # what ε protects: "record", "person" or "client"
    steps_together: bool  # whether all clients take each step as one, with a sum between them

    @property
    def private(self) -> bool:
        return not self.view.budget.noiseless

    @property
    def covers_own_models(self) -> bool:
        """Whether ε covers any models that the clients keep for themselves."""
        return not self.parts.finetuning or self.parts.finetuning.noise

    @property
    def server_adds_noise(self) -> bool:
        """Whether it may: the mechanism has a part there, and local steps have no noise."""
        wanted, parts = self.view.unprotected, self.parts
        optimizer = parts.server_optimizer
        optimizer = optimizer.inner if isinstance(optimizer, Averaging) else optimizer
        same = parts.aggregator is wanted.aggregator and optimizer is wanted.server_optimizer
        return not (same or self.clips)

    @property
    def noise_is_in_postprocessors(self) -> bool:
        """Whether no other part can add it."""
        parts = self.parts
        others = self.clips or parts.solver or parts.row_release or self.server_adds_noise
        return self.private and not others


def assemble(job: Job) -> Assembly:
    """The job's parts and budget. It refuses settings that cannot go together."""
    assembly = _put_together(job)
    if isinstance(job.model, Trees):
        _check_trees(job, assembly)
    _check_noise(job, assembly)
    require_met(_needs(job, assembly), _lacking(job, assembly))
    _check_privacy_settings(job, assembly)
    return assembly


def noises_at_server(job: Job) -> bool:
    """Whether its mechanism has a part at the server that may be the one to add the noise."""
    return _put_together(job).server_adds_noise


def _put_together(job: Job) -> Assembly:
    mechanism, privacy = job.mechanism, job.privacy
    plain = Parts(job.training.step, WeightedMean(job.algorithm.weighting))
    wanted = job.constraint.configure(job.algorithm.configure(plain))
    controllers = *wanted.controllers, *mechanism.controllers(privacy)
    for statistic in filter(None, (wanted.query, *controllers)):
        check_declared(statistic, statistic in controllers)
    share = _statistics_share(job, replace(wanted, controllers=controllers))
    calibration = (1 - share) * job.calibration_share * _recalibrates(job, wanted)
    budget = _budget(job, share + calibration)
    told = {f.name: getattr(job, f.name) for f in fields(JobView) if hasattr(job, f.name)}
    view, clips = (
        JobView(**told, budget=budget, unprotected=wanted),
        mechanism.clips(budget.epsilon),
    )
    mechanism.check(view)
    parts = mechanism.protect(wanted, view)
    if parts.query is not wanted.query or parts.controllers != wanted.controllers:
        raise FlDpError(
            f"{type(mechanism).__name__}.protect changes the statistics, after the budget has been "
            "shared out. Return a mechanism's own from `controllers(privacy)`."
        )
    parts = replace(
        parts,
        step=replace(parts.step, automatic_clipping=clips and privacy.clipping == "automatic"),
        server_optimizer=Averaging.of(parts.server_optimizer, job.training.average, job.rounds),
        controllers=controllers,
    )
    guarantee = "none" if budget.noiseless else "nominal" if job.leak else mechanism.guarantee
    reads = _reads(job, budget, share + calibration, clips)
    unit = "person" if "unit" in reads and privacy.unit == "person" else mechanism.unit
    together = job.trust.shares_noise and mechanism.unit == "record" and not parts.solver
    together &= mechanism.sums_clients or budget.noiseless
    return Assembly(parts, view, share, calibration, clips, reads, guarantee, unit, together)


def check_data(job: Job, assembly: Assembly, data: Dataset, rows: int = 0) -> None:
    """Refuse a job that does not suit the data. `rows` counts training rows that lie elsewhere."""
    rows, classes, weights = rows or len(data.train), data.classes, job.training.class_weights
    require(job.nodes <= rows, "nodes", job.nodes, f"there are only {rows:,} training rows.")
    if weights is not None:
        require(
            data.train.values is None,
            "training.class_weights",
            list(weights),
            f"it needs {Need.CLASSES.value}.",
        )
        advice = f"give one for each class, in this order: {', '.join(classes)}."
        require(len(weights) == len(classes), "training.class_weights", list(weights), advice)
    given = {
        Need.GROUPS: bool(data.groups),
        Need.CLASSES: data.train.values is None,
        Need.HELD_OUT: data.folds is None,
        Need.TWO_CLASSES: len(classes) == 2,
        Need.VALIDATION: len(set(data.validation.labels)) == 2,
    }
    require_met(_needs(job, assembly), [need for need, met in given.items() if not met])
    job.algorithm.check(data)
    job.constraint.check(data)


def _spends(job: Job) -> bool:
    return not job.privacy.noiseless and "epsilon" in job.mechanism.reads


def _statistics_share(job: Job, parts: Parts) -> float:
    shares = [each.budget_share for each in (parts.query, *parts.controllers) if each]
    if _spends(job) and shares and (min(shares) <= 0 or sum(shares) >= 1):
        raise FlDpError(
            f"The statistics take {' + '.join(f'{share:g}' for share in shares)} of the budget. "
            "Set each statistics_share, or budget_share, above 0, and leave some for training."
        )
    return sum(shares)


def _budget(job: Job, taken: float) -> Privacy:
    """What is left for the mechanism."""
    return job.privacy.share(1 - taken) if _spends(job) else replace(job.privacy, epsilon=math.inf)


def _recalibrates(job: Job, wanted: Parts) -> bool:
    """Not where the settings shift the predictions on purpose, which that would undo."""
    on_purpose = wanted.step.class_weights or wanted.controllers or getattr(job.model, "loss", None)
    able = job.task.derivative_bounds and not isinstance(job.model, Svm | Trees)
    able = able and job.algorithm.communicates and job.mechanism.recalibrates
    return bool(job.calibration == "auto" and able and not on_purpose)


def _reads(job: Job, budget: Privacy, statistics_share: float, clips: bool) -> frozenset[str]:
    reads, privacy = set(job.mechanism.reads), job.privacy
    if statistics_share and not budget.noiseless:
        reads |= {"delta", "composition"}
        if privacy.composes_jointly:
            reads.add("accountant")
    if job.mechanism.unit == "record" and not budget.noiseless:
        reads.add("unit")
    if budget.noiseless and not clips:
        reads.discard("clipping")
    if "clipping" in reads and privacy.clipping == "adaptive":
        reads.add("clip_quantile")
    if "noise_multiplier" in reads:
        given = privacy.noise_multiplier and not budget.noiseless
        reads.remove("epsilon" if given else "noise_multiplier")
    if privacy.budgets and "epsilon" in reads:
        reads.add("budgets")
    return frozenset(reads)


def _name(part: object) -> str:
    return getattr(part, "name", type(part).__name__.lower())


def _needs(job: Job, assembly: Assembly) -> Iterator[tuple[str, object, tuple[Need, ...]]]:
    """What each part says that it needs, and what follows from the parts that it has set."""
    for group in ("mechanism", "algorithm", "constraint", "decision", "audit"):
        yield group, _name(part := getattr(job, group)), part.needs
    algorithm, wanted, private = job.algorithm, assembly.view.unprotected, assembly.private
    yield from _needs_of_trust(job, assembly)
    for controller in assembly.parts.controllers:
        # A mechanism knows what its own may steer. Any other's steering must be hidden by clipping.
        noise = Need.NOISE_IN_STEPS if controller in wanted.controllers else Need.OWN_NOISE
        yield *controller.setting, (noise, Need.GLOBAL_MODEL, Need.ROUNDS)
    if job.local_metrics:
        yield "local_metrics", "true", (Need.CLASSES, Need.HELD_OUT)
    if wanted.finetuning and wanted.finetuning.noise and private:
        needs: tuple[Need, ...] = Need.CLIPPING, Need.EACH_MESSAGE
        yield "algorithm.noise", "true", needs
    if type(job.decision) is not Decision:  # which is stored with the shared model
        yield "decision", _name(job.decision), (Need.PRIVATE_MODELS,)
    if type(job.audit) is not Audit:
        yield "audit", _name(job.audit), (Need.HELD_OUT,)
    if wanted.drift:
        yield "algorithm", _name(algorithm), (Need.LOCAL_STEPS, Need.OWN_NOISE, Need.PLAIN_SGD)
    if wanted.step.group_weights and private:  # only clipping hides a row's group
        yield "algorithm", _name(algorithm), (Need.CLIPPING,)
    if algorithm.weighting == "noise":
        yield "algorithm.weighting", "noise", (Need.SENT_AS_TRAINED,)
    if (share := algorithm.participation) < 1:
        needs = Need.OWN_NOISE, Need.NOISE_IN_STEPS, Need.SENT_AS_TRAINED, Need.GLOBAL_MODEL
        yield "algorithm.participation", share, needs
    if "budgets" in assembly.reads:
        yield "privacy.budgets", job.privacy.budgets, (Need.OWN_NOISE,)
    if job.decision.charged and private:
        yield "decision.private", "true", (Need.OWN_NOISE,)


def _needs_of_trust(job: Job, assembly: Assembly) -> Iterator[tuple[str, object, tuple[Need, ...]]]:
    """The settings that cannot work with every trust."""
    algorithm, mechanism, wanted = job.algorithm, job.mechanism, assembly.view.unprotected
    if assembly.private and not mechanism.sums_clients:
        need = Need.TRUSTED_SERVER if assembly.server_adds_noise else Need.SUM_OF_CLIENTS
        yield "mechanism", _name(mechanism), (need,)
    if mechanism.unit == "client":  # which clips whole updates, however they were made
        return
    plain = type(wanted.aggregator) is WeightedMean and type(wanted.participation) is Participation
    changed = assembly.private and assembly.parts.aggregator is not wanted.aggregator
    apart = {
        ("algorithm", _name(algorithm)): not plain or wanted.query or wanted.postprocessors,
        ("mechanism", _name(mechanism)): assembly.parts.postprocessors or changed,
        ("algorithm.weighting", algorithm.weighting): algorithm.weighting != "size",
        ("algorithm.participation", algorithm.participation): algorithm.participation < 1,
        ("privacy.budgets", str(job.privacy.budgets)): "budgets" in assembly.reads,
        ("local_metrics", "true"): job.local_metrics,
    }
    if assembly.steps_together and (wanted.step.proximal or wanted.drift):
        yield "algorithm", _name(algorithm), (Need.STEPS_APART,)
    if mechanism.sums_clients or not assembly.server_adds_noise:
        yield from ((*setting, (Need.EACH_MESSAGE,)) for setting, used in apart.items() if used)


def _lacking(job: Job, assembly: Assembly) -> list[Need]:
    parts, by_row = assembly.parts, job.mechanism.unit == "record"
    noise_in_steps = assembly.clips or not assembly.private
    given = {
        Need.ROUNDS: job.rounds > 1,
        Need.GLOBAL_MODEL: job.algorithm.aggregates,
        Need.CONVEX_LOSS: job.model.linear,
        Need.BUILT_IN_MODEL: job.model.dense,
        Need.LOCAL_STEPS: not parts.solver,
        Need.PLAIN_SGD: not parts.step.has_memory,
        Need.CLIPPING: assembly.clips,
        Need.NOISE_IN_STEPS: noise_in_steps and by_row and not parts.solver,
        Need.SENT_AS_TRAINED: not (parts.solver or parts.postprocessors),
        Need.OWN_NOISE: by_row,
        Need.PRIVATE_MODELS: assembly.covers_own_models or not assembly.private,
        Need.EACH_MESSAGE: not job.trust.shares_noise,
        Need.STEPS_APART: not assembly.steps_together,
        Need.SUM_OF_CLIENTS: not job.trust.shares_noise,
        Need.TRUSTED_SERVER: job.trust.trusts_server,
    }
    return [need for need, met in given.items() if not met]


def _check_trees(job: Job, assembly: Assembly) -> None:
    plain = Parts(job.training.step, WeightedMean(job.algorithm.weighting))
    pooled = job.nodes == job.rounds == 1 and assembly.parts == plain and not assembly.clips
    alone = type(job.audit) is Audit and not (job.local_metrics or job.training.class_weights)
    advice = "it is a reference without DP: use baselines=true, or mechanism=none nodes=1 rounds=1."
    require(pooled and alone and not assembly.private, "model", "trees", advice)


def _check_noise(job: Job, assembly: Assembly) -> None:
    """In a private job nothing reads rows past the mechanism, which must have a noisy part."""
    wanted, parts = assembly.view.unprotected, assembly.parts
    if not assembly.private:
        return
    if wanted.solver or wanted.row_release:
        raise FlDpError(
            f"{type(job.algorithm).__name__} sets a solver or a row release, which would read rows "
            "past the mechanism's noise. Set it in a mechanism that declares its cost."
        )
    if assembly.noise_is_in_postprocessors and parts.postprocessors == wanted.postprocessors:
        raise FlDpError(
            f"{type(job.mechanism).__name__} reads epsilon, but none of its parts can add noise. "
            "Let `clips` return True, or add such a part in `protect`."
        )


def _check_privacy_settings(job: Job, assembly: Assembly) -> None:
    privacy, own = job.privacy, job.mechanism.reads
    if CLIP_NORM in job.automatic and "clip_norm" in own and assembly.private:
        advice = "it is for a row's gradient, which is not clipped here; give a number."
        require(assembly.clips, CLIP_NORM, "auto", advice)
    if privacy.clipping != "fixed" and {"clip_norm", "epsilon"}.intersection(own):
        advice = "it is for mechanism=dpsgd, clip_only or client_level; use fixed."
        require("clipping" in own, "privacy.clipping", privacy.clipping, advice)
    if (sigma := privacy.noise_multiplier) and "epsilon" in own:
        advice = "it is for mechanism=dpsgd or client_level; set epsilon."
        require("noise_multiplier" in own, "privacy.noise_multiplier", sigma, advice)
        advice = "each client's ε follows from it; leave privacy.budgets unset."
        require(not privacy.budgets, "privacy.noise_multiplier", sigma, advice)
    if "budgets" in assembly.reads:
        advice = "the other clients need a finite epsilon too."
        require(not privacy.noiseless, "privacy.budgets", privacy.budgets, advice)
