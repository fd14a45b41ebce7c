"""A report's options, with each name looked up among the runs' metrics and settings."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from fl_dp.config.jobs.setup import Setup
from fl_dp.config.report_options import ReportOptions
from fl_dp.errors import FlDpError, require, suggest
from fl_dp.evaluation.metrics import (
    ACCURACY,
    AUC,
    BUILT_IN,
    EPSILON,
    LOSS,
    ODDS,
    WITHIN_GROUPS,
    Metric,
    metric_of,
)
from fl_dp.reporting.runs.cell import Cell
from fl_dp.reporting.words import name_of
from fl_dp.tracking.params import read

FAMILIES = "utility", "fairness", "audit", "risks"  # the figures that a `Metric` can ask to be in
_FIGURES = (
    *FAMILIES,
    "convergence",
    "calibration",
    "survival",
    "frontier",
    "clients",
    "joining",
    "new_sites",
    "curves",
)
_LIMIT = re.compile(r"(.+?)\s*(<=|>=|≤|≥)\s*([-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?)")


class Limit(NamedTuple):
    """A bound that a setting's metric must keep to, for the setting to be admitted."""

    metric: str
    at_most: bool
    bound: float

    @classmethod
    def parse(cls, text: str, metrics: Collection[str]) -> "Limit":
        """Read a limit such as "epsilon<=3"."""
        if not (match := _LIMIT.fullmatch(text.strip())):
            raise FlDpError(f"--limit {text!r}: write it as 'epsilon<=3' or 'recall>=0.4'.")
        return cls(metric_named(match[1], metrics), match[2] in ("<=", "≤"), float(match[3]))

    def allows(self, value: float) -> bool:
        """Tell whether a value is within the limit. An undefined one never is."""
        return value <= self.bound if self.at_most else value >= self.bound

    def __str__(self) -> str:
        name = "ε" if self.metric == EPSILON else name_of(self.metric)
        return f"{name} {'≤' if self.at_most else '≥'} {self.bound:g}"


@dataclass(frozen=True)
class Options:
    """What a report shows, with every metric and setting under its full name."""

    best: str
    frontier: tuple[str, str]  # on the y axis, and on the x axis
    limits: tuple[Limit, ...]
    by: tuple[str, ...]
    columns: tuple[str, ...]
    plots: tuple[tuple[str, str], ...]  # a metric or a family, and the setting to draw it against
    figures: tuple[str, ...]  # the others that are wanted, by the start of their names
    asked: ReportOptions

    @classmethod
    def of(
        cls, options: ReportOptions, metrics: Collection[str], keys: Collection[str], headline: str
    ) -> "Options":
        """Look the options up. `headline` is the metric to rank by, unless they name another."""

        def named(names: Sequence[str]) -> tuple[str, ...]:
            return tuple(dict.fromkeys(metric_named(name, metrics) for name in names))

        (best,) = named([options.best or headline])
        other = ODDS if ODDS in metrics else EPSILON
        plain = ACCURACY if ACCURACY in metrics else headline
        usual = (plain, best) if best.startswith(("fairness/", EPSILON)) else (best, other)
        y, x, *_ = (*named(options.frontier), *usual)
        by = [setting_named(name, keys, "by") for name in options.by]
        by += sorted(key for key in keys if key.startswith("partition.") and "partition" in by)
        plots = [
            (what if what in FAMILIES else named([what])[0], setting_named(axis, keys, "figures"))
            for what, _, axis in (name.partition("_by_") for name in options.figures)
            if axis
        ]
        return cls(
            best=best,
            frontier=(x, y) if y == EPSILON else (y, x),
            limits=tuple(Limit.parse(text, metrics) for text in options.limits),
            by=tuple(dict.fromkeys(by)),
            columns=named(options.columns),
            plots=tuple(plots),
            figures=tuple(name for name in options.figures if "_by_" not in name),
            asked=options,
        )

    def suiting(self, cell: Cell) -> "Options":
        """Let whatever the user left open follow this cell's task."""
        if self.asked.best:
            return self
        usual = Options.of(ReportOptions(), cell.metrics, (), cell.headline)
        frontier = self.frontier if self.asked.frontier else usual.frontier
        return replace(self, best=usual.best, frontier=frontier)

    def require_directions(self, about: Callable[[str], Metric]) -> None:
        """Refuse to rank by a metric that does not say which way is better."""
        about(self.best).require_direction("best")
        for metric in self.frontier:
            about(metric).require_direction("frontier")

    @property
    def used(self) -> tuple[str, ...]:
        """The metrics that rank or limit the settings."""
        limited = (limit.metric for limit in self.limits)
        return tuple(dict.fromkeys([self.best, *self.frontier, *limited]))


def metric_named(name: str, metrics: Collection[str]) -> str:
    """Find a metric by its name with or without its family."""
    # These need their family, since the short name is another metric's.
    plain = [
        m
        for m in sorted(metrics)
        if not m.startswith(("validation/", "audit/auc")) and "/at_" not in m
    ]
    short = {metric.split("/", 1)[-1]: metric for metric in plain}
    short |= {"auc": AUC} if AUC in metrics else {}
    if name not in metrics and name not in short:
        raise FlDpError(f"These runs have no metric {name!r}. {suggest(name, short)}")
    return name if name in metrics else short[name]


def setting_named(name: str, keys: Collection[str], option: str) -> str:
    """Find a setting by its key or, where that is clear, without its section."""
    matches = [name] if name in keys else [key for key in keys if key.endswith(f".{name}")]
    advice = (
        f"give one of {', '.join(sorted(matches))}." if matches else suggest(name, sorted(keys))
    )
    require(len(matches) == 1, option, name, f"that is no one setting of these runs. {advice}")
    return matches[0]


def wanted_rows(options: ReportOptions, keys: Collection[str]) -> dict[str, list[object]]:
    """Return the values that `rows` admits, by setting. A name may itself hold a comma."""
    wanted = {}
    for name, _, text in (row.partition("=") for row in options.rows):
        parts = text.split(",")
        spans = (",".join(parts[i:j]) for j in range(len(parts) + 1) for i in range(j))
        wanted[setting_named(name.strip(), keys, "rows")] = [read(s.strip()) for s in spans]
    return wanted


def check_before_training(options: ReportOptions, setups: Sequence[Setup], paper: bool) -> None:
    """Refuse options that cannot fit these jobs. Custom and per-group metrics are checked later."""
    keys = {key for setup in setups for key, text in setup.shown.items() if text != "null"}
    grouped = any(setup.params["dataset.protected"] != "null" for setup in setups)
    metrics = {m.name for m in BUILT_IN if grouped or not m.name.startswith("fairness/")}
    metrics -= {metric.name for metric in WITHIN_GROUPS}
    named = [*filter(None, [options.best]), *options.frontier, *options.columns]
    named += [re.split(r"\s*[<>≤≥]", limit.strip())[0] for limit in options.limits]
    named += [name.partition("_by_")[0] for name in options.figures]
    has_own_parts = any(
        setup.names["metrics"] != "standard" or setup.retargeted for setup in setups
    )
    metrics |= {name for name in named if has_own_parts or "/" in name}
    wanted_rows(options, keys)
    declared = [metric for setup in setups for metric in setup.job.metrics.declared]
    checked = Options.of(options, metrics | {metric.name for metric in declared}, keys, LOSS)
    checked.require_directions(partial(metric_of, declared=declared))
    for name in checked.figures:
        advice = f"there is no such figure. {suggest(name, (*_FIGURES, 'METRIC_by_SETTING'))}"
        require(paper or name.startswith(_FIGURES), "figures", name, advice)
