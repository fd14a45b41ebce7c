"""Select, group and name cells by their settings."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from pathlib import PurePath
from typing import Any

from fl_dp.federated.trust import trust_label
from fl_dp.reporting.runs.cell import Cell
from fl_dp.reporting.text import joined, listed

TASK = ("dataset", "dataset.target", "dataset.task", "data.fingerprint")
TRUST = ("trust", "trust.colluders", "trust.dropouts")  # what an ε assumes
_CAVEATS = {"synthetic data", "ε per client", "own models without DP"}
_BUDGET = ("rounds", "epsilon", "privacy.noise_multiplier", "privacy.delta")


def is_about_clients(key: str) -> bool:
    return key.startswith("partition") or key == "nodes"


def is_condition(key: str) -> bool:
    """Whether a setting is a condition that methods are compared under: data, clients, budget or
    trust."""
    given = key.startswith(("dataset", "data.")) or key in (*_BUDGET, *TRUST)
    return given or is_about_clients(key)


def setting_keys(cells: Iterable[Cell]) -> set[str]:
    return {key for cell in cells for key in cell.settings}


def distinct_values(settings: Iterable[Mapping[str, str]]) -> dict[str, set[str]]:
    """The values that each setting takes where it applies."""
    values = defaultdict(set)
    for key, text in (item for each in settings for item in each.items()):
        if text != "null":
            values[key].add(text)
    return values


def matching(cells: Iterable[Cell], wanted: Mapping[str, object]) -> list[Cell]:
    return [cell for cell in cells if all(cell[key] == value for key, value in wanted.items())]


def without_baselines(cells: Iterable[Cell]) -> list[Cell]:
    return [cell for cell in cells if not cell.baseline]


def group_by(cells: Iterable[Cell], key: Callable[[Cell], Hashable]) -> list[list[Cell]]:
    groups = defaultdict(list)
    for cell in cells:
        groups[key(cell)].append(cell)
    return list(groups.values())


def split(cells: Iterable[Cell], keys: Sequence[str]) -> list[list[Cell]]:
    """The cells, grouped by their values of the settings `keys`."""
    return group_by(cells, lambda cell: tuple(cell.settings.get(key, "null") for key in keys))


def by_trust(cells: Sequence[Cell]) -> list[list[Cell]]:
    """Groups that may compete: a weaker assumption must never win as if it were a better method."""
    return split(cells, TRUST)


def varying(cells: Sequence[Cell], keys: Iterable[str]) -> list[str]:
    return [key for key in keys if len(split(cells, [key])) > 1]


def comparable(cells: Iterable[Cell]) -> list[list[Cell]]:
    """Groups that may share a figure: those on one task, whose ε protects the same unit."""
    groups = []
    for on_task in split(cells, TASK):
        private = [cell for cell in on_task if cell.private]
        for unit in sorted({cell.tag("privacy.unit") for cell in private} or {""}, reverse=True):
            groups.append([c for c in on_task if c not in private or c.tag("privacy.unit") == unit])
    return groups


def in_order(value: object) -> tuple[int, Any]:
    """A sort key that puts None before numbers, and numbers before text."""
    return (0, 0) if value is None else (1, value) if isinstance(value, int | float) else (2, value)


def titles(cells: Sequence[Cell], keys: Sequence[str]) -> dict[Cell, str]:
    """Each cell's title. With more than two keys, it names only the cell's unusual values."""
    if len(keys) <= 2:
        return {cell: cell.title(keys) for cell in cells}
    usual = {key: Counter(cell[key] for cell in cells).most_common(1)[0][0] for key in keys}
    return {
        cell: cell.title(k for k in keys if k == "method" or cell[k] != usual[k]) or "plain"
        for cell in cells
    }


def main_label(cell: Cell, axis: str = "") -> str:
    """What a legend calls the only line that is no baseline."""
    keys = [key for key in ("algorithm", "nodes") if key != axis]
    return joined(cell.title(keys), "with DP" if cell.private else "")


def caveats(cells: Collection[Cell]) -> str:
    """The trust and the flags that a figure of these cells must show."""
    trusts = sorted({trust_label(cell.trust) for cell in cells if cell.trust})
    flags = {flag for cell in cells for flag in cell.flags} & _CAVEATS
    return joined(listed(trusts, "or"), *sorted(flags))


def task_title(cell: Cell) -> str:
    return f"{cell['dataset']} (predicting {cell['dataset.target']})"


def dataset_title(cells: Sequence[Cell]) -> str:
    """The dataset of comparable cells, with their caveats."""
    name, path = str(cells[0]["dataset"]), cells[0]["dataset.path"]
    if name == "table":
        name = PurePath(str(path)).name if path and not cells[0].on_real_sites else "your table"
    return joined(name, caveats(cells))
