"""Runs one pack: trains its jobs together, and saves and logs them in the background."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

from filelock import FileLock, Timeout
from threadpoolctl import threadpool_limits

from fl_dp.arrays import fetch
from fl_dp.data.dataset import Dataset
from fl_dp.engines.lane import Engine
from fl_dp.engines.select import Placement, make_engine, placements
from fl_dp.errors import FlDpError, with_place
from fl_dp.federated import rounds
from fl_dp.federated.run import Models, Run
from fl_dp.federated.scoring import Scorer
from fl_dp.federated.server import State
from fl_dp.runner.artifacts import Final
from fl_dp.runner.recorder import Recorder
from fl_dp.runner.spec import JobSpec, Outcome, Pack
from fl_dp.tracking.store import cause

SYNC_SECONDS = 3.0  # the least time between two saves while a pack trains
_CPU_KERNELS = Placement("lanes", "cpu")

# The engine that was made last, by what it was made for. Successive packs mostly need the same one.
_last_engine: dict[object, Engine] = {}


def lock_of(spec: JobSpec) -> FileLock:
    """Return the lock that is held while a job runs. The system frees it if its holder dies."""
    spec.store.state.mkdir(mode=0o700, parents=True, exist_ok=True)
    return FileLock(spec.store.state / f"{spec.id}.lock")


def run_pack(pack: Pack) -> list[Outcome]:
    """Run a pack's jobs, and return their outcomes in order.

    A job that another sweep is running is waited for, after all the others have run.
    """
    outcomes: dict[JobSpec, Outcome] = {}
    try:
        with ExitStack() as held:
            free = []
            for spec in pack.specs:
                with suppress(Timeout):
                    held.enter_context(lock_of(spec).acquire(blocking=False))
                    free.append(spec)
            outcomes |= _Session(pack, free).run()
        for spec in pack.specs:
            if spec not in outcomes:
                with lock_of(spec):
                    outcomes |= _Session(pack, [spec]).run()
    except OSError as error:
        stopped = Outcome("unlogged", reason=cause(error))
        return [outcomes.get(spec, stopped) for spec in pack.specs]
    return [outcomes[spec] for spec in pack.specs]


@contextmanager
def _one_thread(placement: Placement) -> Iterator[None]:
    """Limit the numerical libraries to one thread, since other workers keep the cores busy."""
    import_module("scipy.linalg")  # only loaded libraries can be limited
    if placement != _CPU_KERNELS:
        import_module("sklearn.ensemble" if placement.engine == "trees" else "torch")
    with threadpool_limits(1):
        yield


class _Snapshot(NamedTuple):
    """A job's progress, copied to the host so that another thread can save it during training."""

    recorder: Recorder
    state: State
    failure: str  # why the job failed, or ""
    final: Final | None  # None until the job has trained all its rounds


class _Session:
    """Runs those jobs of a pack whose locks are held."""

    def __init__(self, pack: Pack, specs: Sequence[JobSpec]) -> None:
        self._pack = pack
        self._placement = pack.placement or placements(pack.specs[0].request)[0]
        tags = {
            "device": self._placement.device.partition(":")[0],
            "engine": self._placement.setting,
        }
        self._recorders = [Recorder(spec, tags) for spec in specs]
        self._runs: dict[Recorder, Run] = {}
        self._broken: dict[Recorder, str] = {}  # jobs that could not start, with the reason
        self._rounds_reported: dict[Recorder, int] = {}  # to the progress bar
        self._store_error = ""  # the last one

    def run(self) -> dict[JobSpec, Outcome]:
        """Skip the finished jobs, train and store the others, and return each one's outcome."""
        with self._surviving_the_store():
            for recorder in self._recorders:
                recorder.skip_if_finished()
            for recorder in self._recorders:
                recorder.remove_finished_checkpoint()
        with _one_thread(self._placement):
            for engine, runs in self._begin().items():
                self._train(runs, engine)
        with self._surviving_the_store():
            for recorder, reason in self._broken.items():
                recorder.fail(reason)
        self._tick()
        unlogged = Outcome("unlogged", reason=self._store_error)
        return {recorder.spec: recorder.outcome or unlogged for recorder in self._recorders}

    def _begin(self) -> dict[Engine | None, list[Run]]:
        """Start or resume each job that was not skipped, and group the runs by their engine.

        Jobs share an engine only if they train on the very same rows. Boosted trees have none.
        """
        engines: dict[Dataset, Engine] = {}
        by_engine: dict[Engine | None, list[Run]] = defaultdict(list)
        for recorder in self._recorders:
            if recorder.outcome is None:
                try:
                    run = recorder.begin(partial(Run, recorder.spec.job, self._pack.data))
                    if not run.has_trees:
                        if run.data not in engines:
                            engines[run.data] = self._engine_for(run, recorder.spec)
                        run.move_to(engines[run.data])
                except Exception as error:  # a user's part may raise anything
                    explained = isinstance(error, FlDpError)
                    self._broken[recorder] = str(error) if explained else with_place(error)
                else:
                    self._runs[recorder] = run
                    by_engine[run.engine].append(run)
        return by_engine

    def _engine_for(self, run: Run, spec: JobSpec) -> Engine:
        """Make an engine for the run. The CPU's kernels for the pack's own rows are used again."""
        make = partial(make_engine, self._placement, run.data, run.architecture, self._pack.threads)
        if run.data is not self._pack.data or self._placement != _CPU_KERNELS:
            return make()
        key = spec.data_key, run.architecture, self._pack.threads
        engine = _last_engine.get(key) or make()
        _last_engine.clear()
        return _last_engine.setdefault(key, engine)

    def _train(self, runs: list[Run], engine: Engine | None) -> None:
        """Train the runs to their end, while another thread saves and logs them now and then."""
        with ThreadPoolExecutor(1) as background:
            pending: Future = background.submit(self._sync, self._snapshots(engine))
            synced = time.monotonic()
            for _ in rounds.train(runs, engine):
                self._tick()
                if time.monotonic() - synced > SYNC_SECONDS and pending.done():
                    pending.result()  # if a checkpoint cannot be written, training on is of no use
                    pending = background.submit(self._sync, self._snapshots(engine))
                    synced = time.monotonic()
        self._sync(self._snapshots(engine))

    def _snapshots(self, engine: Engine | None) -> list[_Snapshot]:
        """Take a snapshot of each of the engine's jobs that has no outcome yet.

        All their arrays come from the device in one copy.
        """
        on_device: dict[Recorder, dict[str, Any]] = {}
        scorer = None
        for recorder, run in self._runs.items():
            if recorder.outcome is not None or run.engine is not engine:
                continue
            on_device[recorder] = {"weights": run.state.weights, "memory": run.whole_memory}
            if run.ended and not run.failure:
                scorer = scorer or Scorer(run, engine)
                on_device[recorder]["models"] = list(run.models(run.state, run.rounds_done))
                on_device[recorder]["predictions"] = scorer.predictions(run)

        snapshots = []
        for recorder, arrays in fetch(on_device).items():
            run, final = self._runs[recorder], None
            state = replace(run.state, weights=arrays["weights"], memory=arrays["memory"])
            if "models" in arrays:
                final = Final(Models(*arrays["models"]), *arrays["predictions"])
            snapshots.append(_Snapshot(recorder, state, run.failure, final))
        return snapshots

    def _sync(self, snapshots: list[_Snapshot]) -> None:
        """Save every checkpoint, and only then log the rounds and store the jobs that ended."""
        for recorder, state, _, _ in snapshots:
            recorder.save(self._runs[recorder], state)
        with self._surviving_the_store():
            for recorder, state, failure, final in snapshots:
                recorder.log(state)
                if failure:
                    recorder.fail(failure)
                elif final:
                    recorder.finish(self._runs[recorder], final)

    @contextmanager
    def _surviving_the_store(self) -> Iterator[None]:
        """Note an error of the store in place of raising it, so that no training is lost."""
        try:
            yield
        except Exception as error:  # MLflow lets its drivers' own errors through
            self._store_error = cause(error)

    def _tick(self) -> None:
        """Report progress by making a file longer, which works under every launcher."""
        ticks = 0
        for recorder in self._recorders:
            run, spec = self._runs.get(recorder), recorder.spec
            done = run.rounds_done if run and not run.ended else spec.job.rounds
            ticks += spec.ticks * (done - self._rounds_reported.get(recorder, 0))
            self._rounds_reported[recorder] = done
        with suppress(OSError), self._pack.progress.open("ab") as file:
            file.write(b"." * ticks)
