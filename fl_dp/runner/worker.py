"""Runs packs: trains each one's jobs together, and saves and logs them in the background."""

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
    """Run a pack's jobs, and return their outcomes in order."""
    return run_packs([pack])[0]


def run_packs(packs: Sequence[Pack]) -> list[list[Outcome]]:
    """Run packs in turn, and return each one's outcomes. One is stored while the next trains.

    A job that another sweep is running is waited for, after all the others have run.
    """
    outcomes: dict[JobSpec, Outcome] = {}
    # The locks are let go, and the threads' limit lifted, only after the last sync.
    with _one_thread(packs), ExitStack() as locks, ThreadPoolExecutor(1) as background:
        sessions: list[_Session] = []
        for pack in packs:
            sessions.append(_Session(pack, locks.enter_context(ExitStack()), background))
            sessions[-1].train(wait=False)
            if len(sessions) > 1:
                outcomes |= sessions.pop(0).end()
        for session in sessions:
            outcomes |= session.end()
        for pack in packs:
            for spec in pack.specs:
                if spec not in outcomes:
                    session = _Session(replace(pack, specs=(spec,)), locks, background)
                    session.train(wait=True)
                    outcomes |= session.end()
    return [[outcomes[spec] for spec in pack.specs] for pack in packs]


def _placement_of(pack: Pack) -> Placement:
    return pack.placement or placements(pack.specs[0].request)[0]


@contextmanager
def _one_thread(packs: Sequence[Pack]) -> Iterator[None]:
    """Limit the numerical libraries to one thread, since other workers keep the cores busy."""
    import_module("scipy.linalg")  # only loaded libraries can be limited
    for placement in set(map(_placement_of, packs)) - {_CPU_KERNELS}:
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
    """Runs those jobs of a pack whose locks it can get, and holds the locks until its `end`."""

    def __init__(self, pack: Pack, locks: ExitStack, background: ThreadPoolExecutor) -> None:
        self._pack, self._locks, self._background = pack, locks, background
        self._placement = _placement_of(pack)
        self._recorders: list[Recorder] = []
        self._runs: dict[Recorder, Run] = {}
        self._broken: dict[Recorder, str] = {}  # jobs that could not start, with the reason
        self._last_syncs: dict[Engine | None, Future] = {}
        self._rounds_reported: dict[Recorder, int] = {}  # to the progress bar
        self._store_error = ""  # the last one
        self._disk_error = ""

    def train(self, wait: bool) -> None:
        """Skip the finished jobs and train the others. With `wait`, it waits for their locks."""
        tags = {
            "device": self._placement.device.partition(":")[0],
            "engine": self._placement.setting,
        }
        with self._stopping_for_the_disk():
            for spec in self._pack.specs:
                with suppress(Timeout):
                    self._locks.enter_context(lock_of(spec).acquire(blocking=wait))
                    self._recorders.append(Recorder(spec, tags))
            with self._surviving_the_store():
                for recorder in self._recorders:
                    recorder.skip_if_finished()
                for recorder in self._recorders:
                    recorder.remove_finished_checkpoint()
            for engine, runs in self._begin().items():
                self._train(runs, engine)

    def end(self) -> dict[JobSpec, Outcome]:
        """Wait until the jobs are stored, let go of their locks, and return their outcomes."""
        for sync in self._last_syncs.values():
            with self._stopping_for_the_disk():
                sync.result()
        with self._surviving_the_store():
            for recorder, reason in self._broken.items():
                recorder.fail(reason)
        self._locks.close()
        self._tick()
        unlogged = Outcome("unlogged", reason=self._disk_error or self._store_error)
        outcomes = {recorder.spec: recorder.outcome or unlogged for recorder in self._recorders}
        if self._disk_error:  # which may have come before some jobs were locked
            return dict.fromkeys(self._pack.specs, unlogged) | outcomes
        return outcomes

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
        pending = self._sync_soon(engine)
        synced = time.monotonic()
        for _ in rounds.train(runs, engine):
            self._tick()
            if time.monotonic() - synced > SYNC_SECONDS and pending.done():
                pending.result()  # if a checkpoint cannot be written, training on is of no use
                pending = self._sync_soon(engine)
                synced = time.monotonic()
        self._sync_soon(engine)

    def _sync_soon(self, engine: Engine | None) -> Future:
        """Have the background thread save and log the engine's jobs as they are now."""
        self._last_syncs[engine] = self._background.submit(self._sync, self._snapshots(engine))
        return self._last_syncs[engine]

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
        # The sync before this one may have stored a job since its snapshot was taken.
        snapshots = [snapshot for snapshot in snapshots if snapshot.recorder.outcome is None]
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

    @contextmanager
    def _stopping_for_the_disk(self) -> Iterator[None]:
        """Note an error of the disk in place of raising it, so that the sweep can report it."""
        try:
            yield
        except OSError as error:
            self._disk_error = cause(error)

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
