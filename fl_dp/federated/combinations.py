"""Settings that cannot go together, because a guarantee would be false or a setting ignored."""

from typing import TYPE_CHECKING

from fl_dp.errors import FlDpError, require

if TYPE_CHECKING:
    from fl_dp.federated.job import Job

_HOOKS = "the first release's hooks cannot take it."
_PLAIN_STEPS = "it needs mechanism=dpsgd, clip_only or none."


def check_combinations(job: "Job") -> None:
    _check_reading(job)
    _check_steering(job)
    _check_sharing(job)
    _check_privacy(job)


def _check_reading(job: "Job") -> None:
    """An algorithm may read private rows only through a statistic that is paid for."""
    wanted, name = job.unprotected, type(job.algorithm).__name__
    if job.budget.noiseless:
        return
    if wanted.solver or wanted.row_release:
        raise FlDpError(
            f"{name} sets a solver or a row release, which would read rows past the "
            "mechanism's noise. Set it in a mechanism that declares its cost."
        )
    if wanted.step.group_weights:
        advice = "weights by group read each row's group, which only clipping hides."
        require(job.mechanism.clips(job.budget.epsilon), "algorithm", name.lower(), advice)


def check_shares(job: "Job") -> None:
    shares = [statistic.budget_share for statistic in job.statistics]
    if job.privacy.noiseless or "epsilon" not in job.mechanism.reads or not shares:
        return
    if len(shares) == 1 and not 0 < shares[0] < 1:
        name = type(job.algorithm).__name__
        raise FlDpError(f"{name}'s query has budget_share={shares[0]}; give it between 0 and 1.")
    if min(shares) <= 0 or sum(shares) >= 1:
        raise FlDpError(
            f"The statistics take {' + '.join(f'{share:g}' for share in shares)} of the budget. "
            "Set each statistics_share above 0, and so that some is left for training."
        )


def _takes_plain_steps(job: "Job") -> bool:
    """Whether all the noise, if there is any, is in the clients' own steps."""
    noised_in_steps = job.budget.noiseless or job.mechanism.clips(job.budget.epsilon)
    return noised_in_steps and job.mechanism.unit == "record" and not job.parts.solver


def _check_steering(job: "Job") -> None:
    for controller in job.controllers:
        for holds, advice in (
            (job.follows_ledgers, _HOOKS),
            (_takes_plain_steps(job), _PLAIN_STEPS),
            (job.algorithm.aggregates, "it needs a global model, which algorithm=local lacks."),
        ):
            require(holds, *controller.setting, advice)
    if job.unprotected.drift:
        for holds, advice in (
            (job.follows_ledgers, _HOOKS),
            (not job.parts.solver, "it corrects local steps, and this mechanism takes none."),
            (job.mechanism.unit == "record", "it reads each client's own update; use fedavg."),
            (not job.parts.step.has_memory, "it needs plain SGD, without momentum or Adam."),
        ):
            require(holds, "algorithm", type(job.algorithm).__name__.lower(), advice)


def _check_sharing(job: "Job") -> None:
    algorithm = job.algorithm
    if algorithm.weighting == "noise":
        require(job.follows_ledgers, "algorithm.weighting", "noise", _HOOKS)
        advice = "it weighs the noise of local steps, and this mechanism's is elsewhere; use size."
        elsewhere = job.parts.solver or job.parts.postprocessors
        require(not elsewhere, "algorithm.weighting", "noise", advice)
    if algorithm.participation < 1:
        for holds, advice in (
            (job.follows_ledgers, _HOOKS),
            (job.mechanism.unit == "record", "client_level has mechanism.sample_rate for that."),
            (_takes_plain_steps(job) and not job.parts.postprocessors, _PLAIN_STEPS),
            (algorithm.aggregates, "with algorithm=local, every client trains in every round."),
        ):
            require(holds, "algorithm.participation", algorithm.participation, advice)


def _check_privacy(job: "Job") -> None:
    privacy, own = job.privacy, job.mechanism.reads
    if privacy.clipping != "fixed" and "clip_norm" in own:
        advice = "this mechanism clips at a fixed norm only."
        require("clipping" in own, "privacy.clipping", privacy.clipping, advice)
    if privacy.noise_multiplier and "epsilon" in own:
        for holds, advice in (
            ("noise_multiplier" in own, "it is for mechanism=dpsgd or client_level; set epsilon."),
            (job.follows_ledgers, _HOOKS),
            (not privacy.budgets, "each client's ε follows from it; leave privacy.budgets unset."),
        ):
            require(holds, "privacy.noise_multiplier", privacy.noise_multiplier, advice)
    if "budgets" in job.reads:
        for holds, advice in (
            (not privacy.noiseless, "the other clients need a finite epsilon too."),
            (job.mechanism.unit == "record", "with client-level DP, all clients share one noise."),
            (job.follows_ledgers, "the first release's hooks know one budget only."),
        ):
            require(holds, "privacy.budgets", privacy.budgets, advice)
    if job.decision.charged and not job.budget.noiseless:
        advice = "its noise hides a row, and not a client; set decision.private=false."
        require(job.mechanism.unit == "record", "decision.private", "true", advice)
