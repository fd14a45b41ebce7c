"""A checked job, with the settings that describe it."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, cast

from fl_dp.accounting.budget import Privacy
from fl_dp.config.composing.composer import Composer, Tree
from fl_dp.config.composing.construct import Basics, Tracking
from fl_dp.config.tune import GridSearch, NoTuning, Trial
from fl_dp.data.encoding.encoder_settings import Encoder
from fl_dp.data.encoding.schema import Schema
from fl_dp.data.partitions import Group, Partition
from fl_dp.data.source import Source
from fl_dp.data.splitting.validation import Validation
from fl_dp.errors import FlDpError
from fl_dp.federated.assembly import Assembly
from fl_dp.federated.job import Job
from fl_dp.identity import is_users
from fl_dp.needs import name_of
from fl_dp.tracking.formats import neutral_params
from fl_dp.tracking.params import flatten, neutral_values, plain

if TYPE_CHECKING:
    from fl_dp.models.custom import Custom

# The settings outside any section that are fields of `Job`.
OF_JOB = ("nodes", "rounds", "seed", "calibration", "local_metrics", "device", "engine")
PATHS = ("dataset.path", "dataset.test_path")

# Their order is part of a job's id.
_PART_GROUPS = (
    *("dataset", "partition", "mechanism", "algorithm", "audit", "model"),
    *("decision", "metrics", "constraint", "task", "trust"),
)
# A user's class in any other group may read any of the job's settings.
_BLIND_GROUPS = ("dataset", "partition", "model")


@dataclass(frozen=True, eq=False)
class Setup:
    """A `Job`, with how its table is read, where its run is stored, and how it was asked for."""

    job: Job
    source: Source
    validation: Validation
    schema: Schema
    names: dict[str, str]  # the option chosen from each group
    basics: Basics
    tracking: Tracking
    axes: tuple[str, ...]  # the keys that the sweep set
    known: frozenset[str]  # the keys that this job has
    unused: frozenset[str]  # the keys that were set, and that it does not have
    retargeted: dict[str, type]  # the classes that `_target_` put in place of an option's own
    tune: NoTuning | GridSearch | Trial
    encoder: Encoder
    vary: Callable[[Tree], "Setup"]  # the same job with some settings changed
    composer: Composer  # which read the job's YAML files
    stated_unit: bool = False  # whether `privacy.unit` was given
    tags: dict[str, str] = field(default_factory=dict)  # for its run, besides the usual ones
    pinned: tuple[str, ...] = ()  # the keys that make it a baseline, which tuning leaves alone
    is_forecast: bool = False  # whether it only foretells another job's release
    methods: tuple[str, ...] = ()  # the named methods that make this job
    baselines: tuple[str, ...] = ()  # and the named baselines
    stands_for: frozenset[str] = frozenset()  # keys in which jobs that are merged into it differed

    @property
    def assembly(self) -> Assembly:
        """The job's parts, put together and checked."""
        return self.job.assembly

    @property
    def role(self) -> str:
        """What the job is to another: its "trial" or its "forecast". Most jobs have no role."""
        if isinstance(self.tune, Trial):
            return "trial"
        return "forecast" if self.is_forecast else ""

    def part(self, group: str) -> Any:
        """Return the object that was built from a group's settings."""
        beside_job = {"dataset": self.source, "tune": self.tune, "encoder": self.encoder}
        return beside_job[group] if group in beside_job else getattr(self.job, group)

    def typed(self, group: str) -> str:
        """Return the setting by which the user chose a group's part, as in "algorithm=mr_mtl"."""
        if kind := self.retargeted.get(group):
            return f"{group}._target_={kind.__module__}.{kind.__qualname__}"
        return f"{group}={self.names[group]}"

    @property
    def kinds(self) -> tuple[type, ...]:
        """The classes of the parts whose code decides the job's result."""
        return tuple(type(self.part(group)) for group in _PART_GROUPS)

    @property
    def encodes(self) -> bool:
        """Whether an encoder reads any of the job's rows."""
        return bool(self.schema.text or self.schema.images or self.encoder.pretrained)

    @property
    def custom_model(self) -> "Custom | None":
        """The job's model if it is a PyTorch module: a user's, or the built-in CNN."""
        return None if self.job.model.dense else cast("Custom", self.job.model)

    @property
    def own_loss(self) -> Any:
        """The loss that the user gave as `training.loss`, or None."""
        return self.custom_model.loss if self.custom_model else None

    @cached_property
    def settings(self) -> Tree:
        """All the settings that decide the result, as the run's config.yaml has them."""
        job, reads = self.job, self.assembly.reads
        tree: Tree = {"epsilon": job.privacy.epsilon if "epsilon" in reads else math.inf}
        if "noise_multiplier" in reads:
            tree["epsilon"] = None
        tree |= {key: getattr(job, key) for key in OF_JOB}
        tree["calibration"] = "auto" if self.assembly.calibration_share else "none"
        for group, name in self.names.items():
            tree[group] = {"name": name, **plain(self.part(group))}
        tree["dataset"] = self._dataset_settings()
        if not self.encodes:
            tree["encoder"] = {"name": "auto"}
        if not self.assembly.steps_together:
            tree["trust"].pop("steps", None)
        if custom := self.custom_model:
            named = {"name": "custom", "_target_": custom.target}
            tree["model"] = ({"name": "cnn"} if custom.built_in else named) | custom.arguments
        tree["privacy"] = self._privacy_settings()
        if "privacy.clip_norm" in self.ignored:  # a number would suggest that something is clipped
            tree["privacy"]["clip_norm"] = None
        tree["training"] = plain(job.training)
        if augment := job.training.augment:
            tree["training"]["augment"] = augment.setting
        if self.own_loss:
            from fl_dp.models.adapters import name_of

            tree["training"]["loss"] = name_of(self.own_loss)
        for section, name in (key.split(".") for key in job.automatic):
            if tree[section][name]:  # one that no part reads stays null
                tree[section][name] = "auto"
        return tree

    def _dataset_settings(self) -> Tree:
        settings = {"name": self.names["dataset"], **plain(self.source)}
        settings.pop("frame", None)
        for name, neutral in neutral_values(type(self.source)).items():
            if settings[name] == neutral:  # so that the dataset's jobs keep their ids
                del settings[name]
        further = plain(self.validation) | plain(self.schema)
        return settings | {key: value for key, value in further.items() if key not in settings}

    def _privacy_settings(self) -> Tree:
        """Return the `privacy` section. A setting that no part reads is neutral, or else None."""
        neutral = neutral_values(Privacy)
        return {
            key: value if key in self.assembly.reads else neutral.get(key)
            for key, value in plain(self.job.privacy).items()
            if key != "epsilon"
        }

    @cached_property
    def params(self) -> dict[str, str]:
        """The settings as MLflow's params, with the keys that a user types."""
        flat = flatten(self.settings)
        return {"encoder.name" if key == "encoder.model" else key: v for key, v in flat.items()}

    @cached_property
    def shown(self) -> dict[str, str]:
        """The params, with the names of the job's methods and baselines under `method`."""
        return self.params | {"method": " = ".join(self.methods + self.baselines) or "null"}

    @property
    def unread(self) -> dict[str, str]:
        """What a dry run shows in place of the settings that only the table can settle."""
        counts_itself = type(self.job.partition).count not in (Partition.count, Group.count)
        return {"nodes": "(from the data)"} if counts_itself else {}

    @cached_property
    def ignored(self) -> frozenset[str]:
        """The keys of the params that make no difference to the result."""
        readers = (type(self.part(group)) for group in _PART_GROUPS if group not in _BLIND_GROUPS)
        if any(map(is_users, readers)):
            return frozenset()
        keys = set()
        if not self.assembly.private:
            keys |= {"privacy.delta", "privacy.accountant", "privacy.composition"}
            if not self.assembly.clips:
                keys.add("privacy.clip_norm")
        if self.assembly.parts.estimator:
            keys |= {f"training.{name}" for name in plain(self.job.training)}
            keys.add("algorithm.weighting")
            if self.assembly.steps_together:
                keys.add("trust.steps")
            if hasattr(self.job.model, "smoothing"):
                keys.add("model.smoothing")
        if self.assembly.parts.solver:
            keys |= {"training.lr", "training.batch_size", "training.local_epochs"}
        return frozenset(keys)

    @cached_property
    def identifying(self) -> dict[str, str]:
        """The params that go into the job's id, wherever it runs and wherever its data lies.

        Later settings at their neutral values are left out, and ignored ones are null.
        """
        neutral = neutral_params(self.params, self.job.mechanism.unit)
        params = {key: text for key, text in self.params.items() if neutral.get(key) != text}
        params.pop("dataset.differs", None)  # which only answers a check
        params["device"] = "auto"
        if self.is_forecast:  # or a job that the user asks for could be hidden as a forecast
            params["role"] = "forecast"
        if self.job.model.dense and self.job.engine == "lanes":  # which `auto` takes for it
            params["engine"] = "auto"
        blank = self.ignored
        if type(self.source).load is Source.load:  # which knows a table by its fingerprint
            blank |= set(PATHS)
        return {key: "null" if key in blank else text for key, text in params.items()}

    def key(self, but: str = "") -> Hashable:
        """Return a key that is equal for the same job in the same experiment.

        The setting `but` may differ. The key holds only within this process.
        """
        factory = getattr(self.job.model, "factory", None)  # two may have one name
        params = sorted(item for item in self.identifying.items() if item[0] != but)
        return (
            self.tracking,
            self.kinds,
            factory,
            id(self.own_loss),
            self.job.training.augment,
            *map(self.params.get, PATHS),
            *params,
        )


@contextmanager
def parts_named_as_typed(setups: Sequence[Setup]) -> Iterator[None]:
    """Make an error about one of these jobs' parts call it by the name that the user typed.

    A part knows only its class, while the name is that of its YAML file.
    """
    try:
        yield
    except FlDpError as error:
        subject, colon, rest = str(error).partition(": ")
        group = subject.partition("=")[0]
        typed = [
            setup.typed(group)
            for setup in setups
            if group in setup.names and subject == f"{group}={name_of(setup.part(group))}"
        ]
        if typed:
            error.args = (f"{' or '.join(dict.fromkeys(typed))}{colon}{rest}",)
        raise
