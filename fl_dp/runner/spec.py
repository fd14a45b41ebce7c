"""What travels to a worker, and what comes back."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from fl_dp.data.dataset import Dataset
from fl_dp.engines.select import Placement, Request
from fl_dp.federated.job import Job
from fl_dp.tracking.origin import Origin
from fl_dp.tracking.store import Store


@dataclass(frozen=True, eq=False)
class JobSpec:
    """All that a worker needs to train one job and store its run, but for the data."""

    id: str
    name: str  # for the terminal
    short_name: str  # for its MLflow run
    job: Job
    data_key: str  # equal for specs whose datasets are equal
    settings: dict[str, Any]
    params: dict[str, str]
    method: str
    tags: dict[str, str]
    store: Store
    request: Request  # the engines and the device that may run it
    seconds: float = 0.0  # a rough guess, for one core
    model_digest: str = ""  # of a user's model, so that `load_model` can notice a change in it
    own_code: bool = False  # whether code of the user's takes part
    faults: tuple[str, ...] = ()  # what keeps its model from being released
    targets: dict[str, str] = field(default_factory=dict)  # the `_target_` of retargeted groups
    replaces: frozenset[str] = frozenset()  # finished runs that `rerun=true` sets aside
    ticks: int = 1  # by how much one of its rounds moves the progress bar
    origin: Origin = field(default_factory=Origin)  # the command and the user's files, for its run


@dataclass(frozen=True, eq=False)
class Pack:
    """Jobs on the same data, which one worker trains together."""

    specs: tuple[JobSpec, ...]
    data: Dataset
    progress: Path  # a file that gets a byte for each tick of the progress bar
    threads: int = 1
    placement: Placement | None = None  # None leaves the choice to the worker's machine


@dataclass(frozen=True)
class Outcome:
    """What became of a job. It is `unlogged` if the store or the disk failed it, and `killed` if
    its worker died."""

    status: Literal["finished", "skipped", "failed", "unlogged", "killed"]
    run_id: str = ""
    metrics: dict[str, float] = field(default_factory=dict)
    reason: str = ""
    warnings: tuple[str, ...] = ()

    @property
    def stopped(self) -> str:
        """The reason why the machine left the job without a result, or "" if it did not."""
        if self.status == "killed":
            return "its worker was killed, perhaps for lack of memory"
        if self.status == "unlogged":
            return f"it could not be stored: {self.reason}"
        return ""
