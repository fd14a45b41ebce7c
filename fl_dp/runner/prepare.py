"""Everything that happens before training: load the data, check each job, and see what is done."""

import math
import subprocess
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

from fl_dp import __version__, terminal
from fl_dp.config.build import Setup
from fl_dp.config.sweep import run_name, varied
from fl_dp.data.dataset import Dataset
from fl_dp.engines.select import Request
from fl_dp.errors import UnavailableError
from fl_dp.identity import digest, own_code, value_key
from fl_dp.runner import display
from fl_dp.runner.packing import guess_seconds
from fl_dp.runner.stored import StoredJobs
from fl_dp.runner.task import Outcome, Task
from fl_dp.tracking.keys import GROUP_TAG, group_key
from fl_dp.tracking.runs import CODE_TAG, JOB_TAG
from fl_dp.tracking.store import FORMAT, Store


@dataclass
class Sweep:
    keys: list[str]  # what it varies
    tasks: list[Task] = field(default_factory=list)
    data: dict[str, Dataset] = field(default_factory=dict)
    outcomes: dict[Task, Outcome] = field(default_factory=dict)


def prepare(setups: Sequence[Setup]) -> Sweep:
    """Each job as a task, and the outcomes of those that are done. This writes nothing."""
    loaded = _load(setups)
    for warning in dict.fromkeys(setup.job.mechanism.warning for setup in loaded):
        terminal.warn(warning)

    sweep, seen = Sweep(varied(setups)), set()
    stored = {
        tracking: StoredJobs(Store.at(tracking.uri, str(tracking.experiment)))
        for tracking in dict.fromkeys(setup.tracking for setup in loaded)
    }
    for setup, (data, request) in loaded.items():
        jobs = stored[setup.tracking]
        identity, code = jobs.identify(setup, data)
        if (jobs.store, identity) in seen:  # with partition=column, `nodes` makes no difference
            continue
        seen.add((jobs.store, identity))
        earlier = jobs.runs[identity]
        task = Task(
            id=identity,
            name=run_name(setup, sweep.keys),
            job=setup.job,
            data_key=digest(
                setup.settings["dataset"], data.fingerprint, _code_of(type(setup.source))
            ),
            settings=setup.settings,
            params=setup.params,
            tags={JOB_TAG: identity, **_tags(setup, data, code.digest)},
            store=jobs.store,
            request=request,
            seconds=guess_seconds(setup.job, request, len(data.train), data.width),
            model_digest=code.of_model,
            replaces=frozenset(run.id for run in earlier if run.finished and setup.basics.rerun),
        )
        sweep.tasks.append(task)
        sweep.data[task.data_key] = data
    longest = max(task.seconds / task.job.rounds for task in sweep.tasks)
    sweep.tasks = [
        replace(task, ticks=math.ceil(50 * task.seconds / task.job.rounds / longest))
        for task in sweep.tasks
    ]
    runs = {jobs.store: jobs.runs for jobs in stored.values()}
    for task in sweep.tasks:
        earlier = runs[task.store][task.id]
        if len(earlier) == 1 and earlier[0].finished and not task.replaces:
            sweep.outcomes[task] = Outcome("skipped", earlier[0].id, earlier[0].metrics)
    return sweep


def register(sweep: Sweep) -> None:
    """Make the stores, and note in them what is about to run."""
    for store in dict.fromkeys(task.store for task in sweep.tasks):
        with store.create().reachable():
            store.add_to_plan((task.id, task.name) for task in sweep.tasks if task.store == store)


def _code_of(source: type) -> list[str]:
    return [source.__qualname__, *own_code([source])]


def _load(setups: Sequence[Setup]) -> dict[Setup, tuple[Dataset, Request]]:
    """Each job with its data, checked against it. A dataset is read once."""
    by_source = defaultdict(list)
    for setup in setups:
        by_source[value_key(setup.source)].append(setup)
    loaded: dict[Setup, tuple[Dataset, Request]] = {}
    missing = []
    for users in by_source.values():
        try:
            data = users[0].source.load()
        except UnavailableError as error:
            if not users[0].basics.skip_unavailable:
                raise
            missing.append(f"Skipping {len(users):,} jobs. {error}")
            continue
        display.describe(users[0].names["dataset"], data, users[0].source.synthetic)
        for validation in dict.fromkeys(setup.validation for setup in users):
            split = validation.set_aside(data, users[0].source.split_seed)
            if split.validation_rows:
                display.describe_validation(split)
            alike = [setup for setup in users if setup.validation == validation]
            loaded |= {setup: (split, request) for setup, request in _fitted(alike, split)}
    if not loaded:
        raise UnavailableError("\n".join(missing))
    for message in missing:
        terminal.warn(message)
    return loaded


def _fitted(setups: Sequence[Setup], data: Dataset) -> Iterator[tuple[Setup, Request]]:
    """Each job with its true number of clients, once it is known to suit the data."""
    models = {value_key(setup.job.model): setup.job.model for setup in setups}
    built = {key: model.build(data.width, len(data.classes)) for key, model in models.items()}
    counts: dict[object, int] = {}
    for setup in setups:
        job = setup.job
        if (key := (value_key(job.partition), job.nodes)) not in counts:
            counts[key] = job.partition.count(data, job.nodes)
            if about := job.partition.describe(data):
                terminal.say(f"  {about}")
        if counts[key] != job.nodes:
            setup = replace(setup, job=replace(job, nodes=counts[key]))
        setup.job.check(data)
        yield setup, job.request(built[value_key(job.model)])


def _tags(setup: Setup, data: Dataset, code: str) -> dict[str, str]:
    job = setup.job
    return {
        "format": str(FORMAT),
        "version": __version__,
        "commit": _commit(),
        "data.fingerprint": data.fingerprint,
        "data.synthetic": str(setup.source.synthetic).lower(),
        "privacy.unit": job.mechanism.unit,
        "privacy.guarantee": job.guarantee,
        "privacy.noise": "fresh" if job.seed is None else "seeded",
        **({CODE_TAG: code} if code else {}),
        **({"data.privileged": data.groups[data.privileged]} if data.groups else {}),
        **{
            GROUP_TAG + group_key(group): group
            for group in data.groups
            if group_key(group) != group
        },
    }


@cache
def _commit() -> str:
    """Of fl_dp's own checkout. An installed copy has none."""
    root = Path(__file__).parents[2]
    if not (root / ".git").exists():
        return "none"
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        described = subprocess.run(command, cwd=root, capture_output=True, text=True)
        return described.stdout.strip() or "none"
    except OSError:
        return "none"
