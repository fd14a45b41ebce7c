"""One MLflow experiment in one tracking store."""

import hashlib
import logging
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, cached_property, partial
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from filelock import FileLock

from fl_dp.errors import FlDpError, StoppedError, require, suggest
from fl_dp.tracking import sqlite
from fl_dp.tracking.address import SQLITE, absolute, file_of
from fl_dp.tracking.runs import FINGERPRINT_TAG, JOB_TAG, StoredRun, as_logged

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run

LONGEST_NAME = 250  # of a run or an experiment, as PostgreSQL and MySQL allow

_PARENT_TAG = "mlflow.parentRunId"
_PLAN_TAG = "mlflow.fl_dp.plan."  # the UI hides tags that start with "mlflow."
_PLANNED_PER_TAG = 16  # lines of at most 280 characters, in a tag of at most 5,000


def import_client() -> None:
    """It takes seconds, which a new worker can spend while it waits."""
    import_module("mlflow.store.tracking.sqlalchemy_store")


def _require_database(uri: str) -> None:
    """MLflow would retry for minutes to open a file that is none."""
    file = file_of(uri)
    if uri.startswith(SQLITE) and file.exists() and (fault := sqlite.fault_of(file)):
        advice = "Name another file, or restore this one from a copy."
        raise FlDpError(f"tracking.uri={uri} cannot be used: {fault}. {advice}")


@cache
def _client(uri: str) -> "MlflowClient":
    _require_database(uri)
    from mlflow import MlflowClient
    from sqlalchemy import NullPool, create_engine

    # It logs a traceback for each database error that it then raises, and that we put in one line.
    logging.getLogger("mlflow.store.db.utils").setLevel(logging.CRITICAL)
    if uri.startswith(("postgresql", "mysql", "mssql")):
        # MLflow would retry in silence for minutes if the database is down.
        create_engine(uri, poolclass=NullPool).connect().close()
    return MlflowClient(uri)


@dataclass(frozen=True)
class Store:
    uri: str
    experiment: str
    home: Path  # holds the checkpoints, and the artifacts unless a server does

    @classmethod
    def at(cls, uri: str | None, experiment: str = "fl_dp") -> "Store":
        uri = uri or os.environ.get("MLFLOW_TRACKING_URI") or f"{SQLITE}mlflow.db"
        advice = f"give an address, such as {SQLITE}mlflow.db or http://127.0.0.1:5000."
        require(":" in uri or uri == "databricks", "tracking.uri", uri, advice)
        advice = f"give at most {LONGEST_NAME} characters."
        require(len(experiment) <= LONGEST_NAME, "tracking.experiment", experiment, advice)
        if not uri.startswith(SQLITE):
            return cls(uri, experiment, Path.cwd())
        return cls(uri := absolute(uri), experiment, file_of(uri).parent)

    @property
    def file(self) -> Path | None:
        return file_of(self.uri) if self.uri.startswith(SQLITE) else None

    @property
    def served(self) -> bool:
        return self.uri.startswith(("http:", "https:", "databricks"))

    @property
    def shown(self) -> str:
        return hide_passwords(self.uri)

    @property
    def state(self) -> Path:
        """The folder of this experiment's checkpoints and locks."""
        name = f"{self.file.name if self.file else self.shown}\n{self.experiment}"
        return self.home / "multirun" / "state" / hashlib.sha256(name.encode()).hexdigest()[:12]

    @property
    def client(self) -> "MlflowClient":
        return _client(self.uri)

    @contextmanager
    def reachable(self) -> Iterator[None]:
        try:
            yield
        except FlDpError:
            raise
        except Exception as error:  # MLflow lets its drivers' own errors through
            kind = (
                StoppedError
                if re.search("disk is full|disk I/O|No space left", str(error))
                else FlDpError
            )
            raise kind(f"tracking.uri={self.shown} cannot be used: {cause(error)}") from error

    def create(self) -> "Store":
        """Make the store and the experiment if they are missing."""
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
        return self.open()

    def require_file(self) -> None:
        if self.file and not self.file.exists():
            raise FlDpError(f"There is no store at {self.file}. Run a sweep, or set tracking.uri.")
        _require_database(self.uri)

    def follow_move(self) -> None:
        if self.file:
            sqlite.relocate(self.file)

    def open(self) -> "Store":
        self.require_file()
        self.follow_move()
        _ = self.experiment_id
        return self

    @cached_property
    def experiment_id(self) -> str:
        with self.reachable():
            found = self.client.get_experiment_by_name(self.experiment)
            if found is None:
                known = [entry.name for entry in self.client.search_experiments()]
                advice = suggest(self.experiment, known)
                raise FlDpError(f"{self.shown} has no experiment {self.experiment!r}. {advice}")
        if found.lifecycle_stage != "active":
            raise FlDpError(
                f"The experiment {self.experiment!r} was deleted. Restore it with `mlflow "
                "experiments restore`, or set another tracking.experiment."
            )
        return found.experiment_id

    def run(self, run_id: str) -> StoredRun:
        from mlflow import MlflowException

        with self.reachable():
            try:
                return _stored(self.client.get_run(run_id))
            except MlflowException as error:
                if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                    raise
        raise FlDpError(f"{self.shown} has no run {run_id!r}.")

    def runs(self, query: str = "") -> list[StoredRun]:
        """The runs that are not deleted, newest first."""
        search = partial(self.client.search_runs, [self.experiment_id], query)
        return [_stored(run) for run in _every_page(search)]

    def runs_of(self, job: str) -> list[StoredRun]:
        return self.runs(f"tags.`{JOB_TAG}` = '{job}'")

    def runs_so_far(self) -> list[StoredRun]:
        """Like `runs`, for a store that may not exist yet. SQLite is read without MLflow."""
        if self.file and not self.file.exists():
            return []
        if self.file and (found := sqlite.read_runs(self.file, self.experiment)) is not None:
            return found
        with self.reachable():
            return self.create().runs()

    def readers_of(self, fingerprint: str) -> list[StoredRun]:
        """Every run on a table, in any experiment and deleted or not, newest first."""
        return self.tagged(FINGERPRINT_TAG, fingerprint)

    def tagged(self, tag: str, text: str) -> list[StoredRun]:
        """Every run with this tag, in any experiment and deleted or not, newest first."""
        if self.file and not self.file.exists():
            return []
        if self.file and (found := sqlite.read_tagged(self.file, tag, text)) is not None:
            return found
        from mlflow.entities import ViewType

        with self.reachable():
            experiments = _every_page(partial(self.client.search_experiments, ViewType.ALL))
            ids = [each.experiment_id for each in experiments]
            search = partial(self.client.search_runs, ids, f"tags.`{tag}` = '{text}'", ViewType.ALL)
            return [_stored(run) for run in _every_page(search)]

    def curve(self, run_id: str, key: str) -> dict[int, float]:
        """A metric's value in each round."""
        return {p.step: as_logged(p.value) for p in self.client.get_metric_history(run_id, key)}

    def mark_killed(self, run_id: str) -> None:
        """End a run that is still marked as running."""
        if self.run(run_id).status == "RUNNING":
            self.client.set_terminated(run_id, "KILLED")

    def set_tags(self, run_id: str, tags: dict[str, str]) -> None:
        for key, text in tags.items():
            self.client.set_tag(run_id, key, text)

    def nest(self, parents: dict[str, str]) -> None:
        """Fold each of these runs under its parent in MLflow's UI, unless it is there already."""
        for run in self.runs_so_far():
            if run.id in parents and run.tags.get(_PARENT_TAG) != parents[run.id]:
                self.client.set_tag(run.id, _PARENT_TAG, parents[run.id])

    def planned(self) -> dict[str, str]:
        """The name of every job that a sweep set out to run here, by its id."""
        tags = self.client.get_experiment(self.experiment_id).tags
        plans = [text for key, text in tags.items() if key.startswith(_PLAN_TAG)]
        return dict(line.split(" ", 1) for plan in plans for line in plan.split("\n"))

    def add_to_plan(self, jobs: Iterable[tuple[str, str]]) -> None:
        known = self.planned()
        lines = [
            f"{job} {' '.join(name.split())[:LONGEST_NAME]}"
            for job, name in jobs
            if job not in known
        ]
        for first in range(0, len(lines), _PLANNED_PER_TAG):
            text = "\n".join(lines[first : first + _PLANNED_PER_TAG])
            key = _PLAN_TAG + hashlib.sha256(text.encode()).hexdigest()[:12]
            self.client.set_experiment_tag(self.experiment_id, key, text)

    def _servers_folder(self, run_id: str) -> Path | None:
        """A run's artifacts, in a SQLite store that `mlflow server` made and no longer serves."""
        if not self.file:
            return None
        with self.reachable():
            scheme, _, place = self.client.get_run(run_id).info.artifact_uri.partition(":/")
        return self.home / "mlartifacts" / place if scheme == "mlflow-artifacts" else None

    def keep(self, run_id: str, files: Path) -> None:
        """Add a folder's content to a run's artifacts."""
        if folder := self._servers_folder(run_id):
            shutil.copytree(files, folder, dirs_exist_ok=True)
        else:
            self.client.log_artifacts(run_id, str(files))

    def clear(self, run_id: str) -> None:
        """Delete a run's artifacts."""
        from mlflow.artifacts import get_artifact_repository

        if folder := self._servers_folder(run_id):
            shutil.rmtree(folder, ignore_errors=True)
        else:
            place = self.client.get_run(run_id).info.artifact_uri
            get_artifact_repository(place, tracking_uri=self.uri).delete_artifacts()

    @contextmanager
    def artifact(self, run_id: str, name: str) -> Iterator[Path]:
        """A local copy. A SQLite store may have been moved, together with its artifacts."""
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
    """Under another name first, since an interrupted creation leaves a store that never opens."""
    with workbench(file.with_name(f"{file.name}.draft")) as folder:
        sqlite.create_tables(folder / file.name)
        (folder / file.name).rename(file)


@contextmanager
def workbench(folder: Path) -> Iterator[Path]:
    """An empty folder, for the holder of a lock. Its name is fixed, so a killed try leaves nothing
    that the next does not clear."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def hide_passwords(text: str) -> str:
    return re.sub(r"(://[^:/@\s]*):\S*@", r"\1:***@", text)


def cause(error: BaseException) -> str:
    """One line of an error."""
    return hide_passwords((str(error).strip() or repr(error)).splitlines()[0])[:300]
