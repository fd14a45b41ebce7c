"""Load each job's data, settle what the job left to its data, and check the two together."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import pyarrow

from fl_dp.accounting.budget import automatic_delta
from fl_dp.config.jobs.setup import Setup
from fl_dp.config.tune import GridSearch
from fl_dp.data.checks import about_rows_in_series, require_one_row_each, require_rows_apart
from fl_dp.data.dataset import Dataset
from fl_dp.data.dictionary import with_dictionary
from fl_dp.data.encoding.schema import Estimator, Schema
from fl_dp.data.encoding.sparse import in_pieces
from fl_dp.data.encoding.stretch import held_out_shares, with_stretch
from fl_dp.data.source import Source
from fl_dp.data.stages import Raw
from fl_dp.engines.select import Request, tensor_obstacle
from fl_dp.errors import FlDpError, UnavailableError, require
from fl_dp.federated.assembly import check_data
from fl_dp.federated.automatic import DELTA
from fl_dp.federated.dealing import budgets_by_client
from fl_dp.identity import value_key
from fl_dp.methods.private_schema import PrivateSchema
from fl_dp.models.additive import Additive
from fl_dp.models.interface import Architecture
from fl_dp.runner import findings
from fl_dp.runner.estimating import job_estimator, table_streams, with_schema_cost
from fl_dp.runner.expanding import knots_for, require_tokens_fit, with_curves, with_embeddings
from fl_dp.runner.findings import Finding
from fl_dp.runner.targets import encoded, follow_up_for, task_for

# Wraps a job's estimator, given the table's columns.
Guard = Callable[[Setup, PrivateSchema, list[str]], Estimator]


class Loaded(NamedTuple):
    """A job that is ready to run, with its data and the engines that may run it."""

    setup: Setup  # with its true number of clients
    data: Dataset
    request: Request


def _with_delta(setup: Setup, rows: int) -> Setup:
    """Give a job with an automatic δ the one for this many training rows."""
    job = setup.job
    if DELTA not in job.automatic:
        return setup
    privacy = replace(job.privacy, delta=automatic_delta(rows))
    return replace(setup, job=replace(job, privacy=privacy, automatic=job.automatic - {DELTA}))


def request_of(setup: Setup, model: Architecture) -> Request:
    """Return the engines and the device that may run a job, and refuse one that cannot."""
    job, assembly = setup.job, setup.assembly
    sequential = assembly.parts.solver is not None or job.training.batch_size == 1
    has_step_parts = assembly.parts.of_a_step.are_set or bool(job.training.augment)
    request = Request.of(model, job.engine, job.device, sequential, has_step_parts)
    if job.engine in ("lanes", "tensor") and request.cpu_engine == "opacus":
        raise FlDpError(
            f"engine={job.engine}: it cannot follow this model's code, since "
            f"{tensor_obstacle(model)}. Use engine=auto."
        )
    if job.engine == "lanes":
        advice = "it cannot run augmentation, or a method's own parts in a step; use engine=auto."
        require(not has_step_parts, "engine", job.engine, advice)
        advice = "it runs only plain stacks of dense layers; use engine=auto."
        require(request.cpu_engine != "modules", "engine", job.engine, advice)
    return request


class Loader:
    """Loads the data of a sweep's jobs. It does each step once for all the jobs that agree on it,
    and prints nothing: `findings` hands out what the user should know."""

    def __init__(self, guard: Guard | None = None) -> None:
        """`guard` may stop a job for what its estimated schema lacks."""
        self._guard = guard
        self._raw: dict[object, Raw] = {}
        self._unavailable: dict[object, UnavailableError] = {}
        self._training_rows: dict[object, int] = {}
        self._tasks: dict[object, str] = {}
        self._schemas: dict[object, Schema] = {}
        self._tables: dict[object, Dataset] = {}
        self._expanded: dict[object, Dataset] = {}
        self._checked_for_people: set[Dataset] = set()
        self._with_validation: dict[object, Dataset] = {}
        self._models: dict[object, Architecture] = {}
        self._clients: dict[object, int] = {}
        self._findings: dict[Finding, bool] = {}  # with whether each has been handed out

    def load(self, setups: Sequence[Setup]) -> dict[Setup, Loaded]:
        """Load each job. With `skip_unavailable`, one whose dataset cannot be had is left out."""
        loaded = {}
        missing: Counter[UnavailableError] = Counter()
        for setup in setups:
            try:
                loaded[setup] = self._load(setup)
            except UnavailableError as error:
                if not setup.basics.skip_unavailable:
                    raise
                missing[self._unavailable.setdefault(value_key(setup.source), error)] += 1
        skipped = [f"Skipping {count:,} jobs. {error}" for error, count in missing.items()]
        if not loaded:
            raise UnavailableError("\n".join(skipped))
        self._note(Finding(text, "warning") for text in skipped)
        return loaded

    def forget_files(self) -> None:
        """Let go of the tables as they were read, so that training has their memory."""
        self._raw.clear()
        pyarrow.default_memory_pool().release_unused()

    def findings(self) -> list[Finding]:
        """Return what has been found since the last call."""
        new = [finding for finding, handed_out in self._findings.items() if not handed_out]
        self._findings = dict.fromkeys(self._findings, True)
        return new

    def _note(self, new: Iterable[Finding]) -> None:
        for finding in new:
            self._findings.setdefault(finding, False)

    def _load(self, setup: Setup) -> Loaded:
        if error := self._unavailable.get(value_key(setup.source)):
            raise error
        _require_unit_under_entry(setup)
        if not _loads_itself(setup.source):  # the schema's estimator needs the task and δ
            setup = self._with_follow_up(self._with_task(self._with_dictionary(setup)))
            setup = _with_delta(setup, self._count_training_rows(setup))
        estimator = job_estimator(setup)
        table = self._table(setup, estimator)
        setup = _with_delta(setup, len(table.train))
        data = self._expand(setup, table, estimator)
        self._check_unit(setup, data)
        setup = replace(setup, job=replace(setup.job, task=setup.job.task.fitted(data)))
        data = self._set_validation_aside(setup, data)
        model = self._model(setup, data)
        setup = with_schema_cost(self._with_clients(setup, data), estimator, table)
        check_data(setup.job, setup.assembly, data)
        budgets_by_client(setup.job, data)  # which refuses an unknown name
        _require_ids_fit(setup, data, model)
        request = request_of(setup, model)
        self._note(findings.of_job(setup, data, model, request))
        return Loaded(setup, data, request)

    def _read(self, source: Source) -> Raw:
        key = value_key(source)
        if key not in self._raw:
            self._raw[key] = source.read_all()
        return self._raw[key]

    def _with_dictionary(self, setup: Setup) -> Setup:
        """Put what `dataset.dictionary` declares in the job's settings, and so in its id."""
        if setup.source.dictionary is None:
            return setup
        raw = self._read(setup.source)
        source = with_dictionary(setup.source, list(raw.frame))
        self._raw.setdefault(value_key(source), raw)
        return replace(setup, source=source)

    def _count_training_rows(self, setup: Setup) -> int:
        source, folded = setup.source, bool(setup.schema.folds)
        key = value_key(source), folded
        if key not in self._training_rows:
            self._training_rows[key] = source.training_rows(self._read(source), folded)
        return self._training_rows[key]

    def _with_task(self, setup: Setup) -> Setup:
        """Give a job with `dataset.task=auto` the task that its target calls for."""
        key = value_key([setup.source, setup.schema, setup.assembly.private])
        if key not in self._tasks:
            self._tasks[key], note = task_for(setup, self._read(setup.source))
            if note:
                self._note([Finding(f"{note}.")])
        if self._tasks[key] == setup.schema.task:
            return setup
        other = setup.vary({"dataset.task": self._tasks[key]})
        job = replace(setup.job, task=other.job.task, metrics=other.job.metrics)
        tune = other.tune if isinstance(setup.tune, GridSearch) else setup.tune
        return replace(setup, job=job, schema=other.schema, tune=tune)

    def _with_follow_up(self, setup: Setup) -> Setup:
        """Put what a study's table shows of its follow-up in its settings, and so in its id."""
        key = value_key([setup.source, setup.schema, setup.assembly.private])
        if key not in self._schemas:
            self._schemas[key], note = follow_up_for(setup, self._read(setup.source))
            if note:
                self._note([Finding(f"{note}.")])
        if (schema := self._schemas[key]) == setup.schema:
            return setup
        job = replace(setup.job, task=setup.job.task.configured(schema))
        return replace(setup, job=job, schema=schema)

    def _table(self, setup: Setup, estimator: PrivateSchema | None) -> Dataset:
        """Return the job's table: split, encoded, and with the values that its loss is given."""
        source, task = setup.source, setup.job.task
        coins = None
        if setup.schema.split == "coins":
            coins = table_streams(setup, "split", source.split_seed)
        key = value_key([source, setup.schema, estimator, task, coins])
        if key not in self._tables:
            if _loads_itself(source):
                data = source.load()
            else:
                raw = self._read(source)
                guarded: Estimator | None = estimator
                if estimator and self._guard:
                    guarded = self._guard(setup, estimator, list(raw.frame))
                data = source.load(setup.schema, guarded, task.read, raw, coins)
            self._tables[key] = encoded(data, task.fitted(data))
        return self._tables[key]

    def _expand(self, setup: Setup, table: Dataset, estimator: PrivateSchema | None) -> Dataset:
        """Add the inputs of curves and of encoded columns, and stretch those of rare levels."""
        job = setup.job
        knots = knots_for(setup, len(table.train), lambda: job.partition.count(table, job.nodes))
        stretches, is_private = _stretches_rare_levels(setup), setup.assembly.private
        balance = getattr(job.model, "balance", False), stretches, stretches and is_private
        encoder = value_key(setup.encoder) if setup.encodes else None
        key = table, knots, balance, encoder
        if key not in self._expanded:
            data = with_embeddings(setup, with_curves(setup, table, knots, estimator), estimator)
            if stretches:
                is_read = setup.schema.schema == "held_out"
                shares = held_out_shares(data) if is_read else data.level_shares
                data = with_stretch(data, shares, is_private)
            self._expanded[key] = data
            if not setup.is_forecast:  # whose findings would repeat those of its job
                self._note(findings.of_table(setup, table, data))
        return self._expanded[key]

    def _check_unit(self, setup: Setup, data: Dataset) -> None:
        """Refuse a user's table in which ε would not protect what they take it to protect."""
        source = setup.source
        if source.published or source.synthetic or _loads_itself(source):
            return
        if setup.assembly.private and setup.assembly.unit == "record":
            require_rows_apart(data)
        if setup.assembly.unit == "person" and (advice := about_rows_in_series(data)):
            if not setup.stated_unit:
                raise FlDpError(f"{advice} To go on all the same, set privacy.unit=person.")
            self._note([Finding(advice, "private warning")])
        if not setup.stated_unit and data not in self._checked_for_people:
            require_one_row_each(data)
            self._checked_for_people.add(data)

    def _set_validation_aside(self, setup: Setup, data: Dataset) -> Dataset:
        key = data, setup.validation
        if key not in self._with_validation:
            self._with_validation[key] = setup.validation.set_aside(data, setup.source.split_seed)
        return self._with_validation[key]

    def _model(self, setup: Setup, data: Dataset) -> Architecture:
        job = setup.job
        key = data, value_key(job.model)
        if key not in self._models:
            outputs = job.task.outputs(data.classes)
            self._models[key] = job.model.build(data.inputs, outputs, job.task.loss)
        return self._models[key]

    def _with_clients(self, setup: Setup, data: Dataset) -> Setup:
        """Give the job the number of clients that its partition really makes."""
        job = setup.job
        key = data, value_key(job.partition), job.nodes
        if key not in self._clients:
            self._clients[key] = job.partition.count(data, job.nodes)
            if description := job.partition.describe(data):
                self._note([Finding(f"  {description}")])
        return replace(setup, job=replace(job, nodes=self._clients[key]))


def _loads_itself(source: Source) -> bool:
    """Whether a user's dataset has a `load` of its own, which takes no arguments."""
    return type(source).load is not Source.load


def _stretches_rare_levels(setup: Setup) -> bool:
    """Whether a job trains a balanced additive model on a table's own columns, by gradients.

    Any other way to train either needs no stretch, or bounds the rows as the encoding gives them.
    """
    model, parts = setup.job.model, setup.assembly.parts
    takes_steps = not (parts.solver or parts.estimator or parts.row_release)
    return isinstance(model, Additive) and model.balance and takes_steps and not setup.encodes


def _require_ids_fit(setup: Setup, data: Dataset, model: Any) -> None:
    """Refuse rows that a module which takes ids, as an `Embedding` does, cannot look up."""
    if setup.job.model.dense or not model.examples.ids:
        return
    advice = "it adds noise to the rows, and this model takes ids; use mechanism=dpsgd."
    require(not setup.assembly.parts.row_release, "mechanism", setup.names["mechanism"], advice)
    if any(embedding.gives_ids for embedding in data.encoding.embeddings):
        require_tokens_fit(data, model)
        return
    try:
        for split in (data.train, data.test):
            for piece in in_pieces(split.features):
                model.require_known_ids(piece, "The dataset's inputs")
    except FlDpError as error:
        if data.encoding.block:
            raise
        advice = "A table's numbers are centred and scaled, so give ids with dataset=arrays."
        raise FlDpError(f"{error} {advice}") from error


def _require_unit_under_entry(setup: Setup) -> None:
    """In a release, no row may decide whether a person's follow-up is cut into several rows."""
    is_release = setup.schema.split == "coins" and setup.assembly.unit == "person"
    if is_release and setup.schema.entry is not None and not setup.stated_unit:
        raise FlDpError(
            "Where ε protects people, and a follow-up is cut into several rows, the risks come out "
            "too high. If each person has one row, set privacy.unit=person. Otherwise set "
            "privacy.unit=row: a person with k rows then gets kε."
        )
