"""Turns loaded jobs into specs, and sees which are done."""

import hashlib
import json
import math
import subprocess
from dataclasses import asdict, dataclass, field, replace
from functools import cache
from pathlib import Path

from fl_dp import __version__
from fl_dp.config.jobs.guarantee import faults, guarantee_of
from fl_dp.config.jobs.names import run_name, short_name, varied
from fl_dp.config.jobs.setup import Setup
from fl_dp.config.tune import Trial
from fl_dp.data.dataset import Dataset
from fl_dp.identity import digest, is_users, own_code
from fl_dp.runner.estimating import schema_estimator
from fl_dp.runner.loading import Loaded
from fl_dp.runner.packing import guess_seconds
from fl_dp.runner.spec import JobSpec, Outcome
from fl_dp.runner.stored import StoredJobs
from fl_dp.tracking.experiment import colour_tag
from fl_dp.tracking.formats import FORMAT
from fl_dp.tracking.keys import spelling_tags
from fl_dp.tracking.runs import (
    BASELINE_TAG,
    CODE_TAG,
    FAVOURABLE_TAG,
    FINGERPRINT_TAG,
    JOB_TAG,
    METHOD_TAG,
    METRICS_TAG,
    ROLE_TAG,
    ROWS_TAG,
    SITES_TAG,
)
from fl_dp.tracking.store import Store


@dataclass
class Sweep:
    keys: list[str]  # what it varies
    specs: list[JobSpec] = field(default_factory=list)
    data: dict[str, Dataset] = field(default_factory=dict)
    spec_of: dict[Setup, JobSpec] = field(default_factory=dict)
    outcomes: dict[JobSpec, Outcome] = field(default_factory=dict)
    idle: set[str] = field(default_factory=set)  # axes whose values made some jobs the same
    renamed: dict[JobSpec, dict[str, str]] = field(default_factory=dict)  # tags that old runs lack

    @property
    def stopped(self) -> str:
        """Why a job has no result, if the machine stopped any."""
        reasons = (self.outcomes[spec].stopped for spec in self.specs)
        return next(filter(None, reasons), "")


def prepare(loaded: dict[Setup, Loaded]) -> Sweep:
    """Each job as a spec, and the outcomes of those that are done."""
    sweep = Sweep(varied(list(loaded)))
    specs: dict[tuple[Store, str], JobSpec] = {}
    places = {}
    firsts: dict[tuple[Store, str], Setup] = {}
    stored = {
        tracking: StoredJobs(Store.at(tracking.uri, str(tracking.experiment)))
        for tracking in dict.fromkeys(setup.tracking for setup in loaded)
    }
    for asked, (setup, data, request) in loaded.items():
        jobs = stored[setup.tracking]
        identity, code = jobs.identify(setup, data)
        places[asked] = jobs.store, identity
        first = firsts.setdefault(places[asked], asked)
        sweep.idle |= asked.stands_for
        if first is not asked:  # as for two copies of a file, or `nodes` with partition=column
            sweep.idle |= {k for k in asked.axes if first.params.get(k) != asked.params.get(k)}
            tags = specs[places[asked]].tags
            tags |= _names(setup, tags)
            continue
        earlier = jobs.runs[identity]
        spec = JobSpec(
            id=identity,
            name=run_name(setup, sweep.keys),
            short_name=short_name(setup, sweep.keys),
            job=setup.job,
            data_key=digest(
                setup.settings["dataset"],
                data.fingerprint,
                _code_of(type(setup.source)),
                data.encoding.to_json()
                if schema_estimator(setup) or data.encoding.is_expanded
                else None,
                data.encoded,
                _rows_of(data),
            ),
            settings=setup.settings,
            params=setup.params,
            method=setup.shown["method"],
            tags={
                JOB_TAG: identity,
                **_tags(setup, data, code.digest, jobs.fingerprint(setup, data)),
            },
            store=jobs.store,
            request=request,
            seconds=guess_seconds(
                setup.job,
                request,
                len(data.train),
                data.width,
                0 if data.folds is None else data.folds.max() + 1,
            ),
            model_digest=code.of_model,
            own_code=any(map(is_users, setup.kinds)) or setup.params["model"] == "custom",
            faults=tuple(each.fault for each in faults(setup)),
            targets={g: f"{k.__module__}.{k.__qualname__}" for g, k in setup.retargeted.items()},
            replaces=frozenset(run.id for run in earlier if run.finished and setup.basics.rerun),
        )
        specs[places[asked]] = spec
        sweep.data[spec.data_key] = data
    longest = max(spec.seconds / spec.job.rounds for spec in specs.values())
    for place, spec in specs.items():
        specs[place] = replace(spec, ticks=math.ceil(50 * spec.seconds / spec.job.rounds / longest))
    sweep.specs, sweep.spec_of = list(specs.values()), {s: specs[at] for s, at in places.items()}
    runs = {jobs.store: jobs.runs for jobs in stored.values()}
    for spec in sweep.specs:
        earlier = [run for run in runs[spec.store][spec.id] if not run.lost]
        if len(earlier) == 1 and earlier[0].finished and not spec.replaces:
            sweep.outcomes[spec] = Outcome("skipped", earlier[0].id, earlier[0].metrics)
            names = {key: spec.tags.get(key, "") for key in (METHOD_TAG, BASELINE_TAG)}
            stale = {
                key: text for key, text in names.items() if earlier[0].tags.get(key, "") != text
            }
            if stale and any(names.values()):
                sweep.renamed[spec] = stale
    return sweep


def register(sweep: Sweep) -> None:
    """Make the stores, and note in them what is about to run."""
    for store in dict.fromkeys(spec.store for spec in sweep.specs):
        with store.create().reachable():
            own = [spec for spec in sweep.specs if spec.store == store]
            store.add_to_plan((spec.id, spec.name) for spec in own if ROLE_TAG not in spec.tags)


def _names(setup: Setup, so_far: dict[str, str]) -> dict[str, str]:
    own = {METHOD_TAG: setup.methods, BASELINE_TAG: setup.baselines}
    return {
        tag: "\n".join(dict.fromkeys([*so_far.get(tag, "").splitlines(), *names]))
        for tag, names in own.items()
        if names
    }


def _rows_of(data: Dataset) -> str:
    """With coins, equal for the same held-out rows, classes and groups. The run stores all
    three."""
    if data.coins is None or data.held_out_rows is None:
        return ""
    rows = hashlib.sha256(data.held_out_rows.tobytes()).hexdigest()
    return digest(rows, data.classes, data.groups, data.privileged, data.train.blank is None)


def _code_of(source: type) -> list[str]:
    return [source.__qualname__, *own_code([source])]


def _tags(setup: Setup, data: Dataset, code: str, fingerprint: str) -> dict[str, str]:
    job, declared = setup.job, [asdict(metric) for metric in setup.job.metrics.declared]
    return {
        "format": str(FORMAT),
        "version": __version__,
        "commit": _commit(),
        FINGERPRINT_TAG: fingerprint,
        "data.synthetic": str(setup.source.synthetic).lower(),
        "privacy.unit": setup.assembly.unit,
        "privacy.trust": job.trust.name,
        "privacy.guarantee": guarantee_of(setup),
        "privacy.noise": "fresh" if job.seed is None else "seeded",
        **({ROWS_TAG: rows} if (rows := _rows_of(data)) else {}),
        **({SITES_TAG: fewer} if (fewer := data.about_sites) else {}),
        **setup.tags,
        **({METRICS_TAG: json.dumps(declared, ensure_ascii=False)} if declared else {}),
        **_names(setup, {}),
        **({ROLE_TAG: "trial"} if isinstance(setup.tune, Trial) else {}),
        **({FAVOURABLE_TAG: data.classes[0]} if data.favourable == 0 else {}),
        **({CODE_TAG: code} if code else {}),
        **({"data.privileged": data.groups[data.privileged]} if data.groups else {}),
        **spelling_tags(data.groups),
        **colour_tag(job.privacy.epsilon if setup.assembly.private else math.inf),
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
