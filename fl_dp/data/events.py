"""The column that says how a row's follow-up ended: in the event, in another, or in censoring."""

import re
from dataclasses import dataclass

import pandas as pd

from fl_dp.data.dataset import POSITIVE
from fl_dp.data.names import natural, text_counts
from fl_dp.data.reading import cells
from fl_dp.data.settings import listed
from fl_dp.data.stages import Prepared
from fl_dp.data.targets import has_value
from fl_dp.errors import FlDpError, require, suggest

CENSORED, EVENT, COMPETING = 0, POSITIVE, 2  # a row's label
ENDINGS = "censored", "event", "competing event"  # the names of those labels

_MEANS_EVENT = {"1", "true", "yes", "y", "dead", "died", "death", "deceased", "event"}
_MEANS_NO_EVENT = {"0", "false", "no", "n", "alive", "living", "censored"}
_ENDS_FOLLOW_UP = re.compile(
    r"\b(censor|lost|ltfu|withdr|alive|living|moved|emigrat|ongoing|unknown|none|no event)"
)
_CENSORING_FLAG = re.compile(r"cnsr|censor|censur|zensi|(?<![a-z])cens(?![a-z])")
_MOST_LISTED = 6


@dataclass(frozen=True)
class Events:
    """How the cells of the column of events are read. It comes from the settings alone."""

    column: str
    event_names: frozenset[str]  # from `dataset.positive`; other values then need no usual name
    competing_names: frozenset[str]  # from `dataset.competing`

    @classmethod
    def of(cls, table: Prepared) -> "Events":
        """Read the settings, and refuse a column whose name leaves open which value is the event.

        That depends on no row, so it also stops a release.
        """
        column = str(table.roles.event)
        named = table.settings.positive, table.schema.competing
        events = cls(column, *(frozenset(map(cells.name, listed(values))) for values in named))
        if events.is_censoring_flag and not events.event_names:
            raise FlDpError(
                f"dataset.event={column}: by its name it may mark censoring, and not the event. "
                "Give the value that means the event: dataset.positive=0 if 1 is censored, as in "
                "a drug trial's CNSR, and otherwise dataset.positive=1."
            )
        for name in sorted(events.competing_names):
            is_event = name in (events.event_names or _MEANS_EVENT)
            advice = "that value means the event. Name another one in dataset.positive."
            require(not is_event, "dataset.competing", name, advice)
        return events

    @property
    def is_censoring_flag(self) -> bool:
        """Whether the column's name speaks of censoring."""
        return bool(_CENSORING_FLAG.search(cells.fold(self.column)))

    @property
    def endings(self) -> tuple[str, ...]:
        """The names of the labels that a row can have."""
        return ENDINGS if self.competing_names else ENDINGS[:COMPETING]

    def label_of(self, cell: object) -> int:
        """Return `CENSORED`, `EVENT` or `COMPETING`, or -1 for a cell that says none of them."""
        name = cells.name(cell)
        if not name:
            return -1
        if name in self.competing_names:
            return COMPETING
        if self.event_names:
            return EVENT if name in self.event_names else CENSORED
        return EVENT if name in _MEANS_EVENT else CENSORED if name in _MEANS_NO_EVENT else -1


def check_events(table: Prepared) -> None:
    """Doubt a column of events that has other values than the settings explain, or no event."""
    events, column = Events.of(table), _cells_of_timed_rows(table)
    counts, names = text_counts(column), _names_in(column)
    named = {"positive": table.settings.positive, "competing": table.schema.competing}
    for setting, values in named.items():
        for value in map(cells.text, listed(values)):
            if cells.name(value) not in names:
                advice = suggest(value, names)
                table.doubt(f"dataset.{setting}: there is no event {value!r}. {advice}")
    if unclear := [name for name in names if events.label_of(name) < 0]:
        table.doubt(
            f"dataset.event: {column.name} holds {unclear[0]!r}, and not only 1 and 0, or yes and "
            "no. Give the value that means the event as dataset.positive."
        )
    if not any(events.label_of(name) == EVENT for name in names):
        table.doubt(f"dataset.event={column.name}: no row has the event.")
    if others := further_causes(table):
        table.doubt(
            f"dataset.event: besides the event, {column.name} holds "
            f"{', '.join(map(repr, others[:_MOST_LISTED]))}. List those that are other events, "
            "such as death from another cause, in dataset.competing; taken as censoring, they make "
            "the risks too high. If all are censoring, set 'dataset.competing=[]'."
        )
    if unknown := sum(rows for text, rows in counts.items() if events.label_of(text) < 0):
        table.notes.append(f"left out {unknown:,} row(s) with no {column.name}")


def further_causes(table: Prepared) -> list[str]:
    """Return the values that would count as censoring, though nothing shows that they are."""
    return [name for name in _unexplained_values(table) if not _means_censoring(name)]


def plain_competing_events(table: Prepared) -> list[str]:
    """Return the values that are neither the event nor censoring, if the column shows which are.

    It does where some value plainly means censoring, as 0 does among 0, 1 and 2. This reads all the
    rows, so it is only for a study.
    """
    causes = further_causes(table)
    return causes if causes != _unexplained_values(table) else []


def _unexplained_values(table: Prepared) -> list[str]:
    """Return the values besides the named event, unless they can only be censoring.

    One such value is censoring. So are all those of a censoring flag, where they are its reasons.
    """
    events = Events.of(table)
    if table.schema.competing is not None or events.is_censoring_flag or not events.event_names:
        return []
    names = _names_in(_cells_of_timed_rows(table))
    others = [name for name in names if name not in events.event_names]
    return others if len(others) > 1 else []


def _means_censoring(name: str) -> bool:
    return name in _MEANS_NO_EVENT or bool(_ENDS_FOLLOW_UP.search(name))


def _cells_of_timed_rows(table: Prepared) -> pd.Series:
    return table.frame[table.roles.event][has_value(table.frame[table.roles.target])]


def _names_in(column: pd.Series) -> list[str]:
    return sorted(set(map(cells.name, text_counts(column))) - {""}, key=natural)
