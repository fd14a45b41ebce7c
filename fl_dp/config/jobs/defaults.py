"""The settings whose defaults follow from other settings, and so cannot stand in a YAML file.

`tree` is always a job's composed settings, and `assignment` the values that the sweep gave it.
"""

import math
from typing import Any

from fl_dp.config.composing.composer import Composer, Tree
from fl_dp.config.composing.construct import Basics, construct, field_names, locate
from fl_dp.data.encoding.schema import Schema
from fl_dp.data.partitions import Column
from fl_dp.data.reading import cells
from fl_dp.data.settings import marks_by_column
from fl_dp.data.source import Source
from fl_dp.errors import require
from fl_dp.federated.job import Job
from fl_dp.federated.mechanism import PrivacyMechanism
from fl_dp.models.additive import Additive

_ASK_FOR_AN_MLP = {"model.hidden", "model.activation", "model._target_", "training.loss"}
_EPOCHS_TO_CONVERGE, _MOST_LOCAL_EPOCHS = 80, 4  # in a run, and in a round


def automatic_options(tree: Tree, assignment: Tree) -> Tree:
    """Return the options that take the place of `encoder=auto` and `model=auto`."""
    dataset, encoder = tree["dataset"], tree["encoder"]
    options: Tree = {}
    if encoder["name"] == "auto":
        if encoder.get("model") or (dataset.get("images") and not dataset.get("text")):
            options["encoder"] = "pretrained"
        elif dataset.get("text"):
            options["encoder"] = "hashed"
    if tree["model"]["name"] == "auto":
        could_be_additive = tree["model"].keys() <= {"name", "_target_", *field_names(Additive)}
        wants_mlp = not could_be_additive or _ASK_FOR_AN_MLP & assignment.keys()
        encodes = "encoder" in options or encoder["name"] == "pretrained" or dataset.get("text")
        suits_additive = encodes or dataset["name"] == "table"
        options["model"] = "additive" if suits_additive and not wants_mlp else "mlp"
        if tree["algorithm"]["name"] == "newton":  # whose effects are those of straight lines
            options["model"] = "additive" if tree["model"].get("knots") else "logistic"
    return options


def set_default_balance(tree: Tree) -> None:
    """Turn `model.balance` on for an additive model, unless its smoothing is a number.

    A stored job that lacks the setting has such a number. It must stay the same job, or its
    export would spend the budget a second time.
    """
    if (model := tree["model"])["name"] == "additive":
        model.setdefault("balance", model["smoothing"] == "auto")


def drop_declared_schema(composer: Composer, tree: Tree) -> None:
    """Take away the `schema` that the dataset's own file sets, for a job that encodes its rows.

    Arrays are `declared` only because they are used as they are. Encoded ones need a centre.
    """
    if composer.settings({"dataset": tree["dataset"]["name"]})["dataset"].get("schema"):
        del tree["dataset"]["schema"]


def keep_default_drops(composer: Composer, tree: Tree) -> None:
    """Add to `dataset.drop` the columns that the dataset leaves out by default.

    An empty `dataset.drop` drops nothing, and a column that another setting names is not dropped.
    """
    dataset = tree["dataset"]
    default = composer.settings({"dataset": dataset["name"]})["dataset"].get("drop")
    keys = "drop", "features", "target", "protected"
    named = {cells.fold(column) for key in keys for column in _as_list(dataset.get(key))}
    still_dropped = [column for column in _as_list(default) if cells.fold(column) not in named]
    if still_dropped and _as_list(dataset.get("drop")):
        dataset["drop"] = [*_as_list(dataset["drop"]), *still_dropped]


def _as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


def with_joined_marks(tree: Tree, values: Tree) -> Tree:
    """Join `dataset.missing` and each `dataset.missing.COLUMN` in `values` into one setting.

    It keeps what the dataset's file says of other columns, unless `dataset.missing` is null.
    """
    setting = "dataset.missing"
    column_keys = [key for key in values if key.startswith(f"{setting}.")]
    if not column_keys and values.get(setting) is None:
        return values
    cleared = setting in values and values[setting] is None
    marks = {} if cleared else marks_by_column(tree["dataset"].get("missing"))
    marks |= marks_by_column(values.get(setting))
    marks |= {key.removeprefix(f"{setting}."): values[key] for key in column_keys}
    others = {key: value for key, value in values.items() if key not in column_keys}
    return others | {setting: marks}


def default_client_column(composer: Composer, tree: Tree, assignment: Tree) -> str | None:
    """Return the column that names the dataset's own clients, if the job is to use those.

    It is not if the sweep or its preset asks for another partition, or for a number of nodes.
    """
    partition, usual = tree["partition"], composer.settings({})
    source = locate("dataset", tree["dataset"].get("_target_"))
    sets_nodes = "nodes" in assignment or tree["nodes"] != usual["nodes"]
    if getattr(source, "keeps_own_clients", False):
        sets_nodes = False
    sets_class = partition.get("_target_") != usual["partition"]["_target_"]
    is_automatic = partition["name"] == "auto" and not (sets_nodes or sets_class)
    lacks_column = partition["name"] == "column" and partition.get("column") is None
    if (is_automatic or lacks_column) and hasattr(source, "client_column_in"):
        return source.client_column_in(tree["dataset"])
    return None


def set_secret_defaults(tree: Tree, source: Any) -> None:
    """Make a job with `seed=null` read its dataset so that its model can be released."""
    if source.load is Source.load and not {"split", "schema"} & set(field_names(source)):
        tree["dataset"].setdefault("split", "coins")
        if not tree["privacy"]["noise_multiplier"]:  # which leaves no budget for a schema
            tree["dataset"].setdefault("schema", "private")


def automatic_epochs(tree: Tree, mechanism: PrivacyMechanism, basics: Basics) -> int:
    """Return the number that `training.local_epochs=auto` stands for.

    Without DP, further epochs cost only time, and a rare level needs them: to reach its risk, and
    to average out which of its rows were drawn. Under DP the noise decides how far a run gets. A
    job also keeps one epoch if the user has set its steps or their rate, or if it encodes texts or
    images, which it would overfit.
    """
    training = tree["training"]
    has_noise = basics.epsilon != math.inf and "epsilon" in mechanism.reads
    has_set_steps = training["lr"] != "auto" or training["local_steps"] is not None
    encodes = tree["encoder"]["name"] != "auto"
    if has_noise or mechanism.clips(basics.epsilon) or has_set_steps or encodes:
        return 1
    return min(math.ceil(_EPOCHS_TO_CONVERGE / max(basics.rounds, 1)), _MOST_LOCAL_EPOCHS)


def unit_of(tree: Tree) -> object:
    """Return `privacy.unit`. `auto` is the person if `dataset.person` is set, and else the row."""
    unit = tree["privacy"]["unit"]
    names_people = tree["dataset"].get("person") is not None
    advice = "name the column that says whose each row is, in dataset.person."
    require(unit != "person" or names_people, "privacy.unit", unit, advice)
    if unit != "auto":
        return unit
    return "person" if names_people else "row"


def schema_of(settings: Tree, source: Source, job: Job) -> Schema:
    """Build and check the schema from the `dataset` settings that are not the source's.

    Its defaults follow the job. The column that names the clients is no feature, and where ε
    protects clients, whole clients are held out.
    """
    if type(source).load is not Source.load:
        schema = construct(Schema, settings, "dataset.")
        advice = "its class has its own `load`, to which dataset.schema and its like do not apply."
        require(schema == Schema(), "dataset", type(source).__name__, advice)
        return schema
    column = job.partition.column if isinstance(job.partition, Column) else None
    protects_clients = column is not None and job.mechanism.unit == "client"
    defaults = {
        "coarsen": not source.published,
        "client_column": column,
        "hold_out": "clients" if protects_clients else "rows",
    }
    schema = construct(Schema, defaults | settings, "dataset.")

    advice = "the second file would be pooled with the first; leave one of the two unset."
    has_test_file = getattr(source, "test_path", None)
    require(not (schema.folds and has_test_file), "dataset.folds", schema.folds, advice)
    advice = "it needs a budget to spend, and privacy.noise_multiplier sets none; use declared."
    unbudgeted = schema.schema == "private" and "noise_multiplier" in job.assembly.reads
    require(not unbudgeted, "dataset.schema", "private", advice)
    if protects_clients:
        advice = "client-level DP holds out whole clients of partition.column; leave it unset."
        for key in ("hold_out", "client_column"):
            value = getattr(schema, key)
            require(value == defaults[key], f"dataset.{key}", value, advice)
    return schema
