"""Keeps one job's checkpoint and its MLflow run. A round is always saved before it is logged."""

import copy
import secrets
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from fl_dp.data.dataset import Dataset
from fl_dp.federated.run import Federation, State
from fl_dp.runner.artifacts import write_artifacts
from fl_dp.runner.checkpoint import Checkpoint
from fl_dp.runner.task import Outcome, Task
from fl_dp.tracking.keys import metric_key
from fl_dp.tracking.store import workbench

if TYPE_CHECKING:
    from mlflow.entities import Run

_ATTEMPT_TAG = "job.attempt"
FAILURE_TAG = "job.failure"


def finished(run: "Run") -> bool:
    return run.info.status == "FINISHED"


class Recorder:
    """The caller holds the job's lock, so any other unfinished run of the job is a dead one."""

    def __init__(self, task: Task, tags: dict[str, str]) -> None:
        self.task, self._tags = task, task.tags | tags
        self.outcome: Outcome | None = None
        self.predictions: np.ndarray | None = None  # of the final model
        self._path = task.store.state / f"{task.id}.npz"
        self._attempt, self._run_id, self._logged = secrets.token_hex(8), "", 0

    def skip_if_finished(self) -> None:
        runs = self.task.store.runs_of(self.task.id)
        if done := [r for r in runs if finished(r) and r.info.run_id not in self.task.replaces]:
            self._retire([run for run in runs if run is not done[0]])
            self._path.unlink(missing_ok=True)
            self.outcome = Outcome("skipped", done[0].info.run_id, done[0].data.metrics)

    def begin(self, data: Dataset) -> Federation:
        """From the checkpoint, if there is one and its rounds had the noise that is now planned."""
        if saved := Checkpoint.load(self._path):
            federation = Federation(self.task.job, data, saved.state)
            if np.allclose(saved.noise, _noise(federation), rtol=1e-9, atol=0):
                self._attempt = saved.attempt
                return federation
        return Federation(self.task.job, data)

    def snapshot(self, federation: Federation) -> Checkpoint:
        """A copy that another thread can save while training goes on."""
        state = federation.state
        frozen = replace(state, history=list(state.history), times=list(state.times))
        frozen.memory = copy.deepcopy(state.memory)
        return Checkpoint(self._attempt, _noise(federation), frozen)

    def save(self, snapshot: Checkpoint) -> None:
        snapshot.save(self._path)

    def log(self, state: State) -> None:
        """Logging a round again is harmless: MLflow drops a point that it already has."""
        from mlflow.entities import Metric

        if not self._run_id:
            self._open_run()
        points = [
            Metric(metric_key(name), value, state.times[index], index + 1)
            for index in range(self._logged, len(state.history))
            for name, value in state.history[index].items()
        ]
        if points:
            self.task.store.client.log_batch(self._run_id, metrics=points)
        self._logged = len(state.history)

    def _open_run(self) -> None:
        from mlflow.entities import Param

        store, client = self.task.store, self.task.store.client
        runs = [run for run in store.runs_of(self.task.id) if not finished(run)]
        own = next((run for run in runs if run.data.tags[_ATTEMPT_TAG] == self._attempt), None)
        self._retire([run for run in runs if run is not own])
        if own:
            run_id = own.info.run_id
            client.update_run(run_id, status="RUNNING")
            if FAILURE_TAG in own.data.tags:
                client.delete_tag(run_id, FAILURE_TAG)
            steps = [point.step for point in client.get_metric_history(run_id, "accuracy")]
            self._logged = max(steps, default=1) - 1  # the last round may be there only in part
        else:
            tags = self._tags | {_ATTEMPT_TAG: self._attempt}
            run = client.create_run(store.experiment_id, tags=tags, run_name=self.task.name)
            run_id = run.info.run_id
        client.log_batch(run_id, params=[Param(*item) for item in self.task.params.items()])
        self._run_id = run_id

    def finish(self, federation: Federation) -> None:
        store, client = self.task.store, self.task.store.client
        with workbench(self._path.with_suffix(".artifacts")) as folder:
            assert self.predictions is not None
            write_artifacts(folder, self.task.settings, federation, self.predictions)
            client.log_artifacts(self._run_id, str(folder))
        client.set_terminated(self._run_id)
        if self.task.replaces or not store.file:
            # Machines that share a server need not share locks. All of them keep the same run.
            self._retire([run for run in store.runs_of(self.task.id) if finished(run)][1:])
        self._path.unlink(missing_ok=True)
        self.outcome = Outcome(
            "finished", self._run_id, federation.state.history[-1], warning=_warning(federation)
        )

    def fail(self, reason: str) -> None:
        """The checkpoint stays, so that another try goes on from the last good round."""
        if not self._run_id:
            self._open_run()
        self.task.store.client.set_tag(self._run_id, FAILURE_TAG, reason[:2000])
        self.task.store.client.set_terminated(self._run_id, "FAILED")
        self.outcome = Outcome("failed", self._run_id, reason=reason)

    def _retire(self, runs: list["Run"]) -> None:
        """Deleted runs can be restored from MLflow's UI."""
        for run in runs:
            if run.info.status == "RUNNING":
                self.task.store.client.set_terminated(run.info.run_id, "KILLED")
            self.task.store.client.delete_run(run.info.run_id)


def _noise(federation: Federation) -> list[float]:
    return [plan.ledger.noise_multiplier for plan in federation.plans]


def _warning(federation: Federation) -> str:
    job = federation.job
    by_client = job.mechanism.unit == "client"
    protected = len(federation.holders) if by_client else federation.sizes.max()
    if job.guarantee == "none" or job.privacy.delta * protected < 1:
        return ""
    return (
        f"privacy.delta={job.privacy.delta:g} is not below one over "
        f"{'the number of clients' if by_client else 'the rows of the largest client'}, so the "
        f"guarantee allows a whole {job.mechanism.unit} to leak. Lower privacy.delta."
    )
