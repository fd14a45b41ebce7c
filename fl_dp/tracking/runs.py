"""A stored run as the rest of fl_dp sees it, and the names of its tags."""

import math
from dataclasses import dataclass

JOB_TAG = "job.id"
CODE_TAG = "job.code"
FINGERPRINT_TAG = "data.fingerprint"
GUARANTEE_TAG = "privacy.guarantee"
REVISION_TAG = "privacy.revision"  # of the privacy rules that the run began under
ROWS_TAG = "data.rows"  # tells held-out rows apart where secret coins and noise decided them
STUDY_TAG = "sites.study"  # of a run on real sites: the id that their ledgers know it by
ENDED_EARLY_TAG = "sites.rounds_done"  # such as "7 of 20", if it was finished without its sites
SITES_TAG = "data.sites"  # why fewer sites train than the table has
FAVOURABLE_TAG = "data.favourable"  # only where that is not the positive class
ATTEMPT_TAG = "job.attempt"  # ties a run to its checkpoint
FAILURE_TAG = "job.failure"
LOST_TAG = "job.lost"  # on a run with secret noise that logged rounds, and cannot go on
LOST_RUNS_TAG = "privacy.lost_runs"  # how many of those a run's job has
VERDICT_TAG = "audit.verdict"
METRICS_TAG = "job.metrics"  # those that its evaluator declares, as JSON
ROLE_TAG = "job.role"  # "trial" or "forecast", on a run that serves another
PARENT_TAG = "mlflow.parentRunId"  # the id of that other run
FORECAST_TAG = "release.forecast"  # "refused", if the job's release would be
TUNED_TAG = "tune.chosen"  # the settings that tuning chose, with spaces between
NOISE_TAG = "tune.trial_noise"
METHOD_TAG = "study.method"  # the named methods that make the job, a line for each
BASELINE_TAG = "study.baseline"  # likewise

SOUND = "proved", "simulated"  # the values of privacy.guarantee whose ε the training really has


@dataclass(frozen=True)
class StoredRun:
    """One MLflow run, without its curves and its artifacts."""

    id: str
    name: str
    status: str
    params: dict[str, str]
    tags: dict[str, str]
    metrics: dict[str, float]  # the latest of each, by its key

    @property
    def finished(self) -> bool:
        """Whether the run has trained all its rounds and stored its artifacts."""
        return self.status == "FINISHED"

    @property
    def lost(self) -> bool:
        """Whether the run is kept only to show what it spent. Another run stands for its job."""
        return LOST_TAG in self.tags and not self.finished

    @property
    def is_trial(self) -> bool:
        """Whether the run is one of the trials of `tune=grid`."""
        return self.tags.get(ROLE_TAG) == "trial"

    @property
    def is_forecast(self) -> bool:
        """Whether the run foretells what another run's release would score."""
        return self.tags.get(ROLE_TAG) == "forecast"


def as_logged(stored: float) -> float:
    """Return a metric as it was logged. MLflow stores infinity as the largest float."""
    return math.copysign(math.inf, stored) if abs(stored) > 1e308 else stored
