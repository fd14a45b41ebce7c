"""Everything that happens before training: load the data, check each job, and see what is done."""

import math
import subprocess
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any, cast

from fl_dp import __version__
from fl_dp.config.build import Setup
from fl_dp.config.sweep import run_name, varied
from fl_dp.data.dataset import Dataset
from fl_dp.engines.select import device_of
from fl_dp.errors import UnavailableError
from fl_dp.identity import digest, own_code
from fl_dp.runner import terminal
from fl_dp.runner.packing import round_cost
from fl_dp.runner.recorder import finished
from fl_dp.runner.task import Outcome, Task
from fl_dp.tracking.keys import GROUP_TAG, group_key
from fl_dp.tracking.store import FORMAT, JOB_TAG, Store


@dataclass
class Sweep:
    keys: list[str]  # what it varies
    tasks: list[Task] = field(default_factory=list)
    data: dict[str, Dataset] = field(default_factory=dict)
    outcomes: dict[Task, Outcome] = field(default_factory=dict)


def prepare(setups: Sequence[Setup], local: bool) -> Sweep:
    if local:
        for setup in setups:
            device_of(setup.job)
    loaded = _load(setups)
    for warning in dict.fromkeys(setup.job.mechanism.warning for setup in loaded):
        terminal.warn(warning)

    sweep = Sweep(varied(setups))
    stores = {
        tracking: Store.at(tracking.uri, str(tracking.experiment)).create()
        for tracking in dict.fromkeys(setup.tracking for setup in loaded)
    }
    runs = defaultdict(list)
    for store in stores.values():
        with store.reachable():
            for run in store.runs():
                runs[store, run.data.tags.get(JOB_TAG)].append(run)
    costs = {s: round_cost(s.job, len(data.train), data.width) for s, data in loaded.items()}
    longest, seen = max(costs.values()), set()
    for setup, data, code in _with_code(loaded):
        task = _task(setup, data, code, run_name(setup, sweep.keys), stores[setup.tracking])
        if (task.store, task.id) in seen:  # with partition=column, `nodes` makes no difference
            continue
        seen.add((task.store, task.id))
        earlier = runs[task.store, task.id]
        stale = [run.info.run_id for run in earlier if finished(run) and setup.basics.rerun]
        task = replace(
            task, replaces=frozenset(stale), ticks=math.ceil(50 * costs[setup] / longest)
        )
        sweep.tasks.append(task)
        sweep.data[task.data_key] = data
        if len(earlier) == 1 and finished(earlier[0]) and not stale:
            sweep.outcomes[task] = Outcome(
                "skipped", earlier[0].info.run_id, earlier[0].data.metrics
            )
    for store in stores.values():
        with store.reachable():
            store.add_to_plan((task.id, task.name) for task in sweep.tasks if task.store == store)
    return sweep


def _load(setups: Sequence[Setup]) -> dict[Setup, Dataset]:
    """Each job with its data, checked against it. A dataset is read once."""
    by_source = defaultdict(list)
    for setup in setups:
        by_source[repr(setup.settings["dataset"])].append(setup)
    loaded: dict[Setup, Dataset] = {}
    missing = []
    for users in by_source.values():
        try:
            data = users[0].source.load()
        except UnavailableError as error:
            if not users[0].basics.skip_unavailable:
                raise
            missing.append(f"Skipping {len(users):,} jobs. {error}")
            continue
        terminal.describe(users[0].names["dataset"], data, users[0].source.synthetic)
        loaded |= dict.fromkeys(_fitted(users, data), data)
    if not loaded:
        raise UnavailableError("\n".join(missing))
    for message in missing:
        terminal.warn(message)
    return loaded


def _fitted(setups: Sequence[Setup], data: Dataset) -> Iterator[Setup]:
    """Each job with its true number of clients, once it is known to suit the data."""
    for model in {repr(setup.job.model): setup.job.model for setup in setups}.values():
        model.build(data.width, len(data.classes))
    counts: dict[object, int] = {}
    for setup in setups:
        job = setup.job
        if (key := (repr(job.partition), job.nodes)) not in counts:
            counts[key] = job.partition.count(data, job.nodes)
            if about := job.partition.describe(data):
                terminal.say(f"  {about}")
        if counts[key] != job.nodes:
            setup = replace(setup, job=replace(job, nodes=counts[key]))
        setup.job.check(data)
        yield setup


def _with_code(loaded: dict[Setup, Dataset]) -> Iterator[tuple[Setup, Dataset, str]]:
    """Adds a digest of the user's code that the job names; empty if it names none.

    A custom model is built and run for its digest, so jobs with the same parts share one.
    """
    codes: dict[object, str] = {}
    for setup, data in loaded.items():
        job, sizes = setup.job, (data.width, len(data.classes))
        parts = setup.source, job.partition, job.mechanism, job.algorithm, job.audit, job.model
        kinds = tuple(map(type, parts))
        factory = getattr(job.model, "factory", None)  # two may have one name
        if (key := (kinds, factory, repr(job.model), sizes)) not in codes:
            texts = own_code(kinds)
            texts += [] if job.model.dense else [cast(Any, job.model).digest(*sizes)]
            codes[key] = digest(*texts) if texts else ""
        yield setup, data, codes[key]


def _task(setup: Setup, data: Dataset, code: str, name: str, store: Store) -> Task:
    job, source = setup.job, type(setup.source)
    identity = digest(setup.params, data.fingerprint, code)
    tags = {
        JOB_TAG: identity,
        "format": str(FORMAT),
        "version": __version__,
        "commit": _commit(),
        "data.fingerprint": data.fingerprint,
        "data.synthetic": str(source.synthetic).lower(),
        "privacy.unit": job.mechanism.unit,
        "privacy.guarantee": job.guarantee,
        "privacy.noise": "fresh" if job.seed is None else "seeded",
        **({"job.code": code} if code else {}),
        **({"data.privileged": data.groups[data.privileged]} if data.groups else {}),
        **{
            GROUP_TAG + group_key(group): group
            for group in data.groups
            if group_key(group) != group
        },
    }
    data_key = digest(setup.settings["dataset"], data.fingerprint, own_code([source]))
    return Task(identity, name, job, data_key, setup.settings, setup.params, tags, store)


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
