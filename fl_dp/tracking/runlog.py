"""Writes one job's MLflow run."""

import json
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from fl_dp.tracking.clerk import by_clerk
from fl_dp.tracking.keys import metric_key, spelling_tags
from fl_dp.tracking.mlmodel import write_mlmodel
from fl_dp.tracking.params import abridged
from fl_dp.tracking.runs import (
    ATTEMPT_TAG,
    FAILURE_TAG,
    FINGERPRINT_TAG,
    GUARANTEE_TAG,
    JOB_TAG,
    LOST_RUNS_TAG,
    LOST_TAG,
    VERDICT_TAG,
    StoredRun,
)
from fl_dp.tracking.store import LONGEST_NAME, Store

_LONGEST_DIGEST = 36  # of a dataset, in MLflow


_Point = tuple[str, float, int, int]  # a metric's key and value, the time, and the round


class _Opened(NamedTuple):
    """A run that has been started or taken up."""

    run_id: str
    rounds_logged: int
    artifact_address: str  # known only for a run that was started


class RunLog:
    """The writer of one job's run.

    The caller holds the job's lock, so any other unfinished run of the job is a dead one.
    """

    def __init__(
        self, store: Store, name: str, params: dict[str, str], tags: dict[str, str]
    ) -> None:
        self._store = store
        self._name = name[:LONGEST_NAME]
        self._params = params
        self._tags = tags
        self._job = tags[JOB_TAG]
        self._rounds_logged = 0
        self._artifact_address = ""
        self.run_id = ""  # until the run is opened

    def finished_before(self, ignoring: Collection[str]) -> StoredRun | None:
        """Return the job's finished run, unless its id is in `ignoring`, and retire the others."""
        runs = self._store.runs_of(self._job)
        done = next((run for run in runs if run.finished and run.id not in ignoring), None)
        if done:
            others = [run for run in runs if run is not done]
            _retire(self._store, others)
            self._store.set_tags(done.id, _count_of_lost(others))
        return done

    def has_finished(self, attempt: str) -> bool:
        """Say whether this attempt's run finished, even if it has been deleted since."""
        return any(run.finished for run in self._store.tagged(ATTEMPT_TAG, attempt))

    def open(self, attempt: str) -> None:
        """Take up the run of this attempt, or else start one."""
        if not self.run_id:
            tags = self._tags | {ATTEMPT_TAG: attempt}
            opened = _open(self._store, self._name, self._params, tags)
            self.run_id, self._rounds_logged, self._artifact_address = opened

    def log(self, history: Sequence[dict[str, float]], times: Sequence[int]) -> None:
        """Log the rounds that are new. A repeat is harmless: MLflow drops a point that it has."""
        points = [
            (metric_key(name), value, times[index], index + 1)
            for index in range(self._rounds_logged, len(history))
            for name, value in history[index].items()
        ]
        if points:
            _log(self._store, self.run_id, points)
        self._rounds_logged = len(history)

    def add_to_last_round(self, metrics: dict[str, float], round: int, time: int) -> None:
        """Log more metrics, each of one group or client, whose name its key may have to respell."""
        if metrics:
            self._store.set_tags(self.run_id, spelling_tags(n.split("/", 2)[2] for n in metrics))
            points = [(metric_key(name), value, time, round) for name, value in metrics.items()]
            _log(self._store, self.run_id, points)

    def finish(self, artifacts: Path, replacing: bool, verdict: str) -> None:
        """Store the artifacts and any audit's verdict, and end the run.

        With `replacing`, the job's earlier finished runs are retired.
        """
        store = self._store
        if verdict:
            store.set_tags(self.run_id, {VERDICT_TAG: verdict})
        write_mlmodel(artifacts, failed_audit=verdict == "failed")
        store.keep(self.run_id, artifacts, self._artifact_address)
        _end(store, self.run_id, "FINISHED")
        if replacing or not store.file:
            # Machines that share a server need not share locks. All of them keep the same run.
            _retire(store, [run for run in store.runs_of(self._job) if run.finished][1:])

    def fail(self, reason: str) -> None:
        """End the run as failed, and keep the reason."""
        self._store.set_tags(self.run_id, {FAILURE_TAG: reason[:2000]})
        _end(self._store, self.run_id, "FAILED")


@by_clerk
def _open(store: Store, name: str, params: dict[str, str], tags: dict[str, str]) -> _Opened:
    """Take up the unfinished run with the job and the attempt in `tags`, or else start one."""
    from mlflow.entities import Param

    client = store.client
    runs = [run for run in store.runs_of(tags[JOB_TAG]) if not run.finished]
    resumed = next((run for run in runs if run.tags[ATTEMPT_TAG] == tags[ATTEMPT_TAG]), None)
    others = [run for run in runs if run is not resumed]
    _retire(store, others)
    if resumed:
        client.update_run(resumed.id, status="RUNNING")
        for tag in resumed.tags.keys() & {FAILURE_TAG, LOST_TAG}:
            client.delete_tag(resumed.id, tag)
        # The release that began the run may have claimed more for it.
        store.set_tags(resumed.id, {GUARANTEE_TAG: tags[GUARANTEE_TAG]} | _count_of_lost(others))
        # The last round may be there only in part.
        whole_rounds = max(store.curve(resumed.id, "privacy/epsilon"), default=1) - 1
        opened = _Opened(resumed.id, whole_rounds, "")
    else:
        created = client.create_run(store.experiment_id, None, tags | _count_of_lost(others), name)
        opened = _Opened(created.info.run_id, 0, created.info.artifact_uri)
    # A param cannot change, and a resumed run may have begun with another `device`.
    new = [key for key in params if not (resumed and key in resumed.params)]
    client.log_batch(opened.run_id, params=[Param(key, abridged(params[key])) for key in new])
    _name_the_dataset(store, opened.run_id, params, tags[FINGERPRINT_TAG])
    return opened


def _name_the_dataset(store: Store, run_id: str, params: dict[str, str], fingerprint: str) -> None:
    """Fill MLflow's Dataset column from the params and the fingerprint, which the run has."""
    from mlflow import MlflowException
    from mlflow.entities import Dataset, DatasetInput

    name, path = params["dataset"], params.get("dataset.path", "null")
    kind, source = "code", json.dumps({"tags": {}})
    if path != "null":
        kind, source = "local", json.dumps({"uri": abridged(path)})
        if name in ("table", "arrays"):
            name = Path(path).name or name
    dataset = Dataset(name[:LONGEST_NAME], fingerprint[:_LONGEST_DIGEST], kind, source)
    try:
        store.client.log_inputs(run_id, [DatasetInput(dataset)])
    except MlflowException:  # another worker may have added the dataset in the same instant
        store.client.log_inputs(run_id, [DatasetInput(dataset)])


@by_clerk
def _log(store: Store, run_id: str, points: Sequence[_Point]) -> None:
    from mlflow.entities import Metric

    store.client.log_batch(run_id, metrics=[Metric(*point) for point in points])


@by_clerk
def _end(store: Store, run_id: str, status: str) -> None:
    store.client.set_terminated(run_id, status)


@by_clerk
def _retire(store: Store, runs: list[StoredRun]) -> None:
    """Delete runs, which MLflow's UI can restore. One that spent in vain is kept as lost."""
    for run in runs:
        if not _spent_in_vain(run):
            store.mark_killed(run.id)
            store.client.delete_run(run.id)
        elif not run.lost:
            store.client.set_terminated(run.id, "KILLED")
            store.client.set_tag(run.id, LOST_TAG, "true")


def _spent_in_vain(run: StoredRun) -> bool:
    """Say whether an unfinished run has released rounds whose noise no other run can repeat."""
    return not run.finished and run.params.get("seed") == "null" and bool(run.metrics)


def _count_of_lost(retired: list[StoredRun]) -> dict[str, str]:
    count = sum(map(_spent_in_vain, retired))
    return {LOST_RUNS_TAG: str(count)} if count else {}
