"""Each job with its data, checked against it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from fl_dp.config.jobs.setup import Setup
from fl_dp.data.checks import warnings_about
from fl_dp.data.dataset import Dataset
from fl_dp.data.source import Source
from fl_dp.engines.select import Request, gpus
from fl_dp.errors import UnavailableError
from fl_dp.identity import value_key
from fl_dp.methods.private_schema import PrivateSchema
from fl_dp.models.interface import Architecture
from fl_dp.runner import display
from fl_dp.streams import Secret, Streams
from fl_dp.terminal import say, warn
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
    if setup.schema.schema != "private" or job.budget.noiseless:
        return None
    least = min([job.privacy.epsilon, *job.privacy.budgets.values()])  # a row may be any client's
    cost = share * least, share * job.privacy.delta, job.mechanism.neighbours == "replace"
    seed = setup.source.split_seed
    if job.seed is None:
        reading = {k: text for k, text in setup.identifying.items() if k.startswith("dataset")}
        seed = Secret.from_bytes(keyed(Store.at(setup.tracking.uri), reading, cost))
    return PrivateSchema(*cost, Streams(seed))


def _uncovered(setup: Setup) -> str:
    source, schema = setup.source, setup.schema
    real = not (source.published or source.synthetic)
    if not (real and schema.schema == "held_out" and setup.job.guarantee != "none"):
        return ""
    kept = "common categories and rounded" if schema.coarsen else "categories and exact"
    return (
        f"ε does not cover the held-out rows. The stored model has their {kept} ranges, and the "
        "run has their labels and groups. To release a model, use dataset.schema=declared or "
        "private, seed=null and `python -m fl_dp export`."
    )


def _leak(setup: Setup) -> str:
    return setup.job.leak * (setup.job.guarantee != "none")


def _ignored_budget(setup: Setup) -> str:
    ignored = "noise_multiplier" in setup.job.reads and "epsilon" in setup.axes
    return "Where privacy.noise_multiplier is set, epsilon is ignored: read `ε spent`." * ignored


def _squashed(model: Architecture) -> str:
    last = getattr(model, "ends_in", "")
    return last and (
        f"The model ends in a {last}, but its outputs are taken as logits, so it will learn "
        f"slowly and its probabilities will be wrong. Remove the last {last}."
    )


def _slower_engine(loaded: Loaded) -> str:
    """Why a job that left the choice open cannot have the fused kernels."""
    job, request = loaded.setup.job, loaded.request
    if job.engine not in ("auto", "lanes") or job.parts.solver:
        return ""
    if request.cpu_engine == "opacus":
        return "  the tensor engine cannot follow the model, so it takes the slower opacus engine"
    if request.cpu_engine == "modules":
        why = "has its own loss" if loaded.setup.own_loss else "is no plain stack of dense layers"
        return f"  the model {why}, so it takes the tensor engine"
    if request.cpu_engine != "lanes":
        return "  seed=null needs a cryptographic generator, and so the slower tensor engine"
    if "lanes" not in request.engines and request.device != "cpu" and gpus():
        return "  the model is too large for the GPU's fused kernel; the tensor engine is slower"
    return ""


class Loader:
    """It reads a dataset, and says what it found there, once for a whole sweep."""

    def __init__(self) -> None:
        self._sources: dict[object, Dataset | UnavailableError] = {}
        self._splits: dict[object, Dataset] = {}
        self._models: dict[object, Architecture] = {}
        self._counts: dict[object, int] = {}
        self._warned: set[str] = set()

    def load(self, setups: Sequence[Setup]) -> dict[Setup, Loaded]:
        """With `skip_unavailable`, a job whose dataset cannot be had is left out."""
        loaded = {}
        missing: Counter[UnavailableError] = Counter()
        for setup in setups:
            whole = self._read(setup)
            if isinstance(whole, Dataset):
                loaded[setup] = self._fit(setup, self._split(setup, whole))
            else:
                missing[whole] += 1
        skipped = [f"Skipping {count:,} jobs. {error}" for error, count in missing.items()]
        if not loaded:
            raise UnavailableError("\n".join(skipped))
        of_jobs = (
            text
            for s in loaded
            for text in (s.job.mechanism.warning, _leak(s), _uncovered(s), _ignored_budget(s))
        )
        for warning in (*skipped, *of_jobs):
            self._warn_once(warning)
        for note in sorted({*map(_slower_engine, loaded.values())} - {"", *self._warned}):
            self._warned.add(note)
            say(note)
        return loaded

    def _warn_once(self, warning: str, kept: bool = True) -> None:
        if warning not in self._warned:
            self._warned.add(warning)
            warn(warning, kept)

    def _read(self, setup: Setup) -> Dataset | UnavailableError:
        source, estimator = setup.source, schema_estimator(setup)
        if (key := value_key([source, setup.schema, estimator])) not in self._sources:
            own = type(source).load is not Source.load  # and so takes no arguments
            try:
                data = source.load() if own else source.load(setup.schema, estimator)
                self._sources[key] = data
                display.describe(setup.names["dataset"], data, source.synthetic)
                if not (source.published or source.synthetic or own):
                    for warning in warnings_about(data, setup.schema.client_column):
                        self._warn_once(warning, kept=False)
                if estimator:
                    display.describe_estimate(estimator.epsilon, estimator.delta)
            except UnavailableError as error:
                if not setup.basics.skip_unavailable:
                    raise
                self._sources[key] = error
        return self._sources[key]

    def _split(self, setup: Setup, whole: Dataset) -> Dataset:
        if (key := (whole, setup.validation)) not in self._splits:
            data = self._splits[key] = setup.validation.set_aside(whole, setup.source.split_seed)
            if data.validation_rows:
                display.describe_validation(
                    data, setup.job.decision.charged and not setup.job.budget.noiseless
                )
        return self._splits[key]

    def _fit(self, setup: Setup, data: Dataset) -> Loaded:
        job = setup.job
        if (model := (data, value_key(job.model))) not in self._models:
            self._models[model] = job.model.build(data.inputs, len(data.classes))
            self._warn_once(_squashed(self._models[model]))
        if (key := (data, value_key(job.partition), job.nodes)) not in self._counts:
            self._counts[key] = job.partition.count(data, job.nodes)
            if about := job.partition.describe(data):
                say(f"  {about}")
        if self._counts[key] != job.nodes:
            setup = replace(setup, job=replace(job, nodes=self._counts[key]))
        setup.job.check(data)
        return Loaded(setup, data, job.request(self._models[model]))
