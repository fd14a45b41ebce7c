"""One MLflow experiment in one tracking store."""

import hashlib
import logging
import os
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, cached_property, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from filelock import FileLock

from fl_dp.errors import FlDpError, StoppedError, require, suggest
from fl_dp.tracking import sqlite
from fl_dp.tracking.clerk import by_clerk
from fl_dp.tracking.runs import FINGERPRINT_TAG, JOB_TAG, PARENT_TAG, StoredRun, as_logged
from fl_dp.tracking.sqlite import SQLITE, absolute, file_of

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run

LONGEST_NAME = 250  # of a run or an experiment, as PostgreSQL and MySQL allow

_PLAN_TAG = "mlflow.fl_dp.plan."  # the UI hides tags that start with "mlflow."
_PLANNED_PER_TAG = 16  # lines of at most 280 characters, in a tag of at most 5,000


def _require_database(uri: str) -> None:
    """Refuse a SQLite file that is no database, which MLflow would try to open for minutes."""
    file = file_of(uri)
    if uri.startswith(SQLITE) and file.exists() and (fault := sqlite.fault_of(file)):
        advice = "Name another file, or restore this one from a copy."
        raise FlDpError(f"tracking.uri={uri} cannot be used: {fault}. {advice}")


@cache
def _client(uri: str) -> "MlflowClient":
    _require_database(uri)
    from mlflow import MlflowClient
    from sqlalchemy import NullPool, create_engine

    # MLflow logs a traceback for each database error that it raises, and we report it in one line.
    logging.getLogger("mlflow.store.db.utils").setLevel(logging.CRITICAL)
    if uri.startswith(("postgresql", "mysql", "mssql")):
        # MLflow would retry in silence for minutes if the database is down.
        create_engine(uri, poolclass=NullPool).connect().close()
    return MlflowClient(uri)


@dataclass(frozen=True)
class Store:
    """An experiment in a tracking store. Neither need exist until `create` is called."""

    uri: str
    experiment: str
    home: Path  # holds the checkpoints, and the artifacts unless a server does

    @classmethod
    def at(cls, uri: str | None, experiment: str = "fl_dp") -> "Store":
        """Check an address. None stands for MLFLOW_TRACKING_URI, or else for ./mlflow.db."""
        uri = uri or os.environ.get("MLFLOW_TRACKING_URI") or f"{SQLITE}mlflow.db"
        advice = f"give an address, such as {SQLITE}mlflow.db or http://127.0.0.1:5000."
        require(":" in uri or uri == "databricks", "tracking.uri", uri, advice)
        advice = f"give at most {LONGEST_NAME} characters."
        require(len(experiment) <= LONGEST_NAME, "tracking.experiment", experiment, advice)
        if not uri.startswith(SQLITE):
            return cls(uri, experiment, Path.cwd())
        uri = absolute(uri)
        return cls(uri, experiment, file_of(uri).parent)

    @property
    def file(self) -> Path | None:
        """The file of a SQLite store, or None for any other kind."""
        return file_of(self.uri) if self.uri.startswith(SQLITE) else None

    @property
    def served(self) -> bool:
        """Whether the store is reached through a tracking server."""
        return self.uri.startswith(("http:", "https:", "databricks"))

    @property
    def shown(self) -> str:
        """The store's address without its password, for messages."""
        return hide_passwords(self.uri)

    @property
    def state(self) -> Path:
        """The folder of this experiment's checkpoints and locks."""
        name = f"{self.file.name if self.file else self.shown}\n{self.experiment}"
        return self.home / "multirun" / "state" / hashlib.sha256(name.encode()).hexdigest()[:12]

    @property
    def client(self) -> "MlflowClient":
        """MLflow's client for the store, of which each process has one."""
        return _client(self.uri)

    @contextmanager
    def reachable(self) -> Iterator[None]:
        """Turn any error in the block into one that names the store. A full disk is a stop."""
        try:
            yield
        except FlDpError:
            raise
        except Exception as error:  # MLflow lets its drivers' own errors through
            disk_failed = re.search("disk is full|disk I/O|No space left", str(error))
            kind = StoppedError if disk_failed else FlDpError
            raise kind(f"tracking.uri={self.shown} cannot be used: {cause(error)}") from error

    def create(self) -> "Store":
        """Make the store and the experiment if they are missing."""
        self._create()
        return self.open()

    @by_clerk
    def _create(self) -> None:
        with self.reachable():
            self.state.mkdir(mode=0o700, parents=True, exist_ok=True)
            with FileLock(self.state.parent / "creation.lock"):
                if self.file and not self.file.exists():
                    _create_sqlite(self.file)
                if self.client.get_experiment_by_name(self.experiment) is None:
                    artifacts = None if self.served else (self.home / "mlartifacts").as_uri()
                    # Tells the UI that this is about training runs, and not language models.
                    kind = {"mlflow.experimentKind": "custom_model_development"}
                    self.client.create_experiment(self.experiment, artifacts, kind)

    def require_file(self) -> None:
        """Refuse a SQLite store whose file is missing, or is no database."""
        if self.file and not self.file.exists():
            raise FlDpError(f"There is no store at {self.file}. Run a sweep, or set tracking.uri.")
        _require_database(self.uri)

    def follow_move(self) -> None:
        """Point a SQLite store that has been moved or copied to the artifacts beside it."""
        if self.file:
            sqlite.relocate(self.file)

    def open(self) -> "Store":
        """Check that the store and the experiment exist, and follow the store if it has moved."""
        self.require_file()
        self.follow_move()
        _ = self.experiment_id
        return self

    @cached_property
    def experiment_id(self) -> str:
        """MLflow's id of the experiment, which must exist and not be deleted."""
        if self.file and (experiment := sqlite.read_experiment(self.file, self.experiment)):
            return experiment[0]
        return self._find_experiment()

    def experiment_tags(self) -> dict[str, str]:
        """Return the tags of the experiment itself. SQLite is read without MLflow."""
        if self.file and (experiment := sqlite.read_experiment(self.file, self.experiment)):
            return experiment[1]
        return self.client.get_experiment(self.experiment_id).tags

    @by_clerk
    def _find_experiment(self) -> str:
        with self.reachable():
            experiment = self.client.get_experiment_by_name(self.experiment)
            if experiment is None:
                names = [entry.name for entry in self.client.search_experiments()]
                advice = suggest(self.experiment, names)
                raise FlDpError(f"{self.shown} has no experiment {self.experiment!r}. {advice}")
        if experiment.lifecycle_stage != "active":
            raise FlDpError(
                f"The experiment {self.experiment!r} was deleted. Restore it with `mlflow "
                "experiments restore`, or set another tracking.experiment."
            )
        return experiment.experiment_id

    @by_clerk
    def run(self, run_id: str) -> StoredRun:
        """Return the run with this id, in whichever of the store's experiments it is."""
        from mlflow import MlflowException

        with self.reachable():
            try:
                return _stored(self.client.get_run(run_id))
            except MlflowException as error:
                if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                    raise
        raise FlDpError(f"{self.shown} has no run {run_id!r}.")

    @by_clerk
    def runs(self, query: str = "") -> list[StoredRun]:
        """Return the experiment's runs that match MLflow's `query`, newest first."""
        search = partial(self.client.search_runs, [self.experiment_id], query)
        return [_stored(run) for run in _every_page(search)]

    def runs_of(self, job: str) -> list[StoredRun]:
        """Return the runs of the job with this id, newest first."""
        if self.file:
            runs = sqlite.read_runs_with(self.file, self.experiment, JOB_TAG, job)
            if runs is not None:
                return runs
        return self.runs(f"tags.`{JOB_TAG}` = '{job}'")

    def runs_so_far(self) -> list[StoredRun]:
        """Return all the runs of a store that may not exist yet. SQLite is read without MLflow."""
        if self.file and not self.file.exists():
            return []
        if self.file and (runs := sqlite.read_runs(self.file, self.experiment)) is not None:
            return runs
        with self.reachable():
            return self.create().runs()

    def readers_of(self, fingerprint: str) -> list[StoredRun]:
        """Return every run on a table, in any experiment and deleted or not, newest first."""
        return self.tagged(FINGERPRINT_TAG, fingerprint)

    def tagged(self, tag: str, text: str) -> list[StoredRun]:
        """Return every run with this tag, in any experiment and deleted or not, newest first."""
        if self.file and not self.file.exists():
            return []
        if self.file and (runs := sqlite.read_tagged(self.file, tag, text)) is not None:
            return runs
        from mlflow.entities import ViewType

        with self.reachable():
            experiments = _every_page(partial(self.client.search_experiments, ViewType.ALL))
            ids = [experiment.experiment_id for experiment in experiments]
            search = partial(self.client.search_runs, ids, f"tags.`{tag}` = '{text}'", ViewType.ALL)
            return [_stored(run) for run in _every_page(search)]

    def curve(self, run_id: str, key: str) -> dict[int, float]:
        """Return a run's value of a metric in each round, by the round's number."""
        if self.file and (curve := sqlite.read_curve(self.file, run_id, key)) is not None:
            return curve
        return {p.step: as_logged(p.value) for p in self.client.get_metric_history(run_id, key)}

    @by_clerk
    def mark_killed(self, run_id: str) -> None:
        """End a run that is still marked as running."""
        if self.run(run_id).status == "RUNNING":
            self.client.set_terminated(run_id, "KILLED")

    @by_clerk
    def set_tags(self, run_id: str, tags: dict[str, str]) -> None:
        """Add these tags to a run, or overwrite those that it has."""
        for key, text in tags.items():
            self.client.set_tag(run_id, key, text)

    @by_clerk
    def nest(self, parents: dict[str, str]) -> None:
        """Fold runs under their parents in MLflow's UI. `parents` maps an id to its parent's."""
        for run in self.runs_so_far():
            if run.id in parents and run.tags.get(PARENT_TAG) != parents[run.id]:
                self.client.set_tag(run.id, PARENT_TAG, parents[run.id])

    def planned(self) -> dict[str, str]:
        """Return the name of every job that a sweep set out to run here, by its id."""
        tags = self.experiment_tags()
        plans = [text for key, text in tags.items() if key.startswith(_PLAN_TAG)]
        return dict(line.split(" ", 1) for plan in plans for line in plan.split("\n"))

    @by_clerk
    def add_to_plan(self, jobs: Sequence[tuple[str, str]]) -> None:
        """Note jobs, each as its id and its name, so that a report can tell which are missing."""
        planned = self.planned()
        lines = [
            f"{job} {' '.join(name.split())[:LONGEST_NAME]}"
            for job, name in jobs
            if job not in planned
        ]
        for first in range(0, len(lines), _PLANNED_PER_TAG):
            text = "\n".join(lines[first : first + _PLANNED_PER_TAG])
            key = _PLAN_TAG + hashlib.sha256(text.encode()).hexdigest()[:12]
            self.client.set_experiment_tag(self.experiment_id, key, text)

    @by_clerk
    def _servers_folder(self, run_id: str, address: str = "") -> Path | None:
        """Find a run's artifacts if `mlflow server` made this SQLite store, or return None."""
        if not self.file:
            return None
        with self.reachable():
            address = address or self.client.get_run(run_id).info.artifact_uri
        scheme, _, place = address.partition(":/")
        return self.home / "mlartifacts" / place if scheme == "mlflow-artifacts" else None

    @by_clerk
    def keep(self, run_id: str, files: Path, address: str = "") -> None:
        """Add a folder's content to a run's artifacts.

        A caller that knows their `address` spares the store a read of the whole run.
        """
        if folder := self._servers_folder(run_id, address):
            shutil.copytree(files, folder, dirs_exist_ok=True)
        else:
            self.client.log_artifacts(run_id, str(files))

    @by_clerk
    def clear(self, run_id: str) -> None:
        """Delete a run's artifacts."""
        from mlflow.artifacts import get_artifact_repository

        if folder := self._servers_folder(run_id):
            shutil.rmtree(folder, ignore_errors=True)
        else:
            place = self.client.get_run(run_id).info.artifact_uri
            get_artifact_repository(place, tracking_uri=self.uri).delete_artifacts()

    def has_artifact(self, run_id: str, name: str) -> bool:
        """Tell whether a run's artifacts have this file or folder at their top."""
        beside = self.home / "mlartifacts" / run_id / "artifacts"
        folder = beside if self.file and beside.exists() else self._servers_folder(run_id)
        if folder:
            return (folder / name).exists()
        with self.reachable():
            return any(entry.path == name for entry in self.client.list_artifacts(run_id))

    @contextmanager
    def artifact(self, run_id: str, name: str) -> Iterator[Path]:
        """Yield a local path of a run's artifact, which is downloaded for the block if need be.

        A SQLite store may have been moved with its artifacts, so those beside it are tried first.
        """
        beside = self.home / "mlartifacts" / run_id / "artifacts" / name
        if self.file and beside.exists():
            yield beside
            return
        if (served := self._servers_folder(run_id)) and (served / name).exists():
            yield served / name
            return
        with TemporaryDirectory() as folder:
            with self.reachable():
                path = self.client.download_artifacts(run_id, name, folder)
            yield Path(path)


def _every_page(search: Callable) -> Iterator:
    page = search()
    yield from page
    while page.token:
        page = search(page_token=page.token)
        yield from page


def _stored(run: "Run") -> StoredRun:
    info, data = run.info, run.data
    metrics = {key: as_logged(value) for key, value in data.metrics.items()}
    return StoredRun(info.run_id, info.run_name, info.status, data.params, data.tags, metrics)


def _create_sqlite(file: Path) -> None:
    """Create a store in a draft folder first, since an interrupted creation would never open."""
    with workbench(file.with_name(f"{file.name}.draft")) as folder:
        sqlite.create_tables(folder / file.name)
        (folder / file.name).rename(file)


@contextmanager
def workbench(folder: Path) -> Iterator[Path]:
    """Yield `folder` empty, and remove it afterwards. The caller holds a lock.

    The folder's name is fixed, so the next try clears whatever a killed one has left.
    """
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def hide_passwords(text: str) -> str:
    """Replace the password of every URL in the text by asterisks."""
    return re.sub(r"(://[^:/@\s]*):\S*@", r"\1:***@", text)


def cause(error: BaseException) -> str:
    """Return the first line of an error's message, cut short and without passwords."""
    return hide_passwords((str(error).strip() or repr(error)).splitlines()[0])[:300]
