"""Turn one assignment into a checked job."""

from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from fl_dp.accounting.budget import Privacy
from fl_dp.config import COMPONENTS, GROUPS
from fl_dp.config.composing.composer import Composer, Tree
from fl_dp.config.composing.construct import Basics, Tracking, construct, imported, locate, names
from fl_dp.config.jobs.automatic_options import (
    automatic_options,
    encoder_keys,
    without_declared_schema,
)
from fl_dp.config.jobs.dataset_defaults import (
    keep_own_drops,
    own_clients,
    schema_of,
    secret_defaults,
    unit_of,
    with_joined_marks,
)
from fl_dp.config.jobs.setup import OF_JOB, Setup
from fl_dp.data.encoding.schema import Schema
from fl_dp.data.partitions import Column
from fl_dp.data.source import Source
from fl_dp.data.splitting.validation import Validation
from fl_dp.errors import FlDpError, require
from fl_dp.evaluation.evaluator import Evaluator
from fl_dp.federated.assembly import noises_at_server
from fl_dp.federated.automatic import PROVISIONAL
from fl_dp.federated.job import Job
from fl_dp.federated.training import Training
from fl_dp.tasks.classification import Classification
from fl_dp.tasks.regression import Regression
from fl_dp.tasks.survival import Survival
from fl_dp.tasks.task import Task

_RESERVED = ("name", "_target_", "tuned")
CENTRALISED: Tree = {"nodes": 1, "partition": "iid", "privacy.budgets": {}}
_OBJECTS = ("dataset.frame", "model._target_", "training.loss")
UNSET = object()  # as a change to a job, it puts a setting back to its default
SECTIONS = {"training": Training, "privacy": Privacy, "tracking": Tracking}


def option_of(composer: Composer, assignment: Tree, group: str) -> tuple[Any, Tree]:
    """The class that an assignment chooses for a group, and the values in its YAML file."""
    assignment = _with_custom_model(assignment)
    node = composer.settings(assignment)[group]
    return locate(group, assignment.get(f"{group}._target_", node.get("_target_"))), node


def _with_custom_model(assignment: Tree) -> Tree:
    if callable(factory := assignment.get("model")):
        return assignment | {"model": "custom", "model._target_": factory}
    return assignment


def build(composer: Composer, assignment: Tree) -> Setup:
    assignment = _with_custom_model(assignment)
    given = encoder_keys(assignment)
    tree = composer.settings(assignment)
    if options := automatic_options(_assign(composer.settings(assignment), given), assignment):
        tree = composer.settings(assignment | options)
    stock = {group: tree[group].get("_target_") for group in COMPONENTS}
    tree = _assign(tree, given)
    if tree["encoder"]["name"] == "pretrained" and "dataset.schema" not in assignment:
        without_declared_schema(composer, tree)
    if own := own_clients(composer, tree, assignment):
        column = composer.settings(assignment | {"partition": "column"})["partition"]
        named = {"column": tree["partition"].get("column") or own}
        tree["partition"], stock["partition"] = (
            tree["partition"] | column | named,
            column["_target_"],
        )
    if tree["partition"]["name"] == "auto":
        tree["partition"]["name"] = "iid"
    keep_own_drops(composer, tree)
    basics = construct(Basics, tree)
    kinds = {group: locate(group, tree[group].get("_target_")) for group in COMPONENTS}
    model = _model(kinds["model"], tree["model"], tree["training"].get("loss"))
    if not model.dense:
        del kinds["model"]

    def component(group: str) -> Any:
        return construct(kinds[group], tree[group], f"{group}.")

    mechanism = component("mechanism")
    clipped = mechanism.clips(basics.epsilon)
    traits = {"any", "clipped" if clipped else "unclipped"}
    if model.linear:
        traits.add("linear")
    if basics.seed is None:
        traits.add("secret")
        secret_defaults(tree, kinds["dataset"])
    if tree["dataset"].get("schema", "held_out") == "held_out":
        traits.add("held_out")
    stated_unit = tree["privacy"]["unit"] != "auto"
    tree["privacy"]["unit"] = unit_of(tree)
    _fill_defaults(tree, traits)
    automatic = _take_automatic(tree)
    # A user's dataset may have a setting of the same name as a further one, which stays its own.
    further = {k: v for k, v in tree["dataset"].items() if k not in names(kinds["dataset"])}
    if further.get("event") is not None and further.get("task", "auto") == "auto":
        further["task"] = "survival"
    source = component("dataset")
    unsplit = {"hold_out": "rows", "folds": None}  # which are checked once the clients are known
    task = _task(composer, construct(Schema, further | unsplit, "dataset."), source)
    if tree["tune"].get("metric") == "auto":
        tree["tune"]["metric"] = task.headline
    job = Job(
        partition=component("partition"),
        mechanism=mechanism,
        model=model,
        algorithm=component("algorithm"),
        constraint=component("constraint"),
        trust=component("trust"),
        audit=component("audit"),
        decision=component("decision"),
        task=task,
        metrics=task.evaluator if kinds["metrics"] is Evaluator else component("metrics"),
        leak=source.privacy_leak,
        training=construct(Training, tree["training"], "training."),
        privacy=construct(Privacy, tree["privacy"] | {"epsilon": basics.epsilon}, "privacy."),
        automatic=automatic,
        **{key: getattr(basics, key) for key in OF_JOB},
    )
    if tree["trust"]["name"] == "auto":
        tree["trust"]["name"] = "local"
        if noises_at_server(job):
            served = build(composer, assignment | {"trust": "server"})
            return replace(
                served, vary=partial(_vary, composer, assignment), axes=tuple(assignment)
            )
    tracking = construct(Tracking, tree["tracking"], "tracking.")
    experiment = tracking.experiment or tree["experiment"] or "fl_dp"
    known, unused = _keys(tree, kinds)
    setup = Setup(
        job=job,
        source=source,
        validation=construct(Validation, further, "dataset."),
        schema=schema_of(further, source, job),
        tune=component("tune"),
        encoder=component("encoder"),
        vary=partial(_vary, composer, assignment),
        names={group: tree[group]["name"] for group in COMPONENTS},
        basics=basics,
        tracking=replace(tracking, experiment=str(experiment)),
        axes=tuple(assignment),
        known=known,
        stated_unit=stated_unit,
        unused=unused,
        retargeted={
            group: kind
            for group, kind in kinds.items()
            if stock[group] != tree[group]["_target_"]
            and (stock[group] is None or locate(group, stock[group]) is not kind)
        },
    )
    for key in sorted(unused - set(assignment)):
        group, name = key.partition(".")[::2]
        as_in_file = group in kinds and group not in setup.retargeted
        if as_in_file and name in composer.settings({group: setup.names[group]})[group]:
            raise FlDpError(
                f"The file of {group}={setup.names[group]} has {name}, which is no field of "
                f"{kinds[group].__name__}. Is that spelt right, and is the class a @dataclass?"
            )
    _ = setup.assembly  # which refuses settings that cannot go together
    return centralised(setup) if isinstance(job.partition, Column) and job.nodes == 1 else setup


def same_rows(setup: Setup) -> Tree:
    """The settings that keep its rows and features under another partition or mechanism."""
    if (column := setup.schema.client_column) is None:
        return {}
    return {"dataset.client_column": column, "dataset.hold_out": setup.schema.hold_out}


def centralised(setup: Setup) -> Setup:
    """One node has all the rows, whatever column names their clients."""
    alone = setup.vary(CENTRALISED | same_rows(setup))
    return replace(alone, axes=setup.axes, known=alone.known | setup.known)


def _vary(composer: Composer, assignment: Tree, changes: Tree) -> Setup:
    replaced = {f"{group}._target_" for group in changes}
    kept = {key: value for key, value in assignment.items() if key not in replaced}
    return build(composer, {key: v for key, v in (kept | changes).items() if v is not UNSET})


def _assign(tree: Tree, assignment: Tree) -> Tree:
    values = {key: value for key, value in assignment.items() if key not in GROUPS}
    objects = {key: values.pop(key) for key in _OBJECTS if key in values}
    for key, value in with_joined_marks(tree, values).items():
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


def _task(composer: Composer, schema: Schema, source: Source) -> Task:
    """With `auto`, classes, until the table is read and shows a quantity."""
    task: Task = Classification()
    if schema.task != "auto":
        node = composer.task(schema.task)
        task = construct(locate("task", node.get("_target_")), node, "task.")
    timed, name = isinstance(task, Survival), f"dataset.task={schema.task}"
    advice = "dataset.task=survival needs the column that says whether the event was seen."
    require(schema.event is not None or not timed, "dataset.event", "null", advice)
    unwanted: Tree = {} if timed else {"event": schema.event, "horizons": schema.horizons}
    if timed or isinstance(task, Regression):
        unwanted |= {
            "favourable": schema.favourable,
            "positive": None if timed else source.positive,
        }
    for key, value in unwanted.items():
        advice = "it needs dataset.event." if key == "horizons" else f"{name} has no use for it."
        require(value is None, f"dataset.{key}", value, advice)
    if isinstance(task, Survival) and schema.horizons is not None:
        return replace(task, horizons=tuple(np.unique(schema.horizons).tolist()))
    return task


def _model(kind: Any, node: Tree, loss: Any) -> Any:
    if hasattr(kind, "build") and hasattr(kind, "dense"):
        advice = f"it is for a module of your own, and model={node['name']} has its own loss."
        require(loss is None, "training.loss", loss, advice)
        return construct(kind, node, "model.")
    from fl_dp.models.custom import Custom

    arguments = {key: value for key, value in node.items() if key not in _RESERVED}
    return Custom(kind, arguments, imported("training.loss", loss))


def _fill_defaults(tree: Tree, traits: set[str]) -> None:
    """Fill what is still null from the rules that apply. The last such rule wins."""
    groups = "dataset", "algorithm", "mechanism", "trust", "audit", "decision", "tune"
    owners = tree, *(tree[group] for group in groups)
    rules = [rule for owner in owners for rule in owner.get("tuned", {}).items()]
    for condition, sections in reversed(rules):
        if traits.issuperset(condition.split()):
            for section, values in sections.items():
                tree[section] |= {k: v for k, v in values.items() if tree[section].get(k) is None}


def _take_automatic(tree: Tree) -> frozenset[str]:
    """The settings that are `auto`. The tree gets a provisional number for each."""
    found = set()
    for key, number in PROVISIONAL.items():
        section, name = key.split(".")
        if tree[section].get(name) == "auto":
            tree[section][name] = number
            found.add(key)
    return frozenset(found)


def _keys(tree: Tree, kinds: dict[str, type]) -> tuple[frozenset[str], frozenset[str]]:
    sections = kinds | SECTIONS
    known = {*names(Basics), *GROUPS, "training.loss"}
    known |= {f"dataset.{name}" for kind in (Validation, Schema) for name in names(kind)}
    present = set(tree) - {*sections, "tuned"}
    for section, kind in sections.items():
        known |= {f"{section}.{name}" for name in names(kind)}
        present |= {f"{section}.{key}" for key in tree[section] if key not in _RESERVED}
    if "model" not in kinds:
        known |= {f"model.{key}" for key in tree["model"]}
    known.remove("privacy.epsilon")
    known.add("encoder.name")
    return frozenset(known), frozenset(present - known)
