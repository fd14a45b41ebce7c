"""Each job with its data, checked against it."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from fl_dp.accounting.budget import automatic_delta
from fl_dp.config.jobs.setup import Setup
from fl_dp.config.tune import GridSearch
from fl_dp.data.checks import require_one_row_each, require_rows_apart
from fl_dp.data.dataset import Dataset
from fl_dp.data.source import Source
from fl_dp.data.stages import Raw
from fl_dp.engines.select import Request
from fl_dp.errors import UnavailableError, require
from fl_dp.federated.assembly import check_data
from fl_dp.federated.automatic import DELTA
from fl_dp.federated.run import budgets_by_client
from fl_dp.identity import value_key
from fl_dp.methods.private_schema import PrivateSchema
from fl_dp.models.interface import Architecture
from fl_dp.runner import findings
from fl_dp.runner.estimating import schema_estimator, table_streams
from fl_dp.runner.expanding import knots_for, with_curves, with_embeddings
from fl_dp.runner.findings import Finding
from fl_dp.runner.ids import require_ids_fit
from fl_dp.runner.targets import encoded, task_for


class Loaded(NamedTuple):
    setup: Setup  # with its true number of clients
    data: Dataset
    request: Request


def _with_delta(setup: Setup, rows: int) -> Setup:
    if DELTA not in (job := setup.job).automatic:
        return setup
    privacy = replace(job.privacy, delta=automatic_delta(rows))
    return replace(setup, job=replace(job, privacy=privacy, automatic=job.automatic - {DELTA}))


def request_of(setup: Setup, model: Architecture) -> Request:
    """The engines and the device that may run a job."""
    job, assembly = setup.job, setup.assembly
    sequential = assembly.parts.solver is not None or job.training.batch_size == 1
    request = Request.of(model, job.engine, job.device, sequential)
    if job.engine in ("lanes", "tensor"):
        advice = "it cannot follow this model's code; use engine=auto."
        require(request.cpu_engine != "opacus", "engine", job.engine, advice)
    if job.engine == "lanes":
        advice = "it runs only plain stacks of dense layers; use engine=auto."
        require(request.cpu_engine != "modules", "engine", job.engine, advice)
    return request


class Loader:
    """It reads each dataset once for a whole sweep, and prints nothing."""

    def __init__(self) -> None:
        self._sources: dict[object, Dataset] = {}
        self._unavailable: dict[object, UnavailableError] = {}
        self._rows: dict[object, int] = {}  # that each source trains on
        self._tasks: dict[object, str] = {}
        self._one_row_each: set[Dataset] = set()
        self._splits: dict[object, Dataset] = {}
        self._models: dict[object, Architecture] = {}
        self._counts: dict[object, int] = {}
        self._found: dict[Finding, bool] = {}  # with whether it has been handed out

    def load(self, setups: Sequence[Setup]) -> dict[Setup, Loaded]:
        """With `skip_unavailable`, a job whose dataset cannot be had is left out."""
        loaded = {}
        missing: Counter[UnavailableError] = Counter()
        tables: dict[object, Raw] = {}  # which are let go of before training
        for setup in setups:
            try:
                loaded[setup] = self._load(setup, tables)
            except UnavailableError as error:
                if not setup.basics.skip_unavailable:
                    raise
                missing[self._unavailable.setdefault(value_key(setup.source), error)] += 1
        skipped = [f"Skipping {count:,} jobs. {error}" for error, count in missing.items()]
        if not loaded:
            raise UnavailableError("\n".join(skipped))
        self._note(Finding(text, "warning") for text in skipped)
        return loaded

    def findings(self) -> list[Finding]:
        """What it has found since it was last asked."""
        new = [finding for finding, told in self._found.items() if not told]
        self._found = dict.fromkeys(self._found, True)
        return new

    def _note(self, found: Iterable[Finding]) -> None:
        for finding in found:
            self._found.setdefault(finding, False)

    def _load(self, setup: Setup, tables: dict[object, Raw]) -> Loaded:
        source, of_source = setup.source, value_key(setup.source)
        if of_source in self._unavailable:
            raise self._unavailable[of_source]
        own = type(source).load is not Source.load  # and so takes no arguments

        def raw() -> Raw:
            return tables.get(of_source) or tables.setdefault(of_source, source.read_all())

        counted = of_source, bool(setup.schema.folds)
        if not own and counted not in self._rows:
            self._rows[counted] = source.training_rows(raw(), counted[1])
        if not own:
            setup = _with_delta(self._with_task(setup, raw), self._rows[counted])
        task = setup.job.task
        estimator, coins = schema_estimator(setup), None
        if setup.schema.split == "coins":
            coins = table_streams(setup, "split", source.split_seed)
        if (key := value_key([source, setup.schema, estimator, task, coins])) not in self._sources:
            data = (
                source.load()
                if own
                else source.load(setup.schema, estimator, task.read, raw(), coins)
            )
            self._sources[key] = encoded(data, task.fitted(data))
        data = self._sources[key]
        setup = _with_delta(setup, len(data.train))
        job = setup.job
        knots = knots_for(setup, len(data.train), lambda: job.partition.count(data, job.nodes))
        if (
            wider := (data, knots, setup.encodes and value_key(setup.encoder))
        ) not in self._sources:
            data = with_embeddings(setup, with_curves(setup, data, knots, estimator), estimator)
            self._sources[wider] = data
            self._note(findings.of_table(setup, self._sources[key], data))
        data, users = self._sources[wider], not (source.published or source.synthetic or own)
        if users and setup.assembly.private and setup.assembly.unit == "record":
            require_rows_apart(data)
        if users and not setup.stated_unit and data not in self._one_row_each:
            require_one_row_each(data)
            self._one_row_each.add(data)
        setup = replace(setup, job=replace(setup.job, task=task.fitted(data)))
        return self._fit(setup, self._split(setup, data), estimator)

    def _with_task(self, setup: Setup, raw: Callable[[], Raw]) -> Setup:
        if (
            key := value_key([setup.source, setup.schema, setup.assembly.private])
        ) not in self._tasks:
            self._tasks[key], note = task_for(setup, raw())
            self._note([Finding(f"{note}.")] if note else [])
        if (name := self._tasks[key]) == setup.schema.task:
            return setup
        other = setup.vary({"dataset.task": name})
        job = replace(setup.job, task=other.job.task, metrics=other.job.metrics)
        tune = other.tune if isinstance(setup.tune, GridSearch) else setup.tune
        return replace(setup, job=job, schema=other.schema, tune=tune)

    def _split(self, setup: Setup, whole: Dataset) -> Dataset:
        if (key := (whole, setup.validation)) not in self._splits:
            self._splits[key] = setup.validation.set_aside(whole, setup.source.split_seed)
        return self._splits[key]

    def _fit(self, setup: Setup, data: Dataset, estimator: PrivateSchema | None) -> Loaded:
        job = setup.job
        if (model := (data, value_key(job.model))) not in self._models:
            outputs = job.task.outputs(data.classes)
            self._models[model] = job.model.build(data.inputs, outputs, job.task.loss)
        if (key := (data, value_key(job.partition), job.nodes)) not in self._counts:
            self._counts[key] = job.partition.count(data, job.nodes)
            if about := job.partition.describe(data):
                self._note([Finding(f"  {about}")])
        earlier = (
            (*job.earlier, replace(estimator.entry, unit=setup.assembly.unit))
            if estimator
            else job.earlier
        )
        setup = replace(setup, job=replace(job, nodes=self._counts[key], earlier=earlier))
        check_data(setup.job, setup.assembly, data)
        budgets_by_client(setup.job, data)  # which refuses an unknown name
        require_ids_fit(setup, data, self._models[model])
        request = request_of(setup, self._models[model])
        self._note(findings.of_job(setup, data, self._models[model], request))
        return Loaded(setup, data, request)
