"""Keeps one job's checkpoint and its stored run. A round is always saved before it is logged."""

import secrets
from collections.abc import Callable

import numpy as np

from fl_dp.federated.audit import verdict_in
from fl_dp.federated.run import Run
from fl_dp.federated.server import State
from fl_dp.runner.artifacts import Final, write_artifacts
from fl_dp.runner.checkpoint import Checkpoint, checkpoint_file, remove_checkpoint
from fl_dp.runner.spec import JobSpec, Outcome
from fl_dp.tracking.runlog import RunLog
from fl_dp.tracking.store import workbench


class Recorder:
    """Saves and logs one job. The caller must hold the job's lock.

    `outcome` is None until the job has been skipped, or has been stored as finished or failed.
    """

    def __init__(self, spec: JobSpec, tags: dict[str, str]) -> None:
        self.spec = spec
        self.outcome: Outcome | None = None
        self._log = RunLog(spec.store, spec.short_name, spec.params, spec.tags | tags)
        self._path = checkpoint_file(spec.store, spec.id)
        self._attempt = secrets.token_hex(8)  # ties the checkpoint to the stored run

    def skip_if_finished(self) -> None:
        """Mark the job as skipped if the store has a finished run that it is not to replace."""
        if finished := self._log.finished_before(self.spec.replaces):
            remove_checkpoint(self.spec.store, self.spec.id)
            self.outcome = Outcome("skipped", finished.id, finished.metrics)

    def remove_finished_checkpoint(self) -> None:
        """Delete a checkpoint whose run has finished, since it holds the seed.

        A process leaves such a checkpoint if it is killed just as its run finishes.
        """
        if (saved := Checkpoint.load(self._path)) and self._log.has_finished(saved.attempt):
            remove_checkpoint(self.spec.store, self.spec.id)

    def begin(self, start: Callable[[State | None], Run]) -> Run:
        """Return the job's run, which `start` makes from a saved state or from none.

        It goes on from the checkpoint, if there is one whose rounds had the noise that is planned.
        """
        # A rerun must not go on from the run that it replaces, even if the store was away when that
        # run's checkpoint was first looked for.
        if self.spec.replaces:
            self.remove_finished_checkpoint()
        if saved := Checkpoint.load(self._path):
            self._attempt = saved.attempt  # so that a failure to start does not lose its run
            run = start(saved.state)
            noise = _noise(run)
            if len(noise) == len(saved.noise) and np.allclose(saved.noise, noise, 1e-9, atol=0):
                return run
            self._attempt = secrets.token_hex(8)
        return start(None)

    def save(self, run: Run, state: State) -> None:
        """Write a state of the run, which must be on the host, as the job's checkpoint."""
        Checkpoint(self._attempt, _noise(run), state).save(self._path)

    def log(self, state: State) -> None:
        """Log the state's rounds that the stored run lacks, and create that run if need be."""
        self._log.open(self._attempt)
        self._log.log(state.history, state.times)

    def finish(self, run: Run, final: Final) -> None:
        """Store the run's artifacts, mark it as finished, and delete its checkpoint."""
        metrics = run.state.history[-1]
        with workbench(self._path.with_suffix(".artifacts")) as folder:
            by_client = write_artifacts(folder, self.spec, run, final)
            self.spec.origin.write(folder)
            self._log.add_to_last_round(by_client, run.rounds_done, run.state.times[-1])
            self._log.finish(folder, bool(self.spec.replaces), verdict_in(metrics))
        remove_checkpoint(self.spec.store, self.spec.id)
        warnings = _large_delta(run), _too_few_to_share(self.spec, run)
        self.outcome = Outcome("finished", self._log.run_id, metrics, warnings=warnings)

    def fail(self, reason: str) -> None:
        """Mark the run as failed. Its checkpoint stays, so another try goes on from there."""
        self._log.open(self._attempt)
        self._log.fail(reason)
        self.outcome = Outcome("failed", self._log.run_id, reason=reason)


def _noise(run: Run) -> list[float]:
    """List the noise multiplier of each client's training."""
    return [client.ledger.training.noise_multiplier for client in run.clients]


def _too_few_to_share(spec: JobSpec, run: Run) -> str:
    """Warn if the clients were too few to share their noise, or else return ""."""
    if run.job.trust == spec.job.trust:
        return ""
    trust, clients = spec.job.trust, np.count_nonzero(run.plan.sizes)
    return (
        f"trust={trust.name} gains nothing with {clients} client(s), of which {trust.known_shares} "
        "may collude or drop out: each must add all the noise. Those jobs are the same as "
        "trust=local."
    )


def _large_delta(run: Run) -> str:
    """Warn if δ is so large that a whole unit may leak, or else return ""."""
    job = run.job
    by_client = job.mechanism.unit == "client"
    protected = np.count_nonzero(run.plan.sizes) if by_client else max(run.plan.sizes)
    if run.plan.assembly.guarantee == "none" or job.privacy.delta * protected < 1:
        return ""
    return (
        f"privacy.delta={job.privacy.delta:g} is not below one over "
        f"{'the number of clients' if by_client else 'the rows of the largest client'}, so the "
        f"guarantee allows a whole {run.plan.assembly.unit} to leak. Lower privacy.delta."
    )
