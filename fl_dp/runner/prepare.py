"""Turns loaded jobs into the specs that workers run, and finds those that are already done."""

import hashlib
import json
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cache
from pathlib import Path

from fl_dp import __version__
from fl_dp.config.jobs.guarantee import faults, guarantee_of
from fl_dp.config.jobs.names import run_name, varied
from fl_dp.config.jobs.setup import Setup
from fl_dp.config.jobs.short_names import short_names
from fl_dp.data.dataset import Dataset
from fl_dp.identity import digest, is_users, own_code
from fl_dp.runner.card import job_with_scores
from fl_dp.runner.estimating import estimates_schema
from fl_dp.runner.loading import Loaded
from fl_dp.runner.origins import Origins
from fl_dp.runner.packing import guess_seconds
from fl_dp.runner.spec import JobSpec, Outcome
from fl_dp.runner.stored import Code, StoredJobs
from fl_dp.tracking.experiment import colour_tag
from fl_dp.tracking.formats import FORMAT, PRIVACY_REVISION
from fl_dp.tracking.keys import spelling_tags
from fl_dp.tracking.origin import Origin, commit_in
from fl_dp.tracking.params import spell
from fl_dp.tracking.runs import (
    BASELINE_TAG,
    CODE_TAG,
    FAVOURABLE_TAG,
    FINGERPRINT_TAG,
    GUARANTEE_TAG,
    JOB_TAG,
    METHOD_TAG,
    METRICS_TAG,
    REVISION_TAG,
    ROLE_TAG,
    ROWS_TAG,
    SITES_TAG,
    StoredRun,
)
from fl_dp.tracking.store import LONGEST_NAME, Store

_NAME_TAG = "mlflow.runName"  # setting it renames a run
_MOST_TICKS = 50  # by which one round of the slowest job moves the progress bar

_Place = tuple[Store, str]  # an experiment, and a job's id in it


@dataclass
class Sweep:
    """A sweep's distinct jobs, with their data and the outcomes that are known so far."""

    keys: list[str]  # the settings that it varies
    specs: list[JobSpec] = field(default_factory=list)
    data: dict[str, Dataset] = field(default_factory=dict)  # by a spec's `data_key`
    spec_of: dict[Setup, JobSpec] = field(default_factory=dict)
    outcomes: dict[JobSpec, Outcome] = field(default_factory=dict)
    idle: set[str] = field(default_factory=set)  # axes whose values made some jobs the same
    # New tags for the runs of earlier sweeps, which this one names or labels otherwise.
    renamed: dict[JobSpec, dict[str, str]] = field(default_factory=dict)
    # The forecasts of the jobs in `specs`, which are not among them, and have `outcomes` too.
    forecasts: dict[JobSpec, JobSpec] = field(default_factory=dict)

    @property
    def stopped(self) -> str:
        """The reason why the machine left a job without a result, or "" if it left none."""
        reasons = (outcome.stopped for outcome in self.outcomes.values())
        return next(filter(None, reasons), "")


def prepare(loaded: dict[Setup, Loaded]) -> Sweep:
    """Make one spec for each distinct job, and give the finished ones the outcome `skipped`.

    `loaded` maps each job as it was asked for to the job as its data settled it.
    """
    sweep = Sweep(varied(list(loaded)))
    stored = {
        tracking: StoredJobs(Store.at(tracking.uri, str(tracking.experiment)))
        for tracking in dict.fromkeys(setup.tracking for setup in loaded)
    }
    origins = Origins()
    specs: dict[_Place, JobSpec] = {}
    places: dict[Setup, _Place] = {}
    first_asked: dict[_Place, Setup] = {}
    for asked, job in loaded.items():
        jobs = stored[job.setup.tracking]
        job_id, code = jobs.identify(job.setup, job.data)
        place = places[asked] = jobs.store, job_id
        first = first_asked.setdefault(place, asked)
        sweep.idle |= asked.stands_for
        if first is asked:
            origin = origins.of(job.setup, code.digest)
            specs[place] = _spec(job, job_id, code, origin, jobs, sweep.keys)
            sweep.data[specs[place].data_key] = job.data
        else:  # as for two copies of a file, or `nodes` with partition=column
            sweep.idle |= {k for k in asked.axes if first.params.get(k) != asked.params.get(k)}
            specs[place].tags.update(_name_tags(job.setup, specs[place].tags))

    for jobs in stored.values():
        setups = {
            job: loaded[asked].setup for (at, job), asked in first_asked.items() if at == jobs.store
        }
        runs_so_far = [run for of_job in jobs.runs.values() for run in of_job]
        for job_id, name in short_names(setups, sweep.keys, runs_so_far).items():
            specs[jobs.store, job_id] = replace(specs[jobs.store, job_id], short_name=name)

    slowest_round = max(spec.seconds / spec.job.rounds for spec in specs.values())
    for place, spec in specs.items():
        ticks = math.ceil(_MOST_TICKS * spec.seconds / spec.job.rounds / slowest_round)
        specs[place] = replace(spec, ticks=ticks)
    sweep.specs = list(specs.values())
    sweep.spec_of = {asked: specs[place] for asked, place in places.items()}

    runs = {jobs.store: jobs.runs for jobs in stored.values()}
    for spec in sweep.specs:
        _skip_if_finished(sweep, spec, runs[spec.store][spec.id])
    for asked, spec in sweep.spec_of.items():
        _label_again(sweep, spec, asked, runs[spec.store][spec.id])
    return sweep


def register(sweep: Sweep) -> None:
    """Create the sweep's stores, and note in each the jobs that will run in their own right."""
    for store in dict.fromkeys(spec.store for spec in sweep.specs):
        specs = (spec for spec in sweep.specs if spec.store == store and ROLE_TAG not in spec.tags)
        with store.create().reachable():
            store.add_to_plan([(spec.id, spec.name) for spec in specs])


def _spec(
    loaded: Loaded,
    job_id: str,
    code: Code,
    origin: Origin,
    jobs: StoredJobs,
    varied_keys: Sequence[str],
) -> JobSpec:
    setup, data, request = loaded
    folds = 0 if data.folds is None else data.folds.max() + 1
    finished = frozenset(run.id for run in jobs.runs[job_id] if run.finished)
    tags = _tags(setup, data, code.digest, jobs.fingerprint(setup, data))
    return JobSpec(
        id=job_id,
        name=run_name(setup, varied_keys),
        short_name="",  # which depends on the other jobs
        job=job_with_scores(setup),
        data_key=_data_key(setup, data),
        settings=setup.settings,
        params=setup.params,
        method=setup.shown["method"],
        tags={JOB_TAG: job_id, **origin.tags, **tags},
        store=jobs.store,
        request=request,
        seconds=guess_seconds(setup.job, request, len(data.train), data.width, folds),
        model_digest=code.of_model,
        own_code=any(map(is_users, setup.kinds)) or setup.params["model"] == "custom",
        faults=tuple(fault.fault for fault in faults(setup)),
        targets={
            group: f"{kind.__module__}.{kind.__qualname__}"
            for group, kind in setup.retargeted.items()
        },
        replaces=finished if setup.basics.rerun else frozenset(),
        origin=origin,
    )


def _skip_if_finished(sweep: Sweep, spec: JobSpec, runs: list[StoredRun]) -> None:
    """Skip a job whose only run is finished. With several runs, a worker must retire the others."""
    runs = [run for run in runs if not run.lost]
    if len(runs) != 1 or not runs[0].finished or spec.replaces:
        return
    (run,) = runs
    sweep.outcomes[spec] = Outcome("skipped", run.id, run.metrics)
    names = {tag: spec.tags.get(tag, "") for tag in (METHOD_TAG, BASELINE_TAG)}
    changed = {tag: text for tag, text in names.items() if run.tags.get(tag, "") != text}
    if changed and any(names.values()):
        sweep.renamed[spec] = changed


def _label_again(sweep: Sweep, spec: JobSpec, setup: Setup, runs: list[StoredRun]) -> None:
    """Note the user's tags and name that a job's run lacks, since an earlier sweep began it."""
    labels = _users_tags(setup)
    if setup.tracking.run_name is not None and ROLE_TAG not in spec.tags:
        labels[_NAME_TAG] = spec.short_name[:LONGEST_NAME]
    if any(not labels.items() <= run.tags.items() for run in runs):
        sweep.renamed[spec] = sweep.renamed.get(spec, {}) | labels


def _users_tags(setup: Setup) -> dict[str, str]:
    return {key: spell(value) for key, value in setup.tracking.tags.items()}


def _data_key(setup: Setup, data: Dataset) -> str:
    """Return a digest that is equal for jobs whose datasets are equal."""
    source = type(setup.source)
    encoding_varies = estimates_schema(setup) or data.encoding.is_expanded
    return digest(
        setup.settings["dataset"],
        data.fingerprint,
        [source.__qualname__, *own_code([source])],
        data.encoding.to_json() if encoding_varies else None,
        data.encoded,
        None if data.stretch is None else data.stretch.tolist(),
        _held_out_digest(data),
    )


def _held_out_digest(data: Dataset) -> str:
    """Return a digest of the held-out rows, classes and groups, or "" unless coins split the rows.

    It reveals nothing new, since the run stores all three.
    """
    if data.coins is None or data.held_out_rows is None:
        return ""
    rows = hashlib.sha256(data.held_out_rows.tobytes()).hexdigest()
    return digest(rows, data.classes, data.groups, data.privileged, data.train.blank is None)


def _name_tags(setup: Setup, tags: dict[str, str]) -> dict[str, str]:
    """Return the tags that name a job's methods and baselines, keeping the names in `tags`."""
    names_by_tag = {METHOD_TAG: setup.methods, BASELINE_TAG: setup.baselines}
    return {
        tag: "\n".join(dict.fromkeys([*tags.get(tag, "").splitlines(), *names]))
        for tag, names in names_by_tag.items()
        if names
    }


def _tags(setup: Setup, data: Dataset, code: str, fingerprint: str) -> dict[str, str]:
    job = setup.job
    tags = {
        **_users_tags(setup),
        "format": str(FORMAT),
        "version": __version__,
        "commit": _commit(),
        FINGERPRINT_TAG: fingerprint,
        "data.synthetic": str(setup.source.synthetic).lower(),
        "privacy.unit": setup.assembly.unit,
        "privacy.trust": job.trust.name,
        GUARANTEE_TAG: guarantee_of(setup),
        REVISION_TAG: str(PRIVACY_REVISION),
        "privacy.noise": "fresh" if job.seed is None else "seeded",
        **setup.tags,
        **_name_tags(setup, {}),
        **spelling_tags(data.groups),
        **colour_tag(job.privacy.epsilon if setup.assembly.private else math.inf),
    }
    if held_out := _held_out_digest(data):
        tags[ROWS_TAG] = held_out
    if data.about_sites:
        tags[SITES_TAG] = data.about_sites
    if declared := [asdict(metric) for metric in job.metrics.declared]:
        tags[METRICS_TAG] = json.dumps(declared, ensure_ascii=False)
    if setup.role:
        tags[ROLE_TAG] = setup.role
    if data.favourable == 0:
        tags[FAVOURABLE_TAG] = data.classes[0]
    if code:
        tags[CODE_TAG] = code
    if data.groups:
        tags["data.privileged"] = data.groups[data.privileged]
    return tags


@cache
def _commit() -> str:
    """Return the commit of fl_dp's own checkout, or "none" for an installed copy."""
    root = Path(__file__).parents[2]
    if not (root / ".git").exists():
        return "none"
    return commit_in(root) or "none"
