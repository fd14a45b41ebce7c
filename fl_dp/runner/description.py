"""Describe a table that this process holds, and store a description wherever its rows lay."""

import secrets
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from filelock import FileLock

from fl_dp import __version__
from fl_dp.accounting.budget import automatic_delta
from fl_dp.accounting.entry import Entry
from fl_dp.cohort.estimates import Description, estimate
from fl_dp.cohort.layout import By, Layout
from fl_dp.cohort.plan import NEIGHBOURS, CohortPlan
from fl_dp.config.jobs.setup import Setup
from fl_dp.data.checks import require_one_row_each, require_rows_apart
from fl_dp.data.dataset import Dataset
from fl_dp.data.dictionary import with_dictionary
from fl_dp.data.finding import declared_schema, find_schema
from fl_dp.data.labels import reader_for
from fl_dp.data.names import distinct_names
from fl_dp.data.partitions import Column
from fl_dp.data.quantities import as_number
from fl_dp.data.reading import cells
from fl_dp.data.splitting.people import units_of
from fl_dp.data.stages import Prepared, Sides
from fl_dp.data.table_schema import TableSchema
from fl_dp.errors import require
from fl_dp.federated.automatic import DELTA
from fl_dp.federated.dealing import dealt_rows
from fl_dp.identity import is_users
from fl_dp.runner.estimating import schema_estimator, table_streams
from fl_dp.runner.stored import StoredJobs
from fl_dp.runner.targets import follow_up_for, task_for
from fl_dp.streams import LastingSecret, Secret, Streams
from fl_dp.terminal import say
from fl_dp.tracking.descriptions import DESCRIPTION_TAG, finished_description, keep_description
from fl_dp.tracking.formats import FORMAT, PRIVACY_REVISION
from fl_dp.tracking.runs import FINGERPRINT_TAG, GUARANTEE_TAG, REVISION_TAG, StoredRun
from fl_dp.tracking.secret import keyed
from fl_dp.tracking.store import Store

# The settings, and the sections of settings, that make a difference to a description.
_READ = "dataset", "partition", "nodes", "trust", "epsilon", "privacy.delta", "privacy.unit"
_NO_ROW = -1  # the place of the one blank that a site without rows holds


class Cohort(NamedTuple):
    """A whole table under its schema."""

    setup: Setup  # with its task and its δ settled
    data: Dataset  # all its rows are in `train`, where a blank is a row without a target
    usable: np.ndarray  # whether its source can use each row
    schema_cost: Entry | None  # None if the schema was declared


def load_cohort(setup: Setup) -> Cohort:
    """Read all of a table's rows, as a release does: no row decides how another is read."""
    raw = setup.source.read_all()
    source = with_dictionary(setup.source, list(raw.frame))
    task, _ = task_for(replace(setup, source=source), raw)
    if task != setup.schema.task:
        setup = setup.vary({"dataset.task": task})
    follow_up_for(setup, raw)  # which refuses entries that are no numbers
    if DELTA in setup.job.automatic:
        setup = setup.vary({"privacy.delta": automatic_delta(len(raw.frame))})

    setup = replace(setup, source=source)
    table = source.prepared(raw, setup.schema, sealed=True)
    rows, usable = np.arange(len(table.frame)), source.usable(table.frame)
    table_schema, cost = _schema_of(setup, table, usable, raw.fingerprint())
    data = replace(table_schema.apply(table, rows, rows[:0]), fingerprint=raw.fingerprint())
    if not (source.published or source.synthetic):
        if setup.assembly.unit == "record":
            require_rows_apart(data)
        if not setup.stated_unit:
            require_one_row_each(data)
    return Cohort(setup, data, usable, cost)


def _schema_of(
    setup: Setup, table: Prepared, usable: np.ndarray, fingerprint: str
) -> tuple[TableSchema, Entry | None]:
    """Return the schema, and its cost if some column is not declared and has to be estimated."""
    source, target, reader = setup.source, table.roles.target, reader_for(setup.job.task.read)
    advice = "its rows are arrays, and a description needs a table's columns."
    require(table.raw.inputs is None, "dataset", setup.names["dataset"], advice)
    inputs = source.find_inputs(table, {}, True)
    declared = reduce(as_number, reader.numbers(target), inputs.declarations)
    draft = reader.draft(table)
    needed = *inputs.columns, *reader.numbers(target), *reader.names(target)
    if all(map(declared.declares, needed)):
        advice = "the table has dates; give dmy or mdy."
        has_dates = set(declared.dates) & set(inputs.columns)
        require(declared.date_order or not has_dates, "dataset.date_order", "null", advice)
        declared = replace(declared, decimal=declared.decimal or ".")
        table_schema = declared_schema(table, inputs.columns, reader, declared)
        return replace(table_schema, left_out=inputs.left_out), None

    share, advice = setup.schema.schema_share, "give less than 1, to leave some for the table."
    require(share < 1, "dataset.schema_share", share, advice)
    estimator, rows = schema_estimator(setup), np.arange(len(table.frame))
    assert estimator
    # An export estimates its schema from other rows, so a description must never have its key.
    streams = table_streams(setup, "a description's schema", str(estimator.streams.seed))
    estimator = replace(estimator, streams=Streams(LastingSecret(streams.seed)))
    sides = Sides(rows, rows, units_of(table.frame, None, table.roles.person), usable, {})
    table_schema, _ = find_schema(source, table, sides, reader, draft, estimator, fingerprint)
    return table_schema, estimator.entry


def simulate(cohort: Cohort, by: By, seed: int) -> tuple[CohortPlan, Description]:
    """Deal the rows out among simulated clients, and ask those. A person is their first row."""
    setup, data, usable, schema_cost = cohort
    job = replace(setup.job, nodes=setup.job.partition.count(data, setup.job.nodes))
    require(job.nodes <= len(usable), "nodes", job.nodes, f"there are only {len(usable):,} rows.")
    dealt = dealt_rows(job, data, Streams(seed))
    if setup.assembly.unit == "person":
        firsts = np.unique(data.people, return_index=True)[1]
        dealt = [np.intersect1d(rows, firsts) for rows in dealt]
    clients = zip(job.partition.names(data, job.nodes), dealt, strict=True)
    rows_by_name = {name: rows for name, rows in clients if len(rows)}
    if by == "site":
        rows_by_name = _declared_sites(cohort, rows_by_name)

    layout = Layout(data, setup.schema, by, schema_cost is not None)
    sizes = list(map(len, rows_by_name.values()))
    plan = CohortPlan(layout, sizes, job.privacy, job.trust, schema_cost)
    order = np.concatenate(list(rows_by_name.values()))
    blank = (order == _NO_ROW) | ~usable[order]
    gate = plan.simulated_gate(layout.coded(data)[order], blank, seed)
    return plan, estimate(layout, plan.answers(gate.ask), list(rows_by_name))


def _declared_sites(cohort: Cohort, rows_by_name: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return the rows of each declared site, so that no cell adds, respells or removes a heading.

    Rows at any other site are left out. A published table's own sites need no declaration.
    """
    source, partition = cohort.setup.source, cohort.setup.job.partition
    advice = "these clients are random parts of the table; set partition=column to name its sites."
    require(isinstance(partition, Column), "--by", "site", advice)
    assert isinstance(partition, Column)
    column = cells.find(partition.column, list(cohort.data.cells), "partition.column")
    declared = source.by_column(cohort.data.cells, "categories").get(column)
    if not declared and source.published:
        return rows_by_name
    advice = f"the sites' names are shown, so list them in dataset.categories.{column}."
    require(declared, "--by", "site", advice)
    unlisted = {cells.fold(name): rows for name, rows in rows_by_name.items()}
    sites = {
        name: unlisted.pop(cells.fold(name), np.array([_NO_ROW]))
        for name in distinct_names(declared or ())
    }
    if unlisted:
        say(
            f"{column}: left out {sum(map(len, unlisted.values())):,} at sites that "
            f"dataset.categories lacks, such as {next(iter(unlisted))!r}."
        )
    return sites


def describe_table(store: Store, setup: Setup, by: By) -> StoredRun:
    """Return the run of this table's description, which is made with secret noise if need be."""
    cohort = load_cohort(setup)
    setup, data = cohort.setup, cohort.data
    for note in data.notes:
        say(f"{note}.")
    for column, reason in data.left_out.items():
        if cells.fold(column) != cells.fold(setup.schema.event):
            say(f"{column} is left out: {reason}.")

    settings = _settings_read(setup.identifying)
    identity = keyed(store, "description", settings, by, data.fingerprint).hex()[:32]
    store.state.mkdir(mode=0o700, parents=True, exist_ok=True)
    with FileLock(store.state / f"{identity}.lock"):
        if not setup.basics.rerun and (run := finished_description(store, identity)):
            say("This description was made before, so nothing more is spent.")
            return run
        plan, description = simulate(cohort, by, Secret(secrets.randbits(256)))
        fingerprint = StoredJobs(store).fingerprint(setup, data)
        tags = {DESCRIPTION_TAG: identity, FINGERPRINT_TAG: fingerprint}
        return store_description(store, setup, plan, description, tags)


def store_description(
    store: Store, setup: Setup, plan: CohortPlan, description: Description, tags: dict[str, str]
) -> StoredRun:
    """Store a description that had secret noise, with its ledger."""
    tags = tags | {
        "format": str(FORMAT),
        "version": __version__,
        "data.synthetic": str(setup.source.synthetic).lower(),
        "privacy.unit": setup.assembly.unit,
        "privacy.trust": plan.trust.name,
        GUARANTEE_TAG: "proved",
        REVISION_TAG: str(PRIVACY_REVISION),
    }
    params = _settings_read(setup.params) | {"describe": plan.layout.by}
    own_code = any(map(is_users, setup.kinds))
    privacy = _privacy_report(plan, setup.assembly.unit) | {"own_code": own_code}
    return keep_description(store, params, tags, privacy, description.to_json())


def _settings_read(params: dict[str, str]) -> dict[str, str]:
    return {k: text for k, text in params.items() if k in _READ or k.partition(".")[0] in _READ}


def _privacy_report(plan: CohortPlan, unit: str) -> dict[str, Any]:
    """Make the content of privacy.json, from which another accountant can check the ε."""
    entries: Sequence[Entry] = plan.ledger.entries
    spent = {"epsilon": plan.ledger.epsilon(), "delta": plan.ledger.delta()}
    fields = "noise_multiplier", "epsilon", "delta", "accountant"
    return {
        "unit": unit,
        "guarantee": "proved",
        "faults": [],
        "trust": plan.trust.name,
        "neighbours": NEIGHBOURS,
        "cryptographic": True,
        "names_sites": plan.layout.by == "site",
        **spent,
        "ledger": [{"rows": "all", "purposes": [entry.purpose for entry in entries], **spent}],
        "accounts": plan.ledger.accounts_as_json(),
        "sharing": plan.entry.sharing._asdict(),
        **{entry.purpose: {name: getattr(entry, name) for name in fields} for entry in entries},
    }
