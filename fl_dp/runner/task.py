"""What travels to a worker, and what comes back."""

import hashlib
import inspect
import json
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import cloudpickle

from fl_dp.data.dataset import Dataset
from fl_dp.runner.store import Store
from fl_dp.training.job import Job


@dataclass(frozen=True, eq=False)
class Task:
    id: str
    name: str
    job: Job
    data_key: str  # equal for tasks whose datasets are equal
    settings: dict[str, Any]
    params: dict[str, str]
    tags: dict[str, str]
    store: Store
    replaces: frozenset[str] = frozenset()  # finished runs that `rerun=true` sets aside
    ticks: int = 1  # by how much one of its rounds moves the progress bar


@dataclass(frozen=True, eq=False)
class Pack:
    tasks: tuple[Task, ...]
    data: Dataset
    progress: Path
    device: str | None = None  # None leaves the choice to the worker's machine


@dataclass(frozen=True)
class Outcome:
    """`unlogged` means that the store or the disk failed, and not the job."""

    status: Literal["finished", "skipped", "failed", "unlogged"]
    run_id: str = ""
    metrics: dict[str, float] = field(default_factory=dict)
    reason: str = ""
    warning: str = ""


def job_id(params: dict[str, str], fingerprint: str, code: str) -> str:
    """The same for two jobs exactly when one's run can stand for the other's."""
    identity = json.dumps([params, fingerprint, code], sort_keys=True)
    return hashlib.sha256(identity.encode()).hexdigest()[:20]


def own_code(*parts: object) -> str:
    """A digest of the user's code among these classes and functions; empty if there is none."""
    sources = [_source(part) for part in parts if not part.__module__.startswith("fl_dp.")]
    return hashlib.sha256(b"".join(sources)).hexdigest()[:16] if sources else ""


def _source(part: Any) -> bytes:
    # A script also holds its sweep, and editing that must not rerun the jobs that it already has.
    whole = part if part.__module__ == "__main__" else sys.modules.get(part.__module__, part)
    try:
        return inspect.getsource(whole).encode()
    except (OSError, TypeError):  # a notebook keeps no source for a class
        return cloudpickle.dumps(part)
