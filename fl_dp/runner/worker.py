"""Runs one pack: trains its jobs together, and saves and logs them in the background."""

import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from importlib import import_module

from filelock import FileLock, Timeout
from threadpoolctl import threadpool_limits

from fl_dp.engines.lane import Engine
from fl_dp.engines.select import device_of, engine_of, make_engine
from fl_dp.errors import FlDpError
from fl_dp.federated import rounds
from fl_dp.federated.run import Federation
from fl_dp.runner.checkpoint import Checkpoint
from fl_dp.runner.recorder import Recorder
from fl_dp.runner.task import Outcome, Pack, Task
from fl_dp.tracking.store import cause

SYNC_SECONDS = 3.0

_last_engine: dict[object, Engine] = {}  # successive packs mostly train on the same rows


def lock_of(task: Task) -> FileLock:
    """Held while a job runs. The system releases it if its holder is killed."""
    task.store.state.mkdir(mode=0o700, parents=True, exist_ok=True)
    return FileLock(task.store.state / f"{task.id}.lock")


def run_pack(pack: Pack) -> list[Outcome]:
    """The outcome of each task, in order. A job that another sweep is running is waited for."""
    outcomes: dict[Task, Outcome] = {}
    try:
        with ExitStack() as held:
            free = []
            for task in pack.tasks:
                with suppress(Timeout):
                    held.enter_context(lock_of(task).acquire(blocking=False))
                    free.append(task)
            outcomes |= _Session(pack, free).run()
        for task in pack.tasks:
            if task not in outcomes:
                with lock_of(task):
                    outcomes |= _Session(pack, [task]).run()
    except OSError as error:
        stopped = Outcome("unlogged", reason=cause(error))
        return [outcomes.get(task, stopped) for task in pack.tasks]
    return [outcomes[task] for task in pack.tasks]


@contextmanager
def _one_thread(uses_torch: bool) -> Iterator[None]:
    """Threads that share busy cores are far slower than processes that each have one."""
    if uses_torch and "torch" not in sys.modules:
        import_module("torch")  # only loaded libraries can be limited
    with threadpool_limits(1):
        yield


class _Session:
    def __init__(self, pack: Pack, tasks: Sequence[Task]) -> None:
        self._pack, job = pack, pack.tasks[0].job
        self._device, self._engine_name = pack.device or device_of(job), engine_of(job)
        tags = {"device": self._device.partition(":")[0], "engine": self._engine_name}
        self._recorders = [Recorder(task, tags) for task in tasks]
        self._federations: dict[Recorder, Federation] = {}
        self._broken: dict[Recorder, str] = {}  # jobs that could not start, with the reason
        self._ticked: dict[Recorder, int] = {}
        self._trouble = ""  # the store's last error

    def run(self) -> dict[Task, Outcome]:
        with self._surviving_the_store():
            for recorder in self._recorders:
                recorder.skip_if_finished()
        with _one_thread(self._engine_name == "opacus" or self._device != "cpu"):
            if engine := self._begin():
                self._train(engine)
        with self._surviving_the_store():
            for recorder, reason in self._broken.items():
                recorder.fail(reason)
        self._tick()
        unlogged = Outcome("unlogged", reason=self._trouble)
        return {recorder.task: recorder.outcome or unlogged for recorder in self._recorders}

    def _begin(self) -> Engine | None:
        engine = None
        for recorder in self._recorders:
            if recorder.outcome is None:
                try:
                    federation = recorder.begin(self._pack.data)
                    engine = engine or self._engine_for(federation, recorder.task)
                    self._federations[recorder] = federation
                except Exception as error:
                    known = isinstance(error, FlDpError)
                    self._broken[recorder] = str(error) if known else repr(error)
        return engine

    def _engine_for(self, federation: Federation, task: Task) -> Engine:
        if task.job.changes_rows or self._engine_name == "opacus" or self._device != "cpu":
            return make_engine(federation, self._device)
        key = task.data_key, federation.architecture
        engine = _last_engine.get(key) or make_engine(federation, self._device)
        _last_engine.clear()
        return _last_engine.setdefault(key, engine)

    def _train(self, engine: Engine) -> None:
        with ThreadPoolExecutor(1) as background:
            pending: Future = background.submit(self._sync, self._snapshots(engine))
            synced = time.monotonic()
            for _ in rounds.train(list(self._federations.values()), engine):
                self._tick()
                if time.monotonic() - synced > SYNC_SECONDS and pending.done():
                    pending.result()  # if a checkpoint cannot be written, training on is of no use
                    pending = background.submit(self._sync, self._snapshots(engine))
                    synced = time.monotonic()
        self._sync(self._snapshots(engine))

    def _snapshots(self, engine: Engine) -> list[tuple[Recorder, Checkpoint, bool]]:
        """For each job that is still open, its state and whether it has ended."""
        snapshots = []
        for recorder, federation in self._federations.items():
            if recorder.outcome is None:
                if federation.ended and not federation.failure:
                    recorder.predictions = engine.predict(federation.state.weights, held_out=True)
                snapshots.append((recorder, recorder.snapshot(federation), federation.ended))
        return snapshots

    def _sync(self, snapshots: list[tuple[Recorder, Checkpoint, bool]]) -> None:
        for recorder, snapshot, _ in snapshots:
            recorder.save(snapshot)
        with self._surviving_the_store():
            for recorder, snapshot, ended in snapshots:
                federation = self._federations[recorder]
                recorder.log(snapshot.state)
                if ended and federation.failure:
                    recorder.fail(federation.failure)
                elif ended:
                    recorder.finish(federation)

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
            federation, task = self._federations.get(recorder), recorder.task
            done = (
                federation.rounds_done if federation and not federation.ended else task.job.rounds
            )
            ticks += task.ticks * (done - self._ticked.get(recorder, 0))
            self._ticked[recorder] = done
        with suppress(OSError), self._pack.progress.open("ab") as file:
            file.write(b"." * ticks)
