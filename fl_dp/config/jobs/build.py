"""Turns an assignment, which is one value for each of a sweep's axes, into a checked job."""

from dataclasses import replace
from functools import partial
from typing import Any, cast

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from fl_dp.accounting.budget import Privacy
from fl_dp.config import COMPONENTS, GROUPS
from fl_dp.config.composing.composer import Composer, Tree
from fl_dp.config.composing.construct import (
    Basics,
    Tracking,
    construct,
    field_names,
    imported,
    locate,
)
from fl_dp.config.jobs.defaults import (
    automatic_epochs,
    automatic_options,
    default_client_column,
    drop_declared_schema,
    keep_default_drops,
    schema_of,
    set_default_balance,
    set_secret_defaults,
    unit_of,
    with_joined_marks,
)
from fl_dp.config.jobs.setup import OF_JOB, Setup, parts_named_as_typed
from fl_dp.data.encoding.schema import Schema
from fl_dp.data.partitions import Column
from fl_dp.data.source import Source
from fl_dp.data.splitting.validation import Validation
from fl_dp.engines.augmentation import Augment, crop_flip
from fl_dp.errors import FlDpError, require
from fl_dp.evaluation.evaluator import Evaluator
from fl_dp.evaluation.metrics import BUILT_IN
from fl_dp.federated.automatic import EPOCHS, PROVISIONAL
from fl_dp.federated.job import Job
from fl_dp.federated.training import Training
from fl_dp.tasks.classification import Classification
from fl_dp.tasks.task import Task

_RESERVED = ("name", "_target_", "tuned")  # the keys of a group that are no settings of its class
CENTRALISED: Tree = {"nodes": 1, "partition": "iid", "privacy.budgets": {}}
# These may hold Python objects, which must not pass through OmegaConf.
_OBJECTS = ("dataset.frame", "model._target_", "training.loss", "training.augment")
_OF_AUGMENT = "training.augment."  # how the keys of its target and arguments start
_COLUMNS_OF_A_RUN = ("run_id", "name", "status", "failure", "format", "version", "commit")
UNSET = object()  # as a change to a job, it puts a setting back to its default
SECTIONS = {"training": Training, "privacy": Privacy, "tracking": Tracking}


def option_of(composer: Composer, assignment: Tree, group: str) -> tuple[Any, Tree]:
    """Return the class that an assignment chooses for a group, and the values in its YAML file."""
    assignment = _with_custom_model(assignment)
    node = composer.settings(assignment)[group]
    return locate(group, assignment.get(f"{group}._target_", node.get("_target_"))), node


def _with_custom_model(assignment: Tree) -> Tree:
    if callable(factory := assignment.get("model")):
        return assignment | {"model": "custom", "model._target_": factory}
    return assignment


def _compose(composer: Composer, assignment: Tree) -> tuple[Tree, Tree]:
    """Return a job's settings, and the `_target_` that each group has in its option's own file."""
    # In a group, `name` holds the option that was chosen, so `encoder.name` is kept as `model`.
    values = {"encoder.model" if key == "encoder.name" else key: v for key, v in assignment.items()}
    options = automatic_options(_assign(composer.settings(assignment), values), assignment)
    tree = composer.settings(assignment | options)
    stock_targets = {group: tree[group].get("_target_") for group in COMPONENTS}
    tree = _assign(tree, values)
    if tree["encoder"]["name"] == "pretrained" and "dataset.schema" not in assignment:
        drop_declared_schema(composer, tree)
    if default_column := default_client_column(composer, tree, assignment):
        by_column = composer.settings(assignment | {"partition": "column"})["partition"]
        column = tree["partition"].get("column") or default_column
        tree["partition"] |= by_column | {"column": column}
        stock_targets["partition"] = by_column["_target_"]
    if tree["partition"]["name"] == "auto":
        tree["partition"]["name"] = "iid"
    keep_default_drops(composer, tree)
    set_default_balance(tree)
    return tree, stock_targets


def build(composer: Composer, assignment: Tree) -> Setup:
    """Compose a job's settings, fill in their defaults, and build and check the job."""
    assignment = _with_custom_model(assignment)
    tree, stock_targets = _compose(composer, assignment)
    kinds = {group: locate(group, tree[group].get("_target_")) for group in COMPONENTS}
    if getattr(kinds["algorithm"], "takes_one_round", False):
        tree["rounds"] = 1
    basics = construct(Basics, tree)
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
        set_secret_defaults(tree, kinds["dataset"])
    if tree["dataset"].get("schema", "held_out") == "held_out":
        traits.add("held_out")
    stated_unit = tree["privacy"]["unit"] != "auto"
    tree["privacy"]["unit"] = unit_of(tree)
    _fill_defaults(tree, traits)
    automatic = _take_automatic(tree, automatic_epochs(tree, mechanism, basics))
    # A user's dataset may have a setting of the same name as a further one, which stays its own.
    source_fields = field_names(kinds["dataset"])
    further = {key: value for key, value in tree["dataset"].items() if key not in source_fields}
    if further.get("event") is not None and further.get("task", "auto") == "auto":
        further["task"] = "survival"
    source = component("dataset")
    unsplit = {"hold_out": "rows", "folds": None}  # which are checked once the clients are known
    task = _task(composer, construct(Schema, further | unsplit, "dataset."), source)
    if tree["tune"].get("metric") == "auto":
        tree["tune"]["metric"] = task.headline
    augment = _augment(tree["training"].get("augment"), assignment)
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
        training=construct(Training, tree["training"] | {"augment": augment}, "training."),
        privacy=construct(Privacy, tree["privacy"] | {"epsilon": basics.epsilon}, "privacy."),
        automatic=automatic,
        **{key: getattr(basics, key) for key in OF_JOB},
    )
    vary = partial(_vary, composer, assignment)
    chooses_trust = tree["trust"]["name"] == "auto"
    if chooses_trust:
        tree["trust"]["name"] = "local"
    tracking = construct(Tracking, tree["tracking"], "tracking.")
    _refuse_taken_tags(tracking, tree, job)
    experiment = tracking.experiment or tree["experiment"] or "fl_dp"
    known, unused = _known_and_unused_keys(tree, kinds)
    setup = Setup(
        job=job,
        source=source,
        validation=construct(Validation, further, "dataset."),
        schema=schema_of(further, source, job),
        tune=component("tune"),
        encoder=component("encoder"),
        vary=vary,
        composer=composer,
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
            if stock_targets[group] != tree[group]["_target_"]
            and (stock_targets[group] is None or locate(group, stock_targets[group]) is not kind)
        },
    )
    _refuse_stray_keys(composer, setup, kinds)
    with parts_named_as_typed([setup]):
        if chooses_trust and job.server_adds_noise:
            trusting = build(composer, assignment | {"trust": "server"})
            return replace(trusting, vary=vary, axes=tuple(assignment))
        _ = setup.assembly  # which refuses settings that cannot go together
    if isinstance(job.partition, Column) and job.nodes == 1:
        return _centralised(setup)
    return setup


def _refuse_taken_tags(tracking: Tracking, tree: Tree, job: Job) -> None:
    """Refuse a tag that would hide a setting, a metric or a tag of fl_dp's in a table of runs."""
    for key, value in tracking.tags.items():
        metrics = (metric.name for metric in (*BUILT_IN, *job.metrics.declared))
        is_taken = key in tree or key in _COLUMNS_OF_A_RUN or key in metrics
        advice = f"a run has its own {key}; choose another name, such as my_{key}."
        require(not is_taken, f"tracking.tags.{key}", value, advice)


def _refuse_stray_keys(composer: Composer, setup: Setup, kinds: dict[str, type]) -> None:
    """Refuse an option's YAML file that has a key for which its class has no field."""
    for key in sorted(setup.unused - set(setup.axes)):
        group, _, name = key.partition(".")
        as_in_file = group in kinds and group not in setup.retargeted
        if as_in_file and name in composer.settings({group: setup.names[group]})[group]:
            raise FlDpError(
                f"The file of {group}={setup.names[group]} has {name}, which is no field of "
                f"{kinds[group].__name__}. Is that spelt right, and is the class a @dataclass?"
            )


def same_rows(setup: Setup) -> Tree:
    """Return the settings that keep a job's rows and features under another partition."""
    if (column := setup.schema.client_column) is None:
        return {}
    return {"dataset.client_column": column, "dataset.hold_out": setup.schema.hold_out}


def _centralised(setup: Setup) -> Setup:
    """Return the job with all its rows at one node, whatever column names their clients."""
    alone = setup.vary(CENTRALISED | same_rows(setup))
    return replace(alone, axes=setup.axes, known=alone.known | setup.known)


def _vary(composer: Composer, assignment: Tree, changes: Tree) -> Setup:
    """Build the job with `changes`. A group that gets another option loses its `_target_`."""
    replaced = {f"{group}._target_" for group in changes}
    kept = {key: value for key, value in assignment.items() if key not in replaced}
    return build(composer, {key: v for key, v in (kept | changes).items() if v is not UNSET})


def _assign(tree: Tree, assignment: Tree) -> Tree:
    """Put the assignment's values into the tree, and resolve its ${...} interpolations."""
    values = {key: value for key, value in assignment.items() if key not in GROUPS}
    values = {key: value for key, value in values.items() if not key.startswith(_OF_AUGMENT)}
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
    """Build the task. `auto` is classification, until the table is read and shows a quantity."""
    task: Task = Classification()
    if schema.task != "auto":
        node = composer.task(schema.task)
        task = construct(locate("task", node.get("_target_")), node, "task.")
    task = task.configured(schema)
    for key in task.unused_settings:
        value = source.positive if key == "positive" else getattr(schema, key)
        advice = f"dataset.task={schema.task} has no use for it."
        if key in ("competing", "entry", "horizons"):
            advice = "it needs dataset.event."
        require(value is None, f"dataset.{key}", value, advice)
    return task


def _model(kind: Any, node: Tree, loss: Any) -> Any:
    """Build a model of fl_dp's from its settings, or wrap what builds a PyTorch module."""
    if hasattr(kind, "build") and hasattr(kind, "dense"):
        advice = f"it is for a module of your own, and model={node['name']} has its own loss."
        require(loss is None, "training.loss", loss, advice)
        return construct(kind, node, "model.")
    from fl_dp.models.custom import Custom

    arguments = {key: value for key, value in node.items() if key not in _RESERVED}
    return Custom(kind, arguments, imported("training.loss", loss))


def _augment(setting: Any, assignment: Tree) -> Augment | None:
    """Build `training.augment` from a name, a function, or a `_target_` with its arguments.

    Each of those may also have a key of its own, as in `training.augment.pad`.
    """
    node = dict(setting) if isinstance(setting, dict) else {"_target_": setting}
    for key, value in assignment.items():
        if key.startswith(_OF_AUGMENT):
            node[key.removeprefix(_OF_AUGMENT)] = value
    target = node.pop("_target_", None)
    if target is None:
        # In a sweep, the arguments may be meant for the jobs that have another value.
        is_unset = setting is None and ("training.augment" in assignment or not node)
        require(is_unset, "training.augment", node, "name its function too, or crop_flip.")
        return None
    if target == crop_flip.__name__:
        return Augment(crop_flip, node)
    advice = "give crop_flip, or the name of your own function, as in my_module.jitter."
    require(not isinstance(target, str) or "." in target, "training.augment", target, advice)
    return Augment(imported("training.augment", target), node)


def _fill_defaults(tree: Tree, traits: set[str]) -> None:
    """Fill in the settings that are still null from the `tuned` rules of the YAML files.

    A rule applies if the job has all the traits in its name. The last one that applies wins.
    """
    groups = "model", "dataset", "algorithm", "mechanism", "trust", "audit", "decision", "tune"
    owners = tree, *(tree[group] for group in groups)
    rules = [rule for owner in owners for rule in owner.get("tuned", {}).items()]
    for condition, sections in reversed(rules):
        if traits.issuperset(condition.split()):
            for section, values in sections.items():
                tree[section] |= {k: v for k, v in values.items() if tree[section].get(k) is None}


def _take_automatic(tree: Tree, epochs: int) -> frozenset[str]:
    """Return the keys of the settings that are `auto`, and give each a number.

    All but that of the local epochs are provisional.
    """
    automatic = set()
    for key, number in (PROVISIONAL | {EPOCHS: epochs}).items():
        section, name = key.split(".")
        if tree[section].get(name) == "auto":
            tree[section][name] = number
            automatic.add(key)
    return frozenset(automatic)


def _known_and_unused_keys(
    tree: Tree, kinds: dict[str, type]
) -> tuple[frozenset[str], frozenset[str]]:
    """Return the keys that the job's classes take, and those in the tree that none of them does."""
    sections = kinds | SECTIONS
    known = {*field_names(Basics), *GROUPS, "training.loss"}
    known |= {f"dataset.{name}" for kind in (Validation, Schema) for name in field_names(kind)}
    present = set(tree) - {*sections, "tuned"}
    for section, kind in sections.items():
        known |= {f"{section}.{name}" for name in field_names(kind)}
        present |= {f"{section}.{key}" for key in tree[section] if key not in _RESERVED}
    if "model" not in kinds:
        known |= {f"model.{key}" for key in tree["model"]}
    known.remove("privacy.epsilon")
    known.add("encoder.name")
    return frozenset(known), frozenset(present - known)
