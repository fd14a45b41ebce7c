"""Each job with its data, checked against it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from fl_dp.config.setup import Setup
from fl_dp.data.dataset import Dataset
from fl_dp.engines.select import Request
from fl_dp.errors import UnavailableError
from fl_dp.identity import value_key
from fl_dp.models.interface import Architecture
from fl_dp.runner import display
from fl_dp.terminal import say, warn


class Loaded(NamedTuple):
    setup: Setup  # with its true number of clients
    data: Dataset
    request: Request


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
        for warning in (*skipped, *(setup.job.mechanism.warning for setup in loaded)):
            if warning not in self._warned:
                self._warned.add(warning)
                warn(warning)
        return loaded

    def _read(self, setup: Setup) -> Dataset | UnavailableError:
        if (key := value_key(setup.source)) not in self._sources:
            try:
                data = self._sources[key] = setup.source.load()
                display.describe(setup.names["dataset"], data, setup.source.synthetic)
            except UnavailableError as error:
                if not setup.basics.skip_unavailable:
                    raise
                self._sources[key] = error
        return self._sources[key]

    def _split(self, setup: Setup, whole: Dataset) -> Dataset:
        if (key := (whole, setup.validation)) not in self._splits:
            data = self._splits[key] = setup.validation.set_aside(whole, setup.source.split_seed)
            if data.validation_rows:
                display.describe_validation(data)
        return self._splits[key]

    def _fit(self, setup: Setup, data: Dataset) -> Loaded:
        job = setup.job
        if (model := (data, value_key(job.model))) not in self._models:
            self._models[model] = job.model.build(data.width, len(data.classes))
        if (key := (data, value_key(job.partition), job.nodes)) not in self._counts:
            self._counts[key] = job.partition.count(data, job.nodes)
            if about := job.partition.describe(data):
                say(f"  {about}")
        if self._counts[key] != job.nodes:
            setup = replace(setup, job=replace(job, nodes=self._counts[key]))
        setup.job.check(data)
        return Loaded(setup, data, job.request(self._models[model]))
