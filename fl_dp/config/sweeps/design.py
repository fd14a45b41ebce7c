"""All that a user asks for: shared axes, named methods, baselines and the report's options."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, product
from typing import Any, NamedTuple

from fl_dp.config import COMPONENTS
from fl_dp.config.parsing.overrides import Axes
from fl_dp.config.parsing.python import axes_from
from fl_dp.config.parsing.study_file import Written, read_study
from fl_dp.config.report_options import ReportOptions, options_from
from fl_dp.errors import FlDpError, require, suggest
from fl_dp.tracking.params import label

_LONGEST_NAME = 100


class Variant(NamedTuple):
    """A named method or baseline. Its axes replace the shared ones that have the same keys."""

    name: str
    axes: Axes


@dataclass(frozen=True)
class Design:
    """A sweep as it was asked for, before any of its jobs is built."""

    axes: Axes
    methods: tuple[Variant, ...]
    baselines: tuple[Variant, ...]
    report: ReportOptions
    writes_report: bool
    config_dir: str | None

    @classmethod
    def of(cls, asked: Axes) -> "Design":
        """Sort the axes into a design, and read the study's file if they name one.

        What is set beside a study's file overrides the file, in its methods too.
        """
        asked = dict(asked)
        files = asked.pop("study", ())
        require(len(files) < 2, "study", files, "give one file.")
        axes = merged(read_study(files[0]) if files else {}, asked)
        overrides = asked if files and "methods" not in asked else {}
        methods = _variants("methods", axes.pop("methods", []), overrides)
        listed = any(isinstance(value, dict | list) for value in axes.get("baselines", ()))
        baselines = _variants("baselines", axes.pop("baselines"), {}) if listed else ()
        names = [variant.name for variant in (*methods, *baselines)]
        for name in names:
            require(names.count(name) == 1, "name", name, "each method needs a name of its own.")
        if (wanted := axes.pop("method", None)) is not None:
            methods = _chosen(methods, list(map(str, wanted)))
        if "name" in axes:
            axes.setdefault("tracking.experiment", axes.pop("name"))
        options = {key: axes.pop(key) for key in list(axes) if key.startswith("report.")}
        writes = axes.pop("report", [bool(options)])
        advice = "give true, false or the report's options, as in report.best=accuracy."
        require(writes in ([True], [False]), "report", writes, advice)
        report = options_from({key.removeprefix("report."): v for key, v in options.items()})
        return cls(axes, methods, baselines, report, *writes, *axes.pop("config_dir", [None]))

    def grids(self, variant: Variant | None = None) -> Iterator[Axes]:
        """Yield the shared axes, or a variant's. An axis of dicts gives a grid for each dict."""
        axes = merged(self.axes, variant.axes) if variant else self.axes
        options = {
            key: [axes_from([{key: value}], {}, sweeps=True) for value in values]
            for key, values in axes.items()
            if "." not in key and any(isinstance(value, dict) for value in values)
        }
        rest = {key: values for key, values in axes.items() if key not in options}
        for chosen in product(*options.values()):
            yield {key: values for part in (*chosen, rest) for key, values in part.items()}


def merged(base: Axes, changes: Axes) -> Axes:
    """Apply `changes` to `base`. A group that gets another option loses its former settings."""
    replaced = tuple(
        f"{group}."
        for group in COMPONENTS
        if group in base and group in changes and not any(v in base[group] for v in changes[group])
    )
    return {key: values for key, values in base.items() if not key.startswith(replaced)} | changes


def _variants(key: str, entries: list[Any], overrides: Axes) -> tuple[Variant, ...]:
    """Read the entries of `methods` or `baselines`, without the keys that `overrides` sets."""
    variants = []
    lists = (entry if isinstance(entry, list) else [entry] for entry in entries)
    for entry in chain.from_iterable(lists):
        advice = "give a list of dicts, each with a `name` and its own settings."
        require(isinstance(entry, dict), key, entry, advice)
        axes = dict(entry) if isinstance(entry, Written) else axes_from([entry], {}, sweeps=True)
        shown = {k: values[0] if len(values) == 1 else values for k, values in axes.items()}
        name = str(axes.pop("name")[0]) if "name" in axes else label(shown)[:_LONGEST_NAME]
        name = " ".join(name.split()) or "defaults"
        advice = f"give at most {_LONGEST_NAME} characters."
        require(len(name) <= _LONGEST_NAME, "name", name, advice)
        kept = {k: values for k, values in merged(axes, overrides).items() if k not in overrides}
        variants.append(Variant(name, kept))
    return tuple(variants)


def _chosen(methods: tuple[Variant, ...], wanted: list[str]) -> tuple[Variant, ...]:
    names = [method.name for method in methods]
    for name in (name for name in wanted if name not in names):
        advice = suggest(name, names) if names else "It picks among those of `methods`."
        raise FlDpError(f"method={name}: there is no such method. {advice}")
    return tuple(method for method in methods if method.name in wanted)
