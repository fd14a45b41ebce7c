"""A report's options, with each name looked up among the runs' metrics and settings."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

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
from fl_dp.reporting.words import name_of
from fl_dp.tracking.params import read

if TYPE_CHECKING:  # Every sweep checks its options, and a cell would import SciPy for it.
    from fl_dp.reporting.runs.cell import Cell

FAMILIES = "utility", "fairness", "audit", "risks"  # the figures that a `Metric` can ask to be in
_FIGURES = (
    *FAMILIES,
    "overview",
    "convergence",
    "decision_curve",
    "sites",
    "effects",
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

    best: str  # the metric that ranks the settings
    frontier: tuple[str, str]  # the metrics on the frontier's y axis and on its x axis
    limits: tuple[Limit, ...]
    by: tuple[str, ...]  # the settings within whose values methods are compared
    columns: tuple[str, ...]  # the metrics that the tables show, if not the usual ones
    plots: tuple[tuple[str, str], ...]  # a metric or a family, and the setting to draw it against
    figures: tuple[str, ...]  # any other figures that are wanted, by the start of their names
    asked: ReportOptions  # the options as the user gave them

    @classmethod
    def of(
        cls, options: ReportOptions, metrics: Collection[str], keys: Collection[str], headline: str
    ) -> "Options":
        """Look the options up. `headline` is the metric to rank by, unless they name another."""

        def named(names: Sequence[str]) -> tuple[str, ...]:
            return tuple(dict.fromkeys(metric_named(name, metrics) for name in names))

        best = metric_named(options.best or headline, metrics)
        if best.startswith(("fairness/", EPSILON)):
            usual_frontier = (ACCURACY if ACCURACY in metrics else headline), best
        else:
            usual_frontier = best, (ODDS if ODDS in metrics else EPSILON)
        y, x, *_ = (*named(options.frontier), *usual_frontier)

        by = [setting_named(name, keys, "by") for name in options.by]
        if "partition" in by:
            by += sorted(key for key in keys if key.startswith("partition."))

        plots = []
        for name in options.figures:
            subject, _, axis = name.partition("_by_")
            if axis:
                subject = subject if subject in FAMILIES else metric_named(subject, metrics)
                plots.append((subject, setting_named(axis, keys, "figures")))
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

    def suiting(self, cells: Sequence["Cell"]) -> "Options":
        """Adapt the ranking metric and the frontier to comparable cells, unless they were chosen.

        Where no model's gaps between groups have a meaning, the frontier is against ε alone.
        """
        suited = self
        if not self.asked.best:
            usual = Options.of(ReportOptions(), cells[0].metrics, (), cells[0].headline)
            suited = replace(self, best=usual.best, frontier=usual.frontier)
        if self.asked.frontier:
            return replace(suited, frontier=self.frontier)
        if all(cell.is_misleading(suited.frontier[1]) for cell in cells if not cell.baseline):
            return replace(suited, frontier=(suited.best, EPSILON))
        return suited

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
    short = {
        metric.split("/", 1)[-1]: metric
        for metric in sorted(metrics)
        # These need their family, since the short name is another metric's.
        if not metric.startswith(("validation/", "audit/auc")) and "/at_" not in metric
    }
    if AUC in metrics:
        short["auc"] = AUC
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
    """Return the values that the option `rows` admits, by setting.

    Commas separate the values, but a value may itself hold one. So every run of consecutive parts
    is admitted too.
    """
    wanted = {}
    for row in options.rows:
        name, _, text = row.partition("=")
        parts = text.split(",")
        spans = (",".join(parts[i:j]) for j in range(len(parts) + 1) for i in range(j))
        wanted[setting_named(name.strip(), keys, "rows")] = [read(span.strip()) for span in spans]
    return wanted


def check_before_training(options: ReportOptions, setups: Sequence[Setup], paper: bool) -> None:
    """Refuse options that cannot fit these jobs. Custom and per-group metrics are checked later."""
    keys = {key for setup in setups for key, text in setup.shown.items() if text != "null"}
    grouped = any(setup.params["dataset.protected"] != "null" for setup in setups)
    metrics = {metric.name for metric in BUILT_IN}
    if not grouped:
        metrics = {name for name in metrics if not name.startswith("fairness/")}
    metrics -= {metric.name for metric in WITHIN_GROUPS}
    named = [*filter(None, [options.best]), *options.frontier, *options.columns]
    named += [re.split(r"\s*[<>≤≥]", limit.strip())[0] for limit in options.limits]
    named += [name.partition("_by_")[0] for name in options.figures]
    has_custom_metrics = any(
        setup.names["metrics"] != "standard" or setup.retargeted for setup in setups
    )
    # A metric that only a run can confirm is taken to exist.
    metrics |= {name for name in named if has_custom_metrics or "/" in name}
    wanted_rows(options, keys)  # it refuses a setting that the jobs lack
    declared = [metric for setup in setups for metric in setup.job.metrics.declared]
    checked = Options.of(options, metrics | {metric.name for metric in declared}, keys, LOSS)
    checked.require_directions(partial(metric_of, declared=declared))
    for name in checked.figures:
        advice = f"there is no such figure. {suggest(name, (*_FIGURES, 'METRIC_by_SETTING'))}"
        require(paper or name.startswith(_FIGURES), "figures", name, advice)
