"""A checked job, with the settings that describe it."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, cast

from fl_dp.accounting.budget import Privacy
from fl_dp.config.composing.composer import Tree
from fl_dp.config.composing.construct import Basics, Tracking
from fl_dp.config.tune import GridSearch, NoTuning, Trial
from fl_dp.data.encoding.encoder_settings import Encoder
from fl_dp.data.encoding.schema import Schema
from fl_dp.data.source import Source
from fl_dp.data.splitting.validation import Validation
from fl_dp.federated.assembly import Assembly, assemble
from fl_dp.federated.job import Job
from fl_dp.identity import is_users
from fl_dp.tracking.formats import neutral_params
from fl_dp.tracking.params import flatten, neutral_values, plain

OF_JOB = ("nodes", "rounds", "seed", "calibration", "local_metrics", "device", "engine")
PATHS = ("dataset.path", "dataset.test_path")


@dataclass(frozen=True, eq=False)
class Setup:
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
    stated_unit: bool = False  # whether `privacy.unit` was given
    tags: dict[str, str] = field(default_factory=dict)  # for its run, besides the usual ones
    pinned: tuple[str, ...] = ()  # the keys that make it a baseline, which tuning leaves alone
    methods: tuple[str, ...] = ()  # the named methods that make this job
    baselines: tuple[str, ...] = ()  # and the named baselines
    stands_for: frozenset[str] = frozenset()  # keys in which jobs that are merged into it differed

    @cached_property
    def assembly(self) -> Assembly:
        return assemble(self.job)

    def part(self, group: str) -> Any:
        own = {"dataset": self.source, "tune": self.tune, "encoder": self.encoder}
        return own[group] if group in own else getattr(self.job, group)

    @property
    def kinds(self) -> tuple[type, ...]:
        groups = "dataset", "partition", "mechanism", "algorithm", "audit", "model"
        later = "decision", "metrics", "constraint", "task", "trust"
        return tuple(type(self.part(group)) for group in (*groups, *later))

    @property
    def encodes(self) -> bool:
        """Whether an encoder reads any of its rows."""
        return bool(self.schema.text or self.schema.images or self.encoder.pretrained)

    @property
    def own_loss(self) -> Any:
        return None if self.job.model.dense else cast(Any, self.job.model).loss

    @property
    def usual_engine(self) -> str:
        return "lanes" if self.job.model.dense else "auto"

    @cached_property
    def settings(self) -> Tree:
        """All that decides the result. A privacy setting that every part ignores is None,
        or its neutral value."""
        job, reads = self.job, self.assembly.reads
        tree: Tree = {"epsilon": job.privacy.epsilon if "epsilon" in reads else math.inf}
        if "noise_multiplier" in reads:
            tree["epsilon"] = None
        tree |= {key: getattr(job, key) for key in OF_JOB}
        tree["calibration"] = "auto" if self.assembly.calibration_share else "none"
        for group, name in self.names.items():
            tree[group] = {"name": name, **plain(self.part(group))}
        tree["dataset"].pop("frame", None)
        if not self.encodes:
            tree["encoder"] = {"name": "auto"}
        if not self.assembly.steps_together:
            tree["trust"].pop("steps", None)
        for name, neutral in neutral_values(type(self.source)).items():
            if tree["dataset"][name] == neutral:  # so that it is the dataset that it was before
                del tree["dataset"][name]
        further = plain(self.validation) | plain(self.schema)
        tree["dataset"] |= {k: v for k, v in further.items() if k not in tree["dataset"]}
        if not job.model.dense:
            custom = cast(Any, job.model)
            named = {"name": "custom", "_target_": custom.target}
            tree["model"] = ({"name": "cnn"} if custom.built_in else named) | custom.arguments
        privacy = {key: value for key, value in plain(job.privacy).items() if key != "epsilon"}
        unread = neutral_values(Privacy)
        tree["privacy"] = {
            k: value if k in reads else unread.get(k) for k, value in privacy.items()
        }
        tree["training"] = plain(job.training)
        if self.own_loss:
            from fl_dp.models.adapters import name_of

            tree["training"]["loss"] = name_of(self.own_loss)
        for section, name in (key.split(".") for key in job.automatic):
            tree[section][name] = tree[section][name] and "auto"
        return tree

    @cached_property
    def params(self) -> dict[str, str]:
        flat = flatten(self.settings)
        return {"encoder.name" if key == "encoder.model" else key: v for key, v in flat.items()}

    @cached_property
    def shown(self) -> dict[str, str]:
        return self.params | {"method": " = ".join(self.methods + self.baselines) or "null"}

    @cached_property
    def ignored(self) -> frozenset[str]:
        """The params that make no difference to the result. A user's part may read any."""
        assembly, found = self.assembly, set()
        if any(map(is_users, self.kinds[2:5] + self.kinds[6:])):
            return frozenset()
        if not assembly.private:
            found |= {"privacy.delta", "privacy.accountant", "privacy.composition"}
            found |= set() if assembly.clips else {"privacy.clip_norm"}
        if assembly.parts.solver:
            found |= {"training.lr", "training.batch_size", "training.local_epochs"}
        return frozenset(found)

    @cached_property
    def identifying(self) -> dict[str, str]:
        """The params that make this the job that it is, wherever it runs and its data lies."""
        by_content = type(self.source).load is Source.load  # which gives the fingerprint
        blank = self.ignored | set(PATHS if by_content else ())
        return {key: "null" if key in blank else text for key, text in self.stated.items()}

    @cached_property
    def stated(self) -> dict[str, str]:
        """The params, without the device and without later settings at their neutral values."""
        later = neutral_params(self.params, self.job.mechanism.unit)
        params = {key: text for key, text in self.params.items() if later.get(key) != text}
        engine = "auto" if self.job.engine == self.usual_engine else self.job.engine
        return params | {"device": "auto", "engine": engine}

    def key(self, but: str = "") -> Hashable:
        """Equal for the same job in the same experiment, apart from the setting `but`."""
        factory = getattr(self.job.model, "factory", None)  # two may have one name
        params = sorted(item for item in self.identifying.items() if item[0] != but)
        return (
            self.tracking,
            self.kinds,
            factory,
            id(self.own_loss),
            *map(self.params.get, PATHS),
            *params,
        )
