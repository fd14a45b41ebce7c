"""Writes one job's MLflow run."""

import json
from collections.abc import Collection, Sequence
from pathlib import Path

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
        self._artifact_address = ""  # known only for a run that this writer created
        self.run_id = ""  # until the run is opened

    def finished_before(self, ignoring: Collection[str]) -> StoredRun | None:
        """Return the job's finished run, unless its id is in `ignoring`, and retire the others."""
        runs = self._store.runs_of(self._job)
        done = next((run for run in runs if run.finished and run.id not in ignoring), None)
        if done:
            others = [run for run in runs if run is not done]
            self._retire(others)
            self._store.set_tags(done.id, _count_of_lost(others))
        return done

    def has_finished(self, attempt: str) -> bool:
        """Say whether this attempt's run finished, even if it has been deleted since."""
        return any(run.finished for run in self._store.tagged(ATTEMPT_TAG, attempt))

    def open(self, attempt: str) -> None:
        """Take up the run of this attempt, or else start one."""
        from mlflow.entities import Param

        if self.run_id:
            return
        store, client = self._store, self._store.client
        runs = [run for run in store.runs_of(self._job) if not run.finished]
        resumed = next((run for run in runs if run.tags[ATTEMPT_TAG] == attempt), None)
        others = [run for run in runs if run is not resumed]
        self._retire(others)
        params = {key: abridged(text) for key, text in self._params.items()}
        if resumed:
            run_id = resumed.id
            client.update_run(run_id, status="RUNNING")
            for tag in resumed.tags.keys() & {FAILURE_TAG, LOST_TAG}:
                client.delete_tag(run_id, tag)
            # The release that began the run may have claimed more for it.
            claimed = {GUARANTEE_TAG: self._tags[GUARANTEE_TAG]}
            store.set_tags(run_id, claimed | _count_of_lost(others))
            # The last round may be there only in part.
            self._rounds_logged = max(store.curve(run_id, "privacy/epsilon"), default=1) - 1
            # A param cannot change, and the run may have begun with another `device`.
            params = {key: text for key, text in params.items() if key not in resumed.params}
        else:
            tags = self._tags | {ATTEMPT_TAG: attempt} | _count_of_lost(others)
            created = client.create_run(store.experiment_id, None, tags, self._name).info
            run_id, self._artifact_address = created.run_id, created.artifact_uri
        client.log_batch(run_id, params=[Param(*item) for item in params.items()])
        self._name_the_dataset(run_id)
        self.run_id = run_id

    def _name_the_dataset(self, run_id: str) -> None:
        """Fill MLflow's Dataset column from the params and the fingerprint, which the run has."""
        from mlflow import MlflowException
        from mlflow.entities import Dataset, DatasetInput

        name, path = self._params["dataset"], self._params.get("dataset.path", "null")
        kind, source = "code", json.dumps({"tags": {}})
        if path != "null":
            kind, source = "local", json.dumps({"uri": abridged(path)})
            if name in ("table", "arrays"):
                name = Path(path).name or name
        fingerprint = self._tags[FINGERPRINT_TAG][:_LONGEST_DIGEST]
        inputs = [DatasetInput(Dataset(name[:LONGEST_NAME], fingerprint, kind, source))]
        try:
            self._store.client.log_inputs(run_id, inputs)
        except MlflowException:  # another worker may have added the dataset in the same instant
            self._store.client.log_inputs(run_id, inputs)

    def log(self, history: Sequence[dict[str, float]], times: Sequence[int]) -> None:
        """Log the rounds that are new. A repeat is harmless: MLflow drops a point that it has."""
        from mlflow.entities import Metric

        points = [
            Metric(metric_key(name), value, times[index], index + 1)
            for index in range(self._rounds_logged, len(history))
            for name, value in history[index].items()
        ]
        if points:
            self._store.client.log_batch(self.run_id, metrics=points)
        self._rounds_logged = len(history)

    def add_to_last_round(self, metrics: dict[str, float], round: int, time: int) -> None:
        """Log more metrics, each of one group or client, whose name its key may have to respell."""
        from mlflow.entities import Metric

        if metrics:
            self._store.set_tags(self.run_id, spelling_tags(n.split("/", 2)[2] for n in metrics))
            points = [Metric(metric_key(name), v, time, round) for name, v in metrics.items()]
            self._store.client.log_batch(self.run_id, metrics=points)

    def finish(self, artifacts: Path, replacing: bool, verdict: str) -> None:
        """Store the artifacts and any audit's verdict, and end the run.

        With `replacing`, the job's earlier finished runs are retired.
        """
        store = self._store
        if verdict:
            store.client.set_tag(self.run_id, VERDICT_TAG, verdict)
        write_mlmodel(artifacts, failed_audit=verdict == "failed")
        store.keep(self.run_id, artifacts, self._artifact_address)
        store.client.set_terminated(self.run_id)
        if replacing or not store.file:
            # Machines that share a server need not share locks. All of them keep the same run.
            self._retire([run for run in store.runs_of(self._job) if run.finished][1:])

    def fail(self, reason: str) -> None:
        """End the run as failed, and keep the reason."""
        self._store.client.set_tag(self.run_id, FAILURE_TAG, reason[:2000])
        self._store.client.set_terminated(self.run_id, "FAILED")

    def _retire(self, runs: list[StoredRun]) -> None:
        """Delete runs, which MLflow's UI can restore. One that spent in vain is kept as lost."""
        for run in runs:
            if not _spent_in_vain(run):
                self._store.mark_killed(run.id)
                self._store.client.delete_run(run.id)
            elif not run.lost:
                self._store.client.set_terminated(run.id, "KILLED")
                self._store.client.set_tag(run.id, LOST_TAG, "true")


def _spent_in_vain(run: StoredRun) -> bool:
    """Say whether an unfinished run has released rounds whose noise no other run can repeat."""
    return not run.finished and run.params.get("seed") == "null" and bool(run.metrics)


def _count_of_lost(retired: list[StoredRun]) -> dict[str, str]:
    count = sum(map(_spent_in_vain, retired))
    return {LOST_RUNS_TAG: str(count)} if count else {}
