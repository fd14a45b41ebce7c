"""What a user may choose about a report, in a study's file, from Python or by its flags."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from fl_dp.config.composing.construct import construct
from fl_dp.errors import FlDpError, require, suggest

_MOST_DIGITS = 8


def _list(help_text: str) -> Any:
    return field(default=(), metadata={"help": help_text})


@dataclass(frozen=True)
class ReportOptions:
    """A report's options, as the user wrote them."""

    best: str | None = field(
        default=None,
        metadata={"help": "the metric that ranks the methods (by the task: auc, mse or c_index)"},
    )
    by: tuple[str, ...] = _list("pick the best method in each cell, as in partition,epsilon")
    limits: tuple[str, ...] = _list("admit only what is within a limit, as in 'epsilon<=3'")
    frontier: tuple[str, ...] = _list("its two metrics, as in accuracy,equalized_odds_difference")
    columns: tuple[str, ...] = _list("the metrics of the tables, as in accuracy,auc")
    rows: tuple[str, ...] = _list("keep only some settings, as in epsilon=1,3")
    figures: tuple[str, ...] = _list("the figures to draw, as in frontier,f1_by_epsilon")
    pool_splits: bool = field(default=False, metadata={"help": "average over dataset.split_seed"})
    ends: bool = field(default=False, metadata={"help": "write intervals as (0.81 to 0.83)"})
    digits: int | None = field(default=None, metadata={"help": "after the point, in tables (3)"})
    word: bool = field(default=False, metadata={"help": "also write the tables to tables.docx"})
    out: str | None = field(default=None, metadata={"help": "the folder (reports/NAME)"})

    def __post_init__(self) -> None:
        pair = len(set(self.frontier)) == len(self.frontier) and len(self.frontier) in (0, 2)
        require(pair, "frontier", ",".join(self.frontier), "name two different metrics.")
        is_sensible = self.digits is None or 1 <= self.digits <= _MOST_DIGITS
        require(is_sensible, "digits", self.digits, f"give a number from 1 to {_MOST_DIGITS}.")
        for text in self.rows:
            require("=" in text, "rows", text, "write a setting and its values, as in epsilon=1,3.")


def options_from(options: Mapping[str, Any]) -> ReportOptions:
    """Check a report's options, and build them.

    A list may be one text with commas. That does not go for `rows`, whose items have commas.
    """
    defaults = {option.name: option.default for option in fields(ReportOptions)}
    values: dict[str, Any] = {}
    for name, value in options.items():
        if name not in defaults:
            raise FlDpError(f"report.{name}: there is no such option. {suggest(name, defaults)}")
        items = _flat(value)
        if isinstance(defaults[name], tuple):
            texts = map(str, items)
            parts = texts if name == "rows" else (p for text in texts for p in text.split(","))
            values[name] = [part.strip() for part in parts]
        else:
            require(len(items) == 1, f"report.{name}", items, "give one value.")
            values[name] = items[0]
    return construct(ReportOptions, values, "report.")


def _flat(value: Any) -> list[Any]:
    return [leaf for item in value for leaf in _flat(item)] if isinstance(value, list) else [value]
