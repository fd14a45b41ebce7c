"""The `dataset` settings that follow from the dataset itself, and from the job."""

from typing import Any

from fl_dp.config.composing.composer import Composer, Tree
from fl_dp.config.composing.construct import construct, locate, names
from fl_dp.data.encoding.schema import Schema
from fl_dp.data.partitions import Column
from fl_dp.data.reading import cells
from fl_dp.data.settings import marks_by_column
from fl_dp.data.source import Source
from fl_dp.errors import require
from fl_dp.federated.assembly import assemble
from fl_dp.federated.job import Job


def keep_own_drops(composer: Composer, tree: Tree) -> None:
    """`dataset.drop` adds to the columns that the dataset leaves out, unless it is empty or another
    setting names them."""

    def listed(value: Any) -> list[Any]:
        return list(value) if isinstance(value, list | tuple) else [value] * (value is not None)

    node = tree["dataset"]
    own = composer.settings({"dataset": node["name"]})["dataset"].get("drop")
    keys = "drop", "features", "target", "protected"
    named = {cells.fold(column) for key in keys for column in listed(node.get(key))}
    kept = [column for column in listed(own) if cells.fold(column) not in named]
    if kept and listed(node.get("drop")):
        node["drop"] = [*listed(node["drop"]), *kept]


def with_joined_marks(tree: Tree, values: Tree) -> Tree:
    """`dataset.missing` and each `dataset.missing.COLUMN` as one setting, which also has what the
    dataset's file says of other columns. `dataset.missing=null` takes that away."""
    key = "dataset.missing"
    columns = [each for each in values if each.startswith(f"{key}.")]
    if not columns and values.get(key) is None:
        return values
    cleared = key in values and values[key] is None
    marks = {} if cleared else marks_by_column(tree["dataset"].get("missing"))
    marks |= marks_by_column(values.get(key))
    marks |= {each.removeprefix(f"{key}."): values[each] for each in columns}
    return {each: value for each, value in values.items() if each not in columns} | {key: marks}


def own_clients(composer: Composer, tree: Tree, assignment: Tree) -> str | None:
    """The column of the dataset's own clients, unless the sweep or its preset asks for others."""
    partition, usual = tree["partition"], composer.settings({})
    kind = locate("dataset", tree["dataset"].get("_target_"))
    asked = "nodes" in assignment or tree["nodes"] != usual["nodes"]
    asked &= not getattr(kind, "keeps_own_clients", False)
    asked |= partition.get("_target_") != usual["partition"]["_target_"]
    unnamed = partition["name"] == "column" and partition.get("column") is None
    if not (unnamed or (partition["name"] == "auto" and not asked)):
        return None
    return getattr(kind, "client_column_in", lambda _: None)(tree["dataset"])


def secret_defaults(tree: Tree, kind: Any) -> None:
    """With `seed=null`, a dataset is by default read so that its model can be released."""
    if kind.load is Source.load and not {"split", "schema"} & set(names(kind)):
        tree["dataset"].setdefault("split", "coins")
        if not tree["privacy"]["noise_multiplier"]:  # which leaves no budget for a schema
            tree["dataset"].setdefault("schema", "private")


def unit_of(tree: Tree) -> object:
    unit, named = tree["privacy"]["unit"], tree["dataset"].get("person") is not None
    advice = "name the column that says whose each row is, in dataset.person."
    require(unit != "person" or named, "privacy.unit", unit, advice)
    return ("person" if named else "row") if unit == "auto" else unit


def schema_of(given: Tree, source: Source, job: Job) -> Schema:
    """Its defaults follow the job: what names a client is no feature, and what ε protects is held
    out whole."""
    column = job.partition.column if isinstance(job.partition, Column) else None
    whole = column is not None and job.mechanism.unit == "client"
    defaults = {
        "coarsen": not source.published,
        "client_column": column,
        "hold_out": "clients" if whole else "rows",
    }
    if type(source).load is not Source.load:
        found = construct(Schema, given, "dataset.")
        advice = "its class has its own `load`, to which dataset.schema and its like do not apply."
        require(found == Schema(), "dataset", type(source).__name__, advice)
        return found
    found = construct(Schema, defaults | given, "dataset.")
    advice = "the second file would be pooled with the first; leave one of the two unset."
    require(
        not (found.folds and getattr(source, "test_path", None)),
        "dataset.folds",
        found.folds,
        advice,
    )
    advice = "it needs a budget to spend, and privacy.noise_multiplier sets none; use declared."
    unbudgeted = found.schema == "private" and "noise_multiplier" in assemble(job).reads
    require(not unbudgeted, "dataset.schema", "private", advice)
    advice = "client-level DP holds out whole clients of partition.column; leave it unset."
    for key in ("hold_out", "client_column") * whole:
        value = getattr(found, key)
        require(value == defaults[key], f"dataset.{key}", value, advice)
    return found
