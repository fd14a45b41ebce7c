"""Gives each job its id, and finds what a store already has of it."""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from fl_dp.config.former import former_code, former_ids
from fl_dp.config.jobs.code import Code, code_of
from fl_dp.config.jobs.setup import Setup
from fl_dp.data.dataset import Dataset
from fl_dp.identity import digest, value_key
from fl_dp.methods.released.adapter import start_run
from fl_dp.runner.checkpoint import Checkpoint, checkpoint_file
from fl_dp.terminal import warn
from fl_dp.tracking.runs import CODE_TAG, FINGERPRINT_TAG, JOB_TAG, StoredRun
from fl_dp.tracking.secret import KEY_FILE, keyed
from fl_dp.tracking.store import Store


class StoredJobs:
    def __init__(self, store: Store) -> None:
        self.store = store
        self.runs: dict[str, list[StoredRun]] = defaultdict(list)
        stored = store.runs_so_far()
        for run in stored:
            self.runs[run.tags.get(JOB_TAG, "")].append(run)
        self._ids = {*self.runs, *(file.stem for file in store.state.glob("*.npz"))}
        self._codes = {run.tags.get(CODE_TAG) for run in stored}
        self._fingerprints: dict[str, set[str]] = {}  # with the paths that each was read from
        for run in stored:
            paths = self._fingerprints.setdefault(run.tags.get(FINGERPRINT_TAG, ""), set())
            paths.add(run.params.get("dataset.path", "null"))
        self._keyed: dict[str, str] = {}
        self._claimed: dict[str, str] = {}  # former ids, with the present id of their job
        self._digests: dict[object, Any] = {}

    def fingerprint(self, setup: Setup, data: Dataset) -> str:
        """A plain digest would confirm a guess of a row, so a user's table gets a keyed one: the
        key's mark, a dash and the digest. An experiment that has the plain one keeps that."""
        plain = data.fingerprint
        if setup.source.published or plain in self._fingerprints:
            return plain
        if plain not in self._keyed:
            mark = keyed(self.store).hex()[:6]
            marks = {each.partition("-")[0] for each in self._fingerprints if "-" in each}
            if marks and mark not in marks:
                warn(
                    f"The runs in {self.store.experiment!r} were made with another {KEY_FILE}, so "
                    f"their jobs are not recognised. To go on, put that file in {self.store.home}."
                )
            self._keyed[plain] = f"{mark}-{keyed(self.store, plain).hex()[:16]}"
        return self._keyed[plain]

    def identify(self, setup: Setup, data: Dataset) -> tuple[str, Code]:
        """A job that release b20e0ed stored here keeps the id and code tag that it had then."""
        code = self._once(code_of, setup, data)
        if data.corrected:  # so that a run on the misread table does not stand for this job
            code = code._replace(digest=digest(code.digest, "read anew"))
        identity = digest(setup.identifying, self.fingerprint(setup, data), code.digest)
        if (
            data.corrected
            or not self._ids
            or (former := self._once(former_code, setup, data)) is None
        ):
            return identity, code
        if former and former in self._codes:  # so that reports pool new seeds with the old
            code = code._replace(digest=former)
        if identity not in self._ids:
            paths = sorted(self._fingerprints.get(data.fingerprint, ()))
            for old in former_ids(setup, data.fingerprint, former, paths):
                ours = old in self._ids and self._same_spending(old, setup, data)
                if ours and self._claimed.setdefault(old, identity) == identity:
                    return old, code
        return identity, code

    def _once(self, digester: Callable[[Setup, Any, int], Any], setup: Setup, data: Dataset) -> Any:
        """A user's model is built and run for its digest, so jobs with the same parts share one."""
        sizes = data.inputs, len(data.classes)
        key = digester, setup.kinds, setup.retargeted, value_key(setup.job.model), sizes
        if key not in self._digests:
            self._digests[key] = digester(setup, *sizes)
        return self._digests[key]

    def _same_spending(self, old: str, setup: Setup, data: Dataset) -> bool:
        """The release's id left out the settings that only the algorithm's query reads. They show
        in what the first round spent."""
        if setup.job.reads <= set(setup.job.mechanism.reads):
            return True
        saved = Checkpoint.load(checkpoint_file(self.store, old))
        found = [metrics["privacy/epsilon"] for metrics in saved.state.history[:1]] if saved else []
        with self.store.reachable():
            curves = [self.store.curve(run.id, "privacy/epsilon") for run in self.runs[old]]
        found += [curve[1] for curve in curves if 1 in curve]
        planned = start_run(setup.job, data).spent[0]
        return all(math.isclose(spent, planned, rel_tol=1e-6) for spent in found)
