"""The settings that a site takes. Each is a plain value, and none names code.

A site takes any algorithm, constraint and task that comes with fl_dp, by its name, as long as the
clients have nothing to do for it but DP-SGD and queries.
"""

import re
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from pydantic import AfterValidator, Field, TypeAdapter, ValidationError

from fl_dp.cohort.layout import By
from fl_dp.config.composing.composer import Composer
from fl_dp.config.jobs.setup import Setup
from fl_dp.config.parsing.overrides import Axes
from fl_dp.config.parsing.study_file import read_study
from fl_dp.config.sweeps.sweep import plan_sweep
from fl_dp.data.exposure import MUST_BE_DECLARED
from fl_dp.data.reading import cells
from fl_dp.data.settings import listed
from fl_dp.errors import FlDpError, require
from fl_dp.federated.parts import Participation
from fl_dp.network.wire import RefusalError
from fl_dp.tracking.params import neutral_values

Settings = dict[str, Any]
SITE_COLUMN = "site_file"
SITES = "sites"  # in a study's file and in an approval, the names of the sites that take part
DESCRIBE = "describe"  # in a study that only describes the cohort, what that is divided by


def _inert(text: str) -> str:
    """Refuse text that Hydra would take for an interpolation or a special key."""
    if "${" in text or re.fullmatch(r"_\w+_|\?\?\?", text):
        raise ValueError("Hydra would act on it")
    return text


_Name = Annotated[str, Field(max_length=200), AfterValidator(_inert)]
_Number = Annotated[float, Field(gt=-1e30, lt=1e30)]
_Share = Annotated[float, Field(ge=0, le=1)]
_Count = Annotated[int, Field(ge=1, le=10_000)]
_Value = _Name | bool | int | _Number
_Names = _Name | list[_Name] | None
_Values = _Value | list[_Value] | None
_Cuts = dict[_Name, list[_Number]] | None
_Auto = Literal["auto"]
_Option = Annotated[str, Field(pattern=r"^[a-z][a-z0-9_]{0,63}$")]  # the name of a file in conf/

_METHODS = "algorithm", "constraint"
_SETTING_OF_METHOD = _Option | bool | int | _Number  # which the method's own class then checks

_TYPES: dict[str, Any] = {
    "epsilon": _Number,
    "rounds": _Count,
    "calibration": Literal["auto", "none"],
    "privacy.delta": _Share | _Auto,
    "privacy.clip_norm": Annotated[float, Field(ge=1e-3, le=1e3)] | _Auto,
    "privacy.accountant": Literal["pld", "rdp"],
    "trust": Literal["local", "secure_sum"],
    "trust.colluders": _Count,
    "trust.steps": _Count | None,
    "model": Literal["logistic", "additive", "mlp"],
    "model.hidden": Annotated[list[Annotated[int, Field(le=512)]], Field(max_length=3)],
    "model.activation": Literal["relu", "tanh"],
    "model.knots": _Count | _Auto,
    "model.smoothing": _Number | _Auto,
    "model.balance": bool,
    "algorithm": _Option,
    "constraint": _Option,
    "training.lr": _Share | _Auto,
    "training.batch_size": Annotated[int, Field(le=10**9)],
    "training.local_epochs": _Count | _Auto,
    "training.local_steps": _Count | None,
    "training.l2": _Share,
    "training.average": _Share,
    "training.schedule": Literal["constant", "linear", "cosine"],
    "training.warmup": _Share,
    "training.class_weights": list[_Number] | None,
    "dataset.task": _Option,
    "dataset.target": _Name,
    "dataset.features": list[_Name],
    **{f"dataset.{k}": _Name | None for k in ("event", "person", "exposure")},
    "dataset.reference": dict[_Name, _Value] | None,
    **{f"dataset.{k}": _Names for k in ("protected", "dates")},
    **{f"dataset.{k}": _Values for k in ("positive", "privileged", "favourable")},
    **{f"dataset.{k}": _Cuts for k in ("bounds", "bands", "knots")},
    "dataset.categories": dict[_Name, list[_Value]],
    "dataset.missing": dict[_Name, _Values] | _Values,
    "dataset.horizons": _Number | list[_Number] | None,
    "dataset.one_vs_rest": bool,
    "dataset.test_fraction": _Share,
}
# The same for every run on real sites.
FIXED: Settings = {
    "dataset": "table",
    "dataset.path": "(each site's own file)",
    "dataset.schema": "declared",
    "partition": "column",
    "partition.column": SITE_COLUMN,
    "seed": None,
}

# These say how a simulation reads, deals and examines its table, so real sites do not use them.
_OF_SIMULATION = "partition", "nodes", "seed", "device", "engine", "audit", "baselines", "report"
_OF_READING = (
    *("path", "test_path", "columns", "encoding", "sheet", "member", "decimal", "date_order"),
    *("split", "split_seed", "folds", "schema", "coarsen", "client_column", "hold_out"),
    *("drop", "log_counts", "validation_fraction", "map", "differs"),
)


def study_for_sites(axes: Axes) -> tuple[Setup, Settings]:
    """The one job of a study's file, and its settings as they are sent to and approved by sites."""
    described = {DESCRIBE: axes[DESCRIBE][0]} if DESCRIBE in axes else {}
    setups = plan_sweep(Composer.standalone(), _for_sites(_of_the_job(without_sites(axes))))
    if len(setups) > 1:
        raise FlDpError(f"These settings make {len(setups):,} jobs, and real sites run one.")
    (setup,) = setups
    require(not setup.basics.rerun, "rerun", "true", "sites answer a study only once.")
    advice = "real sites train only with DP, at a finite epsilon."
    require(setup.assembly.private, "epsilon", "inf", advice)
    return setup, described | _settings_of(setup)


def settings_to_approve(study: Path) -> Settings:
    """The settings in a study's file that a site has been sent.

    The file comes from outside, so it is refused before it is composed if it names any code or
    folder of settings, or has text that Hydra would act on.
    """
    search_path = list(sys.path)
    axes = read_study(study)
    sys.path[:] = search_path  # to which a study adds its folder, for the classes that it names
    for key, values in axes.items():
        if key in ("config_dir", "experiment") or key.startswith("hydra"):
            raise _unsupported(key, values[0])
        names_code = key == "training.loss" or (key == "training.augment" and any(values))
        if names_code or re.search(r"_target_|\$\{", repr([key, values])):
            raise _unsupported(key, values[0])
    sites = {SITES: in_order(map(str, axes[SITES]))} if SITES in axes else {}
    return study_for_sites(axes)[1] | sites


def in_order(sites: Iterable[str]) -> list[str]:
    """The sites' names as the terms list them."""
    return sorted(set(sites), key=cells.fold)


def without_sites(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings of the job alone."""
    return {key: value for key, value in settings.items() if key != SITES}


def _of_the_job(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key != DESCRIBE}


def setup_of(settings: Mapping[str, Any], further: Axes | None = None) -> Setup:
    """The job that a study's settings describe. It refuses any that a site does not take.

    It reads no file of the user's, so its errors may be sent to the coordinator.
    """
    if DESCRIBE in settings and settings[DESCRIBE] not in get_args(By):
        raise _unsupported(DESCRIBE, settings[DESCRIBE])
    settings = _of_the_job(settings)
    for key, value in settings.items():
        is_of_method = re.fullmatch(rf"({'|'.join(_METHODS)})\.(?!name$|tuned$)[a-z]\w*", key)
        try:
            kind: Any = _SETTING_OF_METHOD if is_of_method else _TYPES[key]
            TypeAdapter(kind).validate_python(value, strict=True)
        except (KeyError, ValidationError):
            raise _unsupported(key, value) from None
    axes = {key: [value] for key, value in {**settings, **FIXED}.items()} | (further or {})
    try:
        (setup,) = plan_sweep(Composer.standalone(), axes)
    except FlDpError as error:
        raise RefusalError(str(error)) from None

    algorithm, parts = setup.job.algorithm, setup.assembly.parts
    if algorithm.participation < 1:
        raise _unsupported("algorithm.participation", algorithm.participation)
    keeps_own_models = parts.finetuning or not algorithm.aggregates
    if keeps_own_models or parts.postprocessors or parts.participation != Participation():
        raise _unsupported("algorithm", setup.names["algorithm"])
    if parts.of_a_step.are_set:
        raise RefusalError(
            "Real sites do not take a clip rule, a client optimiser or correlated noise, since a "
            "site keeps no memory from one round to the next."
        )
    return setup


def _settings_of(setup: Setup) -> Settings:
    """A job's settings as a site takes them. It refuses a job that they do not wholly describe."""
    tree, settings = setup.settings, {}
    for key in _TYPES:
        section, _, name = key.partition(".")
        values = tree[section] if isinstance(tree[section], dict) else {"name": tree[section]}
        value = values.get(name or "name")
        if value is not None or (key == "trust.steps" and name in values):
            settings[key] = value
    if not setup.job.training.is_scheduled:  # so that earlier approvals still match
        del settings["training.schedule"], settings["training.warmup"]
    for group in _METHODS:
        neutral = neutral_values(type(setup.part(group)))
        for name, value in tree[group].items():
            if name != "name" and (name, value) not in neutral.items():
                settings[f"{group}.{name}"] = value
    as_sites_see_it = setup_of(settings).identifying
    identifying = setup.identifying
    if differing := [key for key, text in identifying.items() if as_sites_see_it.get(key) != text]:
        # Name a setting that the user gave, and not a default or a null that follows from it.
        typed = [key for key in differing if key in setup.axes and identifying[key] != "null"]
        key = (typed or differing)[0]
        raise _unsupported(key, identifying[key])
    for group in setup.retargeted:
        raise _unsupported(f"{group}._target_", "...")
    return settings


def _is_of_simulation(key: str) -> bool:
    section, name, *_ = [*key.split("."), ""]
    return section in _OF_SIMULATION or (section == "dataset" and name in _OF_READING)


def _for_sites(axes: Axes) -> Axes:
    """The settings without those of a simulation, and with the features and the task stated."""
    advice = "each site has a table; name its columns, with dataset=table."
    require(
        axes.get("dataset", ["table"]) == ["table"], "dataset", axes.get("dataset", [""])[0], advice
    )
    kept = {key: values for key, values in axes.items() if not _is_of_simulation(key)}
    kept |= {key: [value] for key, value in FIXED.items()}
    first = plan_sweep(Composer.standalone(), kept)[0]
    source = first.source
    if source.features is None:
        roles = [cells.fold(column) for column in (source.target, first.schema.event)]
        declared = [c for c in {**source.bounds, **source.categories} if cells.fold(c) not in roles]
        require(declared, "dataset.features", "null", "name the columns that the sites train on.")
        kept["dataset.features"] = [declared]
    elif not isinstance(source.features, tuple):
        kept["dataset.features"] = [[source.features]]
    if (exposure := first.schema.exposure) is not None:
        is_declared = cells.fold(exposure) in map(cells.fold, [*source.bounds, *source.categories])
        require(is_declared, "dataset.exposure", exposure, MUST_BE_DECLARED)
        features = listed(source.features) or kept["dataset.features"][0]
        if cells.fold(exposure) not in map(cells.fold, features):
            kept["dataset.features"] = [[*features, exposure]]
    if first.schema.task == "auto":
        bounded = cells.fold(source.target) in map(cells.fold, source.bounds)
        kept["dataset.task"] = ["regression" if bounded else "classification"]
    return kept


def _unsupported(key: str, value: object) -> RefusalError:
    return RefusalError(f"{f'{key}={value}'[:200]}: real sites do not take this.")
