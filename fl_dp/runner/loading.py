"""Each job with its data, checked against it."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from fl_dp.config.jobs.setup import Setup
from fl_dp.data.dataset import Dataset
from fl_dp.data.source import Source
from fl_dp.engines.select import Request
from fl_dp.errors import UnavailableError, require
from fl_dp.federated.assembly import check_data
from fl_dp.federated.run import budgets_by_client
from fl_dp.identity import value_key
from fl_dp.methods.private_schema import PrivateSchema
from fl_dp.models.interface import Architecture
from fl_dp.runner import findings
from fl_dp.runner.findings import Finding
from fl_dp.streams import Secret, Streams
from fl_dp.tracking.secret import keyed
from fl_dp.tracking.store import Store


class Loaded(NamedTuple):
    setup: Setup  # with its true number of clients
    data: Dataset
    request: Request


def schema_estimator(setup: Setup) -> PrivateSchema | None:
    """With `seed=null` its noise follows from the store's key, so that a job that is resumed, or
    run again, gets the same encoding and releases nothing new."""
    job, share = setup.job, setup.schema.schema_share
    if setup.schema.schema != "private" or not setup.assembly.private:
        return None
    least = min([job.privacy.epsilon, *job.privacy.budgets.values()])  # a row may be any client's
    cost = share * least, share * job.privacy.delta, job.mechanism.neighbours
    seed = setup.source.split_seed
    if job.seed is None:
        reading = {k: text for k, text in setup.identifying.items() if k.startswith("dataset")}
        spent = *cost[:2], cost[2] == "replace"
        seed = Secret.from_bytes(keyed(Store.at(setup.tracking.uri), reading, spent))
    return PrivateSchema(*cost, Streams(seed))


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
        self._sources: dict[object, Dataset | UnavailableError] = {}
        self._splits: dict[object, Dataset] = {}
        self._models: dict[object, Architecture] = {}
        self._counts: dict[object, int] = {}
        self._found: dict[Finding, bool] = {}  # with whether it has been handed out

    def load(self, setups: Sequence[Setup]) -> dict[Setup, Loaded]:
        """With `skip_unavailable`, a job whose dataset cannot be had is left out."""
        loaded = {}
        missing: Counter[UnavailableError] = Counter()
        for setup in setups:
            estimator = schema_estimator(setup)
            whole = self._read(setup, estimator)
            if isinstance(whole, Dataset):
                loaded[setup] = self._fit(setup, self._split(setup, whole), estimator)
            else:
                missing[whole] += 1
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

    def _read(self, setup: Setup, estimator: PrivateSchema | None) -> Dataset | UnavailableError:
        source, task = setup.source, setup.job.task
        if (key := value_key([source, setup.schema, estimator, task])) not in self._sources:
            own = type(source).load is not Source.load  # and so takes no arguments
            try:
                data = source.load() if own else source.load(setup.schema, estimator, task.read)
                self._sources[key] = data
                self._note(findings.of_table(setup, data))
            except UnavailableError as error:
                if not setup.basics.skip_unavailable:
                    raise
                self._sources[key] = error
        return self._sources[key]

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
        earlier = (*job.earlier, estimator.entry) if estimator else job.earlier
        setup = replace(setup, job=replace(job, nodes=self._counts[key], earlier=earlier))
        check_data(setup.job, setup.assembly, data)
        budgets_by_client(setup.job, data)  # which refuses an unknown name
        request = request_of(setup, self._models[model])
        self._note(findings.of_job(setup, data, self._models[model], request))
        return Loaded(setup, data, request)
