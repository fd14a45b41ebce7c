"""A SQLite store's address, and what fl_dp does to its file without MLflow.

MLflow cannot move a store, and takes seconds to be imported or to create its tables.
"""

import math
import os
import sqlite3
from collections import defaultdict
from contextlib import closing, suppress
from importlib.metadata import version
from pathlib import Path
from typing import TypeVar
from urllib.parse import unquote, urlparse
from urllib.request import url2pathname

from fl_dp.cache import keep, recall
from fl_dp.identity import digest
from fl_dp.tracking.runs import StoredRun, as_logged

SQLITE = "sqlite:///"
Key = TypeVar("Key")

_ESCAPES = str.maketrans({"%": "%25", "?": "%3F"})
_OF_EXPERIMENT = (
    "JOIN experiments USING (experiment_id) WHERE experiments.name = ? "
    "AND experiments.lifecycle_stage = 'active' AND runs.lifecycle_stage = 'active'"
)
_HAS_TAG = "run_uuid IN (SELECT run_uuid FROM tags WHERE key = ? AND value = ?)"
_VALUE = "CASE WHEN is_nan THEN NULL ELSE value END"  # of a metric
_HOPELESS = sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_CANTOPEN


def file_of(uri: str) -> Path:
    """Return the file that a SQLite URL names."""
    return Path(unquote(uri.removeprefix(SQLITE).partition("?")[0]))


def absolute(uri: str) -> str:
    """Return a SQLite URL with an absolute path, and with its options kept.

    People paste paths without escaping them, so a folder that exists is taken as it is spelt.
    """
    path = uri.removeprefix(SQLITE)
    folders = (path[: end + 1] for end, symbol in enumerate(path) if symbol == "/")
    existing = (folder for folder in folders if Path(folder).expanduser().is_dir())
    spelt = max(existing, key=len, default="")
    uri = SQLITE + spelt.translate(_ESCAPES) + path.removeprefix(spelt)
    _, mark, options = uri.partition("?")
    return SQLITE + str(file_of(uri).expanduser().resolve()).translate(_ESCAPES) + mark + options


def fault_of(file: Path) -> str:
    """Say why a file cannot be opened as a database. It is "" for a sound or a busy one."""
    try:
        with closing(sqlite3.connect(f"{file.as_uri()}?mode=ro", timeout=0, uri=True)) as link:
            link.execute("SELECT 1 FROM sqlite_master")
    except sqlite3.Error as error:
        if file.is_dir():
            return "it is a folder"
        if error.sqlite_errorcode in _HOPELESS:
            return str(error)
    return ""


def read_runs(file: Path, experiment: str) -> list[StoredRun] | None:
    """Read an experiment's runs as MLflow would, or return None if its tables are unfamiliar."""
    return _read(file, _OF_EXPERIMENT, experiment)


def read_runs_with(file: Path, experiment: str, tag: str, text: str) -> list[StoredRun] | None:
    """Read those of an experiment's runs that have this tag, as `read_runs` does."""
    return _read(file, f"{_OF_EXPERIMENT} AND {_HAS_TAG}", experiment, tag, text)


def read_tagged(file: Path, tag: str, text: str) -> list[StoredRun] | None:
    """Read the runs with this tag in any experiment, deleted or not, as `read_runs` does."""
    return _read(file, f"WHERE {_HAS_TAG}", tag, text)


def read_experiment(file: Path, name: str) -> tuple[str, dict[str, str]] | None:
    """Read an experiment's id and tags, or return None if it is missing, deleted or unreadable."""
    query = (
        "SELECT experiment_id, key, value FROM experiments LEFT JOIN experiment_tags "
        "USING (experiment_id) WHERE name = ? AND lifecycle_stage = 'active'"
    )
    with suppress(sqlite3.Error), _reading(file) as link:
        if rows := link.execute(query, [name]).fetchall():
            return str(rows[0][0]), {key: text for _, key, text in rows if key is not None}
    return None


def read_curve(file: Path, run_id: str, key: str) -> dict[int, float] | None:
    """Read a run's last value of a metric in each round, as `read_runs` reads the final ones."""
    query = (
        f"SELECT step, {_VALUE} FROM metrics WHERE run_uuid = ? AND key = ? "
        "ORDER BY timestamp, step, value"
    )
    with suppress(sqlite3.Error), _reading(file) as link:
        return _numbers(dict(link.execute(query, [run_id, key]).fetchall()))
    return None


def _reading(file: Path) -> closing[sqlite3.Connection]:
    """Open a store's file for reading only, until the end of a `with` block."""
    return closing(sqlite3.connect(f"{file.as_uri()}?mode=ro", uri=True))


def _read(file: Path, condition: str, *values: str) -> list[StoredRun] | None:
    try:
        with _reading(file) as link:
            link.execute("BEGIN")  # so that all the queries see the same runs

            def by_run(table: str, value: str = "value") -> dict[str, dict]:
                query = f"SELECT run_uuid, key, {value} FROM {table} JOIN runs USING (run_uuid)"
                entries: dict[str, dict] = defaultdict(dict)
                for run, key, entry in link.execute(f"{query} {condition}", values):
                    entries[run][key] = entry
                return entries

            params, tags = by_run("params"), by_run("tags")
            metrics = by_run("latest_metrics", _VALUE)
            query = f"SELECT run_uuid, runs.name, status FROM runs {condition}"
            runs = link.execute(f"{query} ORDER BY start_time DESC, run_uuid", values)
            return [
                StoredRun(run, name, status, params[run], tags[run], _numbers(metrics[run]))
                for run, name, status in runs
            ]
    except sqlite3.Error:
        return None


def relocate(file: Path) -> None:
    """Point a moved or copied store to the `mlartifacts` beside it. MLflow stores absolute paths.

    A run whose files are only at the old place goes on pointing there. A store that cannot be
    written is left as it is.
    """
    home = file.with_name("mlartifacts")
    ours = (
        "SELECT experiment_id FROM experiment_tags WHERE key = 'mlflow.experimentKind' "
        "OR key LIKE 'mlflow.fl_dp.%'"
    )
    with suppress(sqlite3.Error), closing(sqlite3.connect(file, timeout=60)) as link, link:
        query = "SELECT run_uuid, artifact_uri FROM runs WHERE artifact_uri LIKE ?"
        for run, old in link.execute(query, ["file:%/mlartifacts/%/artifacts"]).fetchall():
            new = home / run / "artifacts"
            if old == new.as_uri() or not old.endswith(f"/mlartifacts/{run}/artifacts"):
                continue
            if new.exists() or not os.path.exists(url2pathname(urlparse(old).path)):  # noqa: PTH110
                link.execute(
                    "UPDATE runs SET artifact_uri = ? WHERE run_uuid = ?", [new.as_uri(), run]
                )
        moved = (
            "artifact_location LIKE 'file:%/mlartifacts' AND artifact_location != :home "
            f"AND experiment_id IN ({ours})"
        )
        values = {"home": home.as_uri()}
        if link.execute(f"SELECT 1 FROM experiments WHERE {moved}", values).fetchall():
            link.execute(f"UPDATE experiments SET artifact_location = :home WHERE {moved}", values)


def _numbers(metrics: dict[Key, float | None]) -> dict[Key, float]:
    return {key: math.nan if value is None else as_logged(value) for key, value in metrics.items()}


def create_tables(file: Path) -> None:
    """Create an empty store. The first with each version of MLflow is cached, and then copied."""
    import mlflow

    name = f"empty-store-{digest(mlflow.__version__, version('sqlalchemy'))}"
    if empty := recall(name):
        file.write_bytes(empty)
        return
    from mlflow.store.db.utils import _initialize_tables
    from sqlalchemy import URL, create_engine, event

    engine = create_engine(URL.create("sqlite", database=str(file)))
    event.listen(engine, "connect", lambda link, _: link.execute("PRAGMA synchronous=OFF"))
    _initialize_tables(engine)
    engine.dispose()
    keep(name, file.read_bytes())
