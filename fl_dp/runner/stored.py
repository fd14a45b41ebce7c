"""Gives each job its id, and finds what a store already has of it."""

from collections import defaultdict

from fl_dp.config.jobs.code import Code, code_of
from fl_dp.config.jobs.setup import Setup
from fl_dp.data.dataset import POSITIVE, Dataset
from fl_dp.data.encoding.features import Encoding
from fl_dp.identity import digest, value_key
from fl_dp.terminal import warn
from fl_dp.tracking.formats import is_from_b20e0ed
from fl_dp.tracking.models import read_model
from fl_dp.tracking.runs import CODE_TAG, FINGERPRINT_TAG, JOB_TAG, StoredRun
from fl_dp.tracking.secret import KEY_FILE, keyed
from fl_dp.tracking.store import Store

_ANYWHERE = "dataset.path", "device", "engine"


class StoredJobs:
    def __init__(self, store: Store) -> None:
        self.store = store
        self.runs: dict[str, list[StoredRun]] = defaultdict(list)
        stored = store.runs_so_far()
        for run in stored:
            self.runs[run.tags.get(JOB_TAG, "")].append(run)
        self._oldest = [run for run in stored if JOB_TAG in run.tags and is_from_b20e0ed(run)]
        self._ids = {*self.runs, *(file.stem for file in store.state.glob("*.npz"))}
        self._codes = {run.tags.get(CODE_TAG) for run in stored}
        self._fingerprints = {run.tags.get(FINGERPRINT_TAG, "") for run in stored}
        self._keyed: dict[str, str] = {}
        self._claimed: dict[str, str] = {}  # runs of b20e0ed, with the job that each stands for
        self._digests: dict[object, Code] = {}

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
        """The job's id, or the one that an earlier release gave it in this store."""
        code, fingerprint = self._code_of(setup, data), self.fingerprint(setup, data)
        if data.encoded:  # an image or an encoder can change while the table stays the same
            fingerprint = keyed(self.store, fingerprint, data.encoded).hex()
        identity = digest(setup.identifying, fingerprint, code.digest)
        # 8306eec marked the jobs on a table that b20e0ed had read otherwise.
        marked = code._replace(digest=digest(code.digest, "read anew"))
        anew = digest(setup.identifying, fingerprint, marked.digest)
        if anew in self._ids:
            return anew, marked
        if not code.digest and (run := self._of_b20e0ed(setup, data, identity)):
            return (run.tags[JOB_TAG], code) if self._read_alike(run, data) else (anew, marked)
        return identity, marked if marked.digest in self._codes else code

    def _code_of(self, setup: Setup, data: Dataset) -> Code:
        """A user's model is built and run for its digest, so jobs with the same parts share one."""
        sizes = data.inputs, setup.job.task.outputs(data.classes)
        key = (
            setup.kinds,
            value_key([setup.retargeted, setup.job.model, setup.source, setup.schema]),
            sizes,
        )
        if key not in self._digests:
            self._digests[key] = code_of(setup, *sizes)
        return self._digests[key]

    def _of_b20e0ed(self, setup: Setup, data: Dataset, identity: str) -> StoredRun | None:
        """Its ids counted the device and the data's path, so its runs are found by their params."""
        wanted = {k: text for k, text in setup.stated.items() if k not in _ANYWHERE}
        for run in self._oldest:
            same = {k: text for k, text in run.params.items() if k not in _ANYWHERE} == wanted
            same &= (run.params["engine"] == "opacus") == (setup.job.engine == "opacus")
            same &= run.tags[FINGERPRINT_TAG] == data.fingerprint and CODE_TAG not in run.tags
            if same and self._claimed.setdefault(run.id, identity) == identity:
                return run
        return None

    def _read_alike(self, run: StoredRun, data: Dataset) -> bool:
        """Whether b20e0ed took the same classes, groups and features from the table."""
        groups = sum(key.startswith("fairness/tpr/") for key in run.metrics)
        if data.favourable != POSITIVE or (run.metrics and groups != len(data.groups)):
            return False
        if not run.finished:
            return not data.left_out and not any("categories" in note for note in data.notes)
        stored = read_model(self.store, run.id)[0]
        features = Encoding.from_json(stored["encoding"]).features
        return (tuple(stored["classes"]), features) == (data.classes, data.encoding.features)
