"""Gives each job its id, and finds the runs that a store already has of it."""

from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

from fl_dp.config.jobs.setup import Setup
from fl_dp.config.jobs.user_code import UserCode
from fl_dp.data.columns import WEIGHTS
from fl_dp.data.dataset import Dataset
from fl_dp.data.reading import cells
from fl_dp.federated.job import Job
from fl_dp.identity import digest, own_code, revisions, value_key
from fl_dp.methods.input import Input
from fl_dp.models.interface import Inputs
from fl_dp.terminal import warn
from fl_dp.tracking.runs import FINGERPRINT_TAG, JOB_TAG, StoredRun
from fl_dp.tracking.secret import KEY_FILE, keyed
from fl_dp.tracking.store import Store


class Code(NamedTuple):
    """The part of a job's id that its settings do not show: parts' revisions, and users' code."""

    digest: str  # empty if every part is built in, at its first revision
    of_model: str  # empty for a built-in model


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
        corrections = _corrections(setup, data)
        key = (
            _kinds_of(setup),
            corrections,
            value_key([setup.retargeted, setup.job.model, setup.source, setup.schema]),
            (type(setup.tune), type(setup.encoder)),
            setup.job.training.augment,
            sizes,
        )
        if key not in self._codes:
            self._codes[key] = _code_of_job(setup, corrections, *sizes)
        return self._codes[key]


def _kinds_of(setup: Setup) -> tuple[type, ...]:
    """Return the classes whose code decides what a job's run holds."""
    return Job, *setup.kinds, *map(type, setup.job.metrics.computed)


def user_files(setup: Setup) -> dict[str, Path]:
    """Return the user's source files that a job's parts can reach, all of which its id covers.

    Each is named by its place under an entry of `sys.path`, such as "tools/helper.py". A script or
    a notebook is not among them, since only the definitions that the parts use count there.
    """
    return _user_code(setup).files


def _user_code(setup: Setup) -> UserCode:
    parts: list[Any] = [*_kinds_of(setup), type(setup.tune), type(setup.encoder)]
    if custom := setup.custom_model:
        parts += [*_model_definitions(setup), custom.arguments, custom.loss]
    if augment := setup.job.training.augment:
        parts.append(augment.target)
    return UserCode.reached_by(parts)


def _model_definitions(setup: Setup) -> list[Any]:
    """Return what builds a user's module, or the classes of its layers if it was given built."""
    custom = setup.custom_model
    if custom is None:
        return []
    if hasattr(custom.factory, "__qualname__"):
        return [custom.factory]
    return [type(layer) for layer in custom.factory().modules()]


def _corrections(setup: Setup, data: Dataset) -> tuple[str, ...]:
    """Name the corrections that changed a job's result, and that no part's `revision` covers."""
    names = []
    declared = {cells.fold(column) for column in setup.source.categories}
    if (
        setup.source.bounds
        or setup.schema.schema == "private"
        or cells.fold(setup.source.target) in declared
    ):
        names.append("encoding 2")  # the revision of what those settings mean
    # A seeded run promises nothing, so only a secret one is trained anew for this.
    if isinstance(setup.job.mechanism, Input) and setup.assembly.private and setup.job.seed is None:
        names.append("hidden blanks")
    # A secret job keeps its id, so that a finished release does not spend its budget again.
    if setup.schema.asks_all_rows and setup.assembly.private and setup.job.seed is not None:
        names.append("schema from all rows")
    if WEIGHTS in data.left_out.values():
        names.append("weights left out")
    if cells.has_ranges(data.encoding.missing):
        names.append("ranges of missing values")
    return tuple(names)


def _code_of_job(
    setup: Setup, corrections: tuple[str, ...], features: Inputs, outputs: int
) -> Code:
    kinds = _kinds_of(setup)
    custom = setup.custom_model
    texts = [
        *own_code(kinds),
        *revisions(kinds),
        *(kind.__qualname__ for kind in setup.retargeted.values()),
    ]
    of_model = custom.digest(features, outputs) if custom else ""
    if of_model:
        texts.append(of_model)
    texts += corrections
    if custom and custom.loss:
        texts.append(custom.loss_digest(features, outputs))
    covered = [*kinds, *_model_definitions(setup)]
    if hasattr(setup.own_loss, "__qualname__"):
        covered.append(setup.own_loss)
    texts += _user_code(setup).texts(covered)
    return Code(digest(*texts) if texts else "", of_model)
