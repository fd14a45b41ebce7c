"""Runs one pack: trains its jobs together, and saves and logs them in the background."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import NamedTuple

from filelock import FileLock, Timeout
from threadpoolctl import threadpool_limits

from fl_dp.arrays import fetch
from fl_dp.data.dataset import Dataset
from fl_dp.engines.lane import Engine
from fl_dp.engines.select import Placement, make_engine, placements
from fl_dp.errors import FlDpError
from fl_dp.federated import rounds
from fl_dp.federated.run import Models, Run
from fl_dp.federated.scoring import Scorer
from fl_dp.federated.server import State
from fl_dp.runner.artifacts import Final
from fl_dp.runner.recorder import Recorder
from fl_dp.runner.spec import JobSpec, Outcome, Pack
from fl_dp.tracking.store import cause

SYNC_SECONDS = 3.0
_KERNELS = Placement("lanes", "cpu")

_last_engine: dict[object, Engine] = {}  # successive packs mostly train on the same rows


def lock_of(spec: JobSpec) -> FileLock:
    """Held while a job runs. The system releases it if its holder is killed."""
    spec.store.state.mkdir(mode=0o700, parents=True, exist_ok=True)
    return FileLock(spec.store.state / f"{spec.id}.lock")


def run_pack(pack: Pack) -> list[Outcome]:
    """The outcome of each spec, in order. A job that another sweep is running is waited for."""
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
    """Threads that share busy cores are far slower than processes that each have one."""
    import_module("scipy.linalg")  # only loaded libraries can be limited
    if placement != _KERNELS:
        import_module("sklearn.ensemble" if placement.engine == "trees" else "torch")
    with threadpool_limits(1):
        yield


class _Snapshot(NamedTuple):
    """A copy on the host, which another thread can save while training goes on."""

    recorder: Recorder
    state: State
    failure: str
    final: Final | None


class _Session:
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
        self._ticked: dict[Recorder, int] = {}
        self._trouble = ""  # the store's last error

    def run(self) -> dict[JobSpec, Outcome]:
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
        unlogged = Outcome("unlogged", reason=self._trouble)
        return {recorder.spec: recorder.outcome or unlogged for recorder in self._recorders}

    def _begin(self) -> dict[Engine | None, list[Run]]:
        """Jobs share an engine only if they train on the very same rows."""
        engines: dict[Dataset, Engine] = {}
        sharing: dict[Engine | None, list[Run]] = defaultdict(list)
        for recorder in self._recorders:
            if recorder.outcome is None:
                try:
                    run = recorder.begin(partial(Run, recorder.spec.job, self._pack.data))
                    if not run.has_trees:
                        if run.data not in engines:
                            engines[run.data] = self._engine_for(run, recorder.spec)
                        run.move_to(engines[run.data])
                except Exception as error:  # a user's part may raise anything
                    known = isinstance(error, FlDpError)
                    self._broken[recorder] = str(error) if known else repr(error)
                else:
                    self._runs[recorder] = run
                    sharing[run.engine].append(run)
        return sharing

    def _engine_for(self, run: Run, spec: JobSpec) -> Engine:
        make = partial(make_engine, self._placement, run.data, run.architecture, self._pack.threads)
        if run.data is not self._pack.data or self._placement != _KERNELS:
            return make()
        key = spec.data_key, run.architecture, self._pack.threads
        engine = _last_engine.get(key) or make()
        _last_engine.clear()
        return _last_engine.setdefault(key, engine)

    def _train(self, runs: list[Run], engine: Engine | None) -> None:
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
        """Of each of the engine's jobs that is still open, in one copy from the device."""
        arrays, scorer = {}, None
        for recorder, run in self._runs.items():
            if recorder.outcome is None and run.engine is engine:
                arrays[recorder] = [run.state.weights, run.whole_memory]
                if run.ended and not run.failure:
                    models = list(run.models(run.state, run.rounds_done))
                    scorer = scorer or Scorer(run, engine)
                    arrays[recorder] += [models, *scorer.predictions(run)]
        return [
            _Snapshot(
                recorder,
                replace(self._runs[recorder].state, weights=weights, memory=memory),
                self._runs[recorder].failure,
                Final(Models(*final[0]), *final[1:]) if final else None,
            )
            for recorder, (weights, memory, *final) in fetch(arrays).items()
        ]

    def _sync(self, snapshots: list[_Snapshot]) -> None:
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
        try:
            yield
        except Exception as error:  # MLflow lets its drivers' own errors through
            self._trouble = cause(error)

    def _tick(self) -> None:
        """Progress is the length of a file, which works under every launcher."""
        ticks = 0
        for recorder in self._recorders:
            run, spec = self._runs.get(recorder), recorder.spec
            done = run.rounds_done if run and not run.ended else spec.job.rounds
            ticks += spec.ticks * (done - self._ticked.get(recorder, 0))
            self._ticked[recorder] = done
        with suppress(OSError), self._pack.progress.open("ab") as file:
            file.write(b"." * ticks)
