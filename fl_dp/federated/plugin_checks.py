"""Refuses the mistakes in a user's class that would let a plain method run under its name.

Nearly every member of a part has a default. So a misspelt member, or a part that is never put in
the round, would raise nothing, and a sweep would compare DP-SGD with itself.
"""

from dataclasses import fields
from difflib import get_close_matches
from functools import cache
from inspect import iscode, unwrap
from types import CodeType

from fl_dp.accounting.correlation import Correlation
from fl_dp.engines.step_parts import ClientOptimizer, ClipRule
from fl_dp.errors import FlDpError
from fl_dp.federated.algorithm import Method
from fl_dp.federated.job_settings import JobSettings
from fl_dp.federated.mechanism import PrivacyMechanism
from fl_dp.federated.parts import Parts, Postprocessor, ServerOptimizer

_LIKENESS = 0.85  # by difflib's ratio, which is 0.89 for one letter more or less in five

_HOW_TO_SET = {
    ClipRule: "clip_rule=self",
    ClientOptimizer: "client_optimizer=self",
    Postprocessor: "postprocessors=(*parts.postprocessors, self)",
    ServerOptimizer: "server_optimizer=self",
}


def check_plugins(job: JobSettings, parts: Parts) -> None:
    """Refuse a job whose methods or parts hold code of the user's that would never run."""
    correlation = job.mechanism.correlation
    if not isinstance(correlation, Correlation | None):
        raise FlDpError(
            f"{type(job.mechanism).__name__}.correlation must be an instance of a Correlation, as "
            f"in `correlation = Tree()`, and is {correlation!r}."
        )
    methods = job.mechanism, job.algorithm, job.constraint
    of_round = [getattr(parts, field.name) for field in fields(parts)]
    for part in (*methods, correlation, *of_round, *parts.postprocessors, *parts.controllers):
        part_class: type = type(part)
        _check_spelling(part_class)
    _check_is_set(job.mechanism, "protect", PrivacyMechanism)
    _check_is_set(job.algorithm, "configure", Method)
    _check_is_set(job.constraint, "configure", Method)


def _check_is_set(method: object, hook: str, base: type) -> None:
    """Refuse a method that is also a part, but keeps the `hook` of `base`, which sets no part."""
    if getattr(type(method), hook) is not getattr(base, hook):
        return
    for kind, argument in _HOW_TO_SET.items():
        if isinstance(method, kind):
            raise FlDpError(
                f"{type(method).__name__} is a {kind.__name__}, but nothing puts it in the round. "
                f"Define `{hook}`, and return `replace(parts, {argument})` from it."
            )


@cache
def _check_spelling(part: type) -> None:
    """Refuse a member that its class never uses, if it is named almost as a default that is kept.

    A dataclass's fields are settings, and may have any name.
    """
    built_in = [base for base in part.__mro__ if base.__module__.startswith("fl_dp.")]
    inherited = {name for base in built_in for name in vars(base) if not name.startswith("_")}
    members = [item for base in part.__mro__ if base not in built_in for item in vars(base).items()]
    defined = {name for name, _ in members if not name.startswith("_")}
    in_use = set(getattr(part, "__dataclass_fields__", ()))
    for _, member in members:
        function = getattr(member, "fget", member)  # a property's getter
        if callable(function) and iscode(code := getattr(unwrap(function), "__code__", None)):
            in_use |= _names_in(code)
    for name in sorted(defined - inherited - in_use):
        if meant := get_close_matches(name, inherited - defined, n=1, cutoff=_LIKENESS):
            raise FlDpError(
                f"fl_dp never reads {part.__name__}.{name}. Did you mean {meant[0]!r}? If not, "
                "start its name with an underscore."
            )


def _names_in(code: CodeType) -> set[str]:
    """Return the attributes and globals that this code, or any function within it, names."""
    return set(code.co_names).union(
        *(_names_in(inner) for inner in code.co_consts if iscode(inner))
    )
