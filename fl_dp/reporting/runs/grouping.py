"""Select, group and name cells by their settings."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any

from fl_dp.federated.trust import trust_label
from fl_dp.reporting.runs.cell import Cell
from fl_dp.reporting.text import joined, listed, some_of
from fl_dp.reporting.words import value_name
from fl_dp.tracking.params import read

# Cells that agree on these settings predict the same target from the same table.
TASK = ("dataset", "dataset.target", "dataset.task", "data.fingerprint")
TRUST = ("trust", "trust.colluders", "trust.dropouts")  # the settings that say what ε assumes
# The flags of a cell that a figure's title must show.
_CAVEATS = {"synthetic data", "ε per client", "own models without DP"}
_BUDGET = ("rounds", "epsilon", "privacy.noise_multiplier", "privacy.delta")


def is_about_clients(key: str) -> bool:
    """Tell whether a setting decides how many clients there are, or which rows each one gets."""
    return key.startswith("partition") or key in ("nodes", "dataset.client_column")


def is_condition(key: str) -> bool:
    """Tell whether a setting is a condition under which methods are compared, and no method.

    The conditions are the data, the clients, the budget and the trust.
    """
    is_about_data = key.startswith(("dataset", "data."))
    return is_about_data or is_about_clients(key) or key in (*_BUDGET, *TRUST)


def setting_keys(cells: Iterable[Cell]) -> set[str]:
    """Collect the names of the settings that any of the cells has."""
    return {key for cell in cells for key in cell.settings}


def distinct_values(settings: Iterable[Mapping[str, str]]) -> dict[str, set[str]]:
    """Collect the values that each setting takes where it applies."""
    values = defaultdict(set)
    for cell_settings in settings:
        for key, text in cell_settings.items():
            if text != "null":
                values[key].add(text)
    return values


def matching(cells: Iterable[Cell], wanted: Mapping[str, object]) -> list[Cell]:
    """Keep the cells that have all the wanted values of settings."""
    return [cell for cell in cells if all(cell[key] == value for key, value in wanted.items())]


def without_baselines(cells: Iterable[Cell]) -> list[Cell]:
    """Keep the cells that are no baselines."""
    return [cell for cell in cells if not cell.baseline]


def group_by(cells: Iterable[Cell], key: Callable[[Cell], Hashable]) -> list[list[Cell]]:
    """Group the cells that have equal keys, in the order in which they first appear."""
    groups = defaultdict(list)
    for cell in cells:
        groups[key(cell)].append(cell)
    return list(groups.values())


def split(cells: Iterable[Cell], keys: Sequence[str]) -> list[list[Cell]]:
    """Group the cells by their values of the settings `keys`."""
    return group_by(cells, lambda cell: tuple(cell.settings.get(key, "null") for key in keys))


def by_trust(cells: Sequence[Cell]) -> list[list[Cell]]:
    """Group the cells by their trust, so that trusting more never wins as a better method would."""
    return split(cells, TRUST)


def varying(cells: Sequence[Cell], keys: Iterable[str]) -> list[str]:
    """Keep those of the settings `keys` in which the cells differ."""
    return [key for key in keys if len(split(cells, [key])) > 1]


def comparable(cells: Iterable[Cell]) -> list[list[Cell]]:
    """Group the cells that may share a figure: on one task, and with ε protecting the same unit.

    A cell without DP is in every group of its task.
    """
    groups = []
    for on_task in split(cells, TASK):
        units = {cell.tag("privacy.unit") for cell in on_task if cell.private} or {""}
        for unit in sorted(units, reverse=True):
            groups.append(
                [cell for cell in on_task if not cell.private or cell.tag("privacy.unit") == unit]
            )
    return groups


def in_order(value: object) -> tuple[int, Any]:
    """Make a sort key that puts None before numbers, and numbers before text."""
    if value is None:
        return 0, 0
    return (1, value) if isinstance(value, int | float) else (2, value)


def listed_values(texts: Iterable[str], word: str = "and") -> str:
    """List the distinct values of a setting in rising order, as in "2, 4 and 8"."""
    return some_of(sorted(set(texts) - {"null"}, key=lambda text: in_order(read(text))), word)


def titles(cells: Sequence[Cell], keys: Sequence[str]) -> dict[Cell, str]:
    """Title each cell by the settings `keys`. Of more than two, only unusual values are named."""
    if len(keys) <= 2:
        return {cell: cell.title(keys) for cell in cells}
    usual = {key: Counter(cell[key] for cell in cells).most_common(1)[0][0] for key in keys}

    def title(cell: Cell) -> str:
        unusual = [key for key in keys if key == "method" or cell[key] != usual[key]]
        return cell.title(unusual) or f"plain {cell.title([_naming_key(cell)])}"

    return {cell: title(cell) for cell in cells}


def line_label(line: Sequence[Cell], keys: Iterable[str]) -> str:
    """Label some cells by the settings `keys`. A baseline's name replaces those that it implies."""
    cell = line[0]
    if not cell.baseline:
        return cell.title(keys, among=line)
    implied = {"method"}
    if not cell.private:
        implied |= {"epsilon", "mechanism"}
    if cell["nodes"] == 1:
        implied |= {"nodes", "partition"}
    if cell["algorithm"] == "local" or cell["model"] == "trees":
        implied.add("algorithm")
    if cell["model"] == "trees":
        implied |= {"model", "rounds"}
    unsaid = [key for key in keys if key not in implied]
    return joined(cell.baseline, cell.title(unsaid, among=line))


def method_labels(cells: Sequence[Cell], keys: Sequence[str]) -> dict[Cell, str]:
    """Label each cell for a table's column of methods, by those of the settings `keys` that vary.

    A baseline goes by its name, and by what tells it from the others of that name.
    """
    labels = {}
    for alike in group_by(cells, lambda cell: cell.baseline):
        differing = varying(alike, keys)
        for cell, title in titles(alike, differing).items():
            if cell.baseline:
                labels[cell] = line_label([cell], differing)
            else:
                labels[cell] = title or cell.title([_naming_key(cell)])
    return labels


def _naming_key(cell: Cell) -> str:
    """Pick the setting that names a cell's method, where none tells it from other methods."""
    if cell["method"] is not None:
        return "method"
    return "algorithm" if cell["mechanism"] in ("dpsgd", "none") else "mechanism"


def legend_labels(cells: Sequence[Cell], axes: Sequence[str]) -> dict[Cell, str]:
    """Label each cell of a figure by what tells it from the others in its role.

    Beside baselines, a method is named even if it is the only one.
    """
    labels: dict[Cell, str] = {}
    for alike in group_by(cells, lambda cell: cell.baseline):
        keys = varying(alike, axes)
        if varying([cell for cell in cells if cell.private or not cell.baseline], ["epsilon"]):
            keys.append("epsilon")
        labels |= {cell: line_label([cell], keys) for cell in alike}
    if any(cell.baseline for cell in cells):
        return {cell: labels[cell] or main_label(cell) for cell in cells}
    return labels


def main_label(cell: Cell, axis: str = "") -> str:
    """Label a line for a legend in which all the other lines are baselines."""
    keys = [key for key in ("algorithm", "nodes") if key != axis]
    return joined(cell.title(keys), "with DP" if cell.private else "")


def caveats(cells: Collection[Cell]) -> str:
    """Write the trust and the flags that a figure of these cells must show."""
    trusts = sorted({trust_label(cell.trust) for cell in cells if cell.trust})
    flags = {flag for cell in cells for flag in cell.flags} & _CAVEATS
    return joined(listed(trusts, "or"), *sorted(flags))


def dataset_name(cell: Cell) -> str:
    """Name a cell's dataset. One that the user chose goes by its path, if it has one here."""
    is_chosen = cell["dataset"] in ("table", "huggingface") and not cell.on_real_sites
    key = "dataset.path" if is_chosen and cell["dataset.path"] else "dataset"
    return value_name(key, cell.settings[key])


def dataset_title(cells: Sequence[Cell]) -> str:
    """Name the dataset of comparable cells, with their caveats."""
    return joined(dataset_name(cells[0]), caveats(cells))


def references(
    axes: Sequence[str], among: Sequence[Cell], shown: Sequence[Cell], axis: str = ""
) -> dict[str, list[Cell]]:
    """Pick from `among` the baselines to draw beside the cells `shown`, against the setting `axis`.

    `axes` names all the settings that were varied. It returns each line's cells by its label, with
    a cell for each value of `axis`. Lines without DP come first. A baseline is narrowed to the
    settings that all the shown cells share, wherever it was run with them.
    """
    shared = [key for key in axes if key != axis and not varying(shown, [key])]
    baselines = sorted((cell for cell in among if cell.baseline), key=lambda cell: cell.private)
    lines = {}
    for cells in group_by(baselines, lambda cell: cell.baseline):
        for key in shared:
            cells = matching(cells, {key: shown[0][key]}) or cells
        label_keys = [key for key in varying(cells, axes) if key != axis]
        has_other_budget = "epsilon" in shared and cells[0]["epsilon"] != shown[0]["epsilon"]
        if has_other_budget and cells[0].private and "epsilon" not in label_keys:
            label_keys.append("epsilon")
        for line in split(cells, label_keys):
            lines[line_label(line, label_keys)] = line
    return lines
