"""Gives each job its id, and finds the runs that a store already has of it."""

from collections import defaultdict

from fl_dp.config.jobs.code import Code, code_of
from fl_dp.config.jobs.setup import Setup
from fl_dp.data.dataset import Dataset
from fl_dp.identity import digest, value_key
from fl_dp.terminal import warn
from fl_dp.tracking.runs import FINGERPRINT_TAG, JOB_TAG, StoredRun
from fl_dp.tracking.secret import KEY_FILE, keyed
from fl_dp.tracking.store import Store


class StoredJobs:
    """The jobs of one experiment. `runs` is a snapshot of their runs, by the job's id."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.runs: dict[str, list[StoredRun]] = defaultdict(list)
        self._key_marks: set[str] = set()  # of the keys that the experiment's runs were made with
        for run in store.runs_so_far():
            self.runs[run.tags.get(JOB_TAG, "")].append(run)
            mark, dash, _ = run.tags.get(FINGERPRINT_TAG, "").partition("-")
            if dash:
                self._key_marks.add(mark)
        self._keyed_fingerprints: dict[str, str] = {}
        self._codes: dict[object, Code] = {}

    def fingerprint(self, setup: Setup, data: Dataset) -> str:
        """Return the table's fingerprint as the store keeps it.

        A plain digest would confirm a guess of a row, so only a published dataset has one. A user's
        table gets a mark of the store's key, a dash, and a digest that is keyed by it.
        """
        plain = data.fingerprint
        if setup.source.published:
            return plain
        if plain not in self._keyed_fingerprints:
            mark = keyed(self.store).hex()[:6]
            if self._key_marks and mark not in self._key_marks:
                warn(
                    f"The runs in {self.store.experiment!r} were made with another {KEY_FILE}, so "
                    f"their jobs are not recognised. To go on, put that file in {self.store.home}."
                )
            self._keyed_fingerprints[plain] = f"{mark}-{keyed(self.store, plain).hex()[:16]}"
        return self._keyed_fingerprints[plain]

    def identify(self, setup: Setup, data: Dataset) -> tuple[str, Code]:
        """Return a job's id, which covers its settings, its table and its code, and that code."""
        code = self._code_of(setup, data)
        fingerprint = self.fingerprint(setup, data)
        if data.encoded:  # an image or an encoder can change while the table stays the same
            fingerprint = keyed(self.store, fingerprint, data.encoded).hex()
        return digest(setup.identifying, fingerprint, code.digest), code

    def _code_of(self, setup: Setup, data: Dataset) -> Code:
        """Share one digest among jobs with the same parts, since a user's model is run for it."""
        sizes = data.inputs, setup.job.task.outputs(data.classes)
        key = (
            setup.kinds,
            value_key([setup.retargeted, setup.job.model, setup.source, setup.schema]),
            sizes,
        )
        if key not in self._codes:
            self._codes[key] = code_of(setup, *sizes)
        return self._codes[key]
