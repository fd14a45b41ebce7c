"""Turn one assignment into a checked job, with the settings that describe it."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, cast

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from fl_dp.accounting.budget import Privacy
from fl_dp.config import COMPONENTS, GROUPS, schema
from fl_dp.config.compose import Composer, Tree
from fl_dp.config.params import flatten, neutral_params, plain
from fl_dp.data.source import Source
from fl_dp.data.validation import Validation
from fl_dp.errors import FlDpError
from fl_dp.federated.job import Job, Training
from fl_dp.methods.released.settings import adapted, as_written

_RESERVED = ("name", "_target_", "tuned")
_OF_JOB = ("nodes", "rounds", "seed", "local_metrics", "device", "engine")
SECTIONS = {"training": Training, "privacy": Privacy, "tracking": schema.Tracking}

# Settings that earlier runs lack. At these values they leave a job's id alone.
NEUTRAL = {"decision": "argmax", "metrics": "standard"}
NEUTRAL |= neutral_params("training", Training) | neutral_params("dataset", Validation)


@dataclass(frozen=True, eq=False)
class Setup:
    job: Job
    source: Source
    validation: Validation
    names: dict[str, str]  # the option chosen from each group
    basics: schema.Basics
    tracking: schema.Tracking
    axes: tuple[str, ...]  # the keys that the sweep set
    known: frozenset[str]  # the keys that this job has
    unused: frozenset[str]  # the keys that were set, and that it does not have
    retargeted: tuple[str, ...]  # the classes that `_target_` put in place of an option's own

    def part(self, group: str) -> Any:
        return self.source if group == "dataset" else as_written(getattr(self.job, group))

    @property
    def kinds(self) -> tuple[type, ...]:
        groups = "dataset", "partition", "mechanism", "algorithm", "audit", "model"
        return tuple(type(self.part(group)) for group in (*groups, "decision", "metrics"))

    @property
    def usual_engine(self) -> str:
        return "lanes" if self.job.model.dense else "opacus"

    @cached_property
    def settings(self) -> Tree:
        """All that decides the result. A privacy setting that every part ignores is None."""
        job, reads = self.job, self.job.reads
        tree: Tree = {"epsilon": job.privacy.epsilon if "epsilon" in reads else math.inf}
        tree |= {key: getattr(job, key) for key in _OF_JOB}
        for group, name in self.names.items():
            tree[group] = {"name": name, **plain(self.part(group))}
        tree["dataset"].pop("frame", None)
        tree["dataset"] |= {
            k: v for k, v in plain(self.validation).items() if k not in tree["dataset"]
        }
        if not job.model.dense:
            custom = cast(Any, job.model)
            tree["model"] = {"name": "custom", "_target_": custom.target, **custom.arguments}
        privacy = {key: value for key, value in plain(job.privacy).items() if key != "epsilon"}
        tree["privacy"] = {key: value if key in reads else None for key, value in privacy.items()}
        return tree | {"training": plain(job.training)}

    @cached_property
    def params(self) -> dict[str, str]:
        return flatten(self.settings)

    @cached_property
    def identifying(self) -> dict[str, str]:
        """The params that make this the job that it is, wherever it runs."""
        params = {key: text for key, text in self.params.items() if NEUTRAL.get(key) != text}
        engine = "auto" if self.job.engine == self.usual_engine else self.job.engine
        return params | {"device": "auto", "engine": engine}


def option_of(composer: Composer, assignment: Tree, group: str) -> tuple[Any, Tree]:
    """The class that an assignment chooses for a group, and the values in its YAML file."""
    assignment = _with_custom_model(assignment)
    node = composer.settings(assignment)[group]
    return schema.locate(group, assignment.get(f"{group}._target_", node.get("_target_"))), node


def _with_custom_model(assignment: Tree) -> Tree:
    if callable(factory := assignment.get("model")):
        return assignment | {"model": "custom", "model._target_": factory}
    return assignment


def build(composer: Composer, assignment: Tree) -> Setup:
    assignment = _with_custom_model(assignment)
    tree = composer.settings(assignment)
    stock = {group: tree[group].get("_target_") for group in COMPONENTS}
    tree = _assign(tree, assignment)
    basics = schema.construct(schema.Basics, tree)
    kinds = {group: schema.locate(group, tree[group].get("_target_")) for group in COMPONENTS}
    model = _model(kinds["model"], tree["model"])
    if not model.dense:
        del kinds["model"]

    def component(group: str) -> Any:
        return adapted(schema.construct(kinds[group], tree[group], f"{group}."))

    mechanism = component("mechanism")
    clipped = mechanism.clips(basics.epsilon)
    # A user's dataset from before this setting may have one of the same name, which stays its own.
    own_validation = "validation_fraction" in schema.names(kinds["dataset"])
    _tune(tree, {"any", "clipped" if clipped else "unclipped", "linear" * model.linear})
    job = Job(
        partition=component("partition"),
        mechanism=mechanism,
        model=model,
        algorithm=component("algorithm"),
        audit=component("audit"),
        decision=component("decision"),
        metrics=component("metrics"),
        training=schema.construct(Training, tree["training"], "training."),
        privacy=schema.construct(
            Privacy, tree["privacy"] | {"epsilon": basics.epsilon}, "privacy."
        ),
        **{key: getattr(basics, key) for key in _OF_JOB},
    )
    tracking = schema.construct(schema.Tracking, tree["tracking"], "tracking.")
    experiment = tracking.experiment or tree["experiment"] or "fl_dp"
    known, unused = _keys(tree, kinds)
    return Setup(
        job=job,
        source=component("dataset"),
        validation=schema.construct(
            Validation, {} if own_validation else tree["dataset"], "dataset."
        ),
        names={group: tree[group]["name"] for group in COMPONENTS},
        basics=basics,
        tracking=replace(tracking, experiment=str(experiment)),
        axes=tuple(assignment),
        known=known,
        unused=unused,
        retargeted=tuple(
            kind.__qualname__
            for group, kind in kinds.items()
            if stock[group] != tree[group]["_target_"]
            and (stock[group] is None or schema.locate(group, stock[group]) is not kind)
        ),
    )


def _assign(tree: Tree, assignment: Tree) -> Tree:
    values = {key: value for key, value in assignment.items() if key not in GROUPS}
    objects = {key: values.pop(key) for key in ("dataset.frame", "model._target_") if key in values}
    for key, value in values.items():
        _put(tree, key, value)
    if "${" in repr(tree):
        try:
            tree = cast(Tree, OmegaConf.to_container(OmegaConf.create(tree), resolve=True))
        except OmegaConfBaseException as error:
            raise FlDpError(" ".join(str(error).splitlines()[:2])) from error
    for key, value in objects.items():
        _put(tree, key, value)
    return tree


def _put(tree: Tree, key: str, value: object) -> None:
    *sections, last = key.split(".", 2)
    for section in sections:
        tree = tree.setdefault(section, {})
        if not isinstance(tree, dict):
            raise FlDpError(f"{key}: there is no such setting; {section} takes a plain value.")
    if isinstance(tree.get(last), dict) and not sections:
        raise FlDpError(f"{key} is a section; set one of its keys, such as {key}.{min(tree[key])}.")
    tree[last] = dict(value) if isinstance(value, dict) else value


def _model(kind: Any, node: Tree) -> Any:
    if hasattr(kind, "build") and hasattr(kind, "dense"):
        return schema.construct(kind, node, "model.")
    from fl_dp.models.custom import Custom

    return Custom(kind, {key: value for key, value in node.items() if key not in _RESERVED})


def _tune(tree: Tree, traits: set[str]) -> None:
    """Fill what is still null from the rules that apply. The last such rule wins."""
    owners = tree, tree["dataset"], tree["mechanism"], tree["decision"]
    rules = [rule for owner in owners for rule in owner.get("tuned", {}).items()]
    for condition, sections in reversed(rules):
        if traits.issuperset(condition.split()):
            for section, values in sections.items():
                tree[section] |= {k: v for k, v in values.items() if tree[section].get(k) is None}


def _keys(tree: Tree, kinds: dict[str, type]) -> tuple[frozenset[str], frozenset[str]]:
    sections = kinds | SECTIONS
    known = {*schema.names(schema.Basics), *GROUPS, "dataset.validation_fraction"}
    present = set(tree) - {*sections, "tuned"}
    for section, kind in sections.items():
        known |= {f"{section}.{name}" for name in schema.names(kind)}
        present |= {f"{section}.{key}" for key in tree[section] if key not in _RESERVED}
    if "model" not in kinds:
        known |= {f"model.{key}" for key in tree["model"]}
    known.remove("privacy.epsilon")
    return frozenset(known), frozenset(present - known)
