"""`dataset.dictionary`: declarations in a file, which is ours to fill in or REDCap's own."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import yaml

from fl_dp.data.reading import cells, redcap
from fl_dp.data.settings import DatasetSettings
from fl_dp.errors import FlDpError, require

_SETTING = "dataset.dictionary"
_HEADER = """\
# Declare what is publicly known of these columns, and add dataset.dictionary=THIS_FILE.
#
# A declaration is published with the model, and ε does not cover it. The comments quote your rows
# without noise, so this file is for your eyes only. Take the values from a protocol or a form, and
# copy a comment only if it would read the same without any one person. An empty entry is estimated.
"""
_SECTIONS = {"bounds": "[LOW, HIGH], a date's in years", "categories": "[VALUE, VALUE, ...]"}

Settings = TypeVar("Settings", bound=DatasetSettings)


class Blank(NamedTuple):
    """An entry for the user to fill in."""

    column: str
    section: str  # "bounds" or "categories"
    need: str  # why it is asked for, or "" if it may stay empty
    seen: Sequence[object]  # the range or the common values of the private rows


def with_dictionary(settings: Settings, columns: list[str]) -> Settings:
    """Return the settings with their dictionary's declarations in place of its path.

    A column that the settings declare themselves keeps that declaration.
    """
    if settings.dictionary is None:
        return settings
    path = Path(settings.dictionary).expanduser()
    require(path.is_file(), _SETTING, settings.dictionary, "there is no such file.")
    content = path.read_bytes()
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError:  # as Excel saves a CSV file
        text = content.decode("cp1252", "replace")
    if redcap.is_dictionary(text):
        bounds, categories = redcap.declarations_in(text, columns)
        advice = "this REDCap dictionary declares none of the table's columns."
        require(bounds or categories, _SETTING, settings.dictionary, advice)
    else:
        bounds, categories = _filled_in(text, columns, settings.dictionary)
    stated = {cells.fold(name) for name in (*settings.bounds, *settings.categories)}

    def unstated(by_column: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in by_column.items() if cells.fold(name) not in stated}

    return replace(
        settings,
        dictionary=None,
        bounds=unstated(bounds) | settings.bounds,
        categories=unstated(categories) | settings.categories,
    )


def _filled_in(
    text: str, columns: list[str], path: str
) -> tuple[dict[str, tuple[float, float]], dict[str, tuple[str, ...]]]:
    """Read the entries that are not empty. Every value is taken as it is written, so that `no` and
    `01` stay texts."""
    try:
        sections = yaml.load(text, yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        line = f" in line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise FlDpError(f"{_SETTING}={path}: it is no YAML{line}: {error.problem}.") from error
    except yaml.YAMLError:
        sections = None
    advice = "give a REDCap data dictionary as CSV, or YAML with `bounds` and `categories`."
    is_ours = isinstance(sections, dict) and sections.keys() <= _SECTIONS.keys()
    require(
        is_ours and all(isinstance(s or {}, dict) for s in sections.values()),
        _SETTING,
        path,
        advice,
    )

    entries: dict[str, dict[str, list[str]]] = {section: {} for section in _SECTIONS}
    for section, by_column in sections.items():
        for name, values in (by_column or {}).items():
            if values in ("", "null", "~"):
                continue
            is_list = isinstance(values, list) and all(isinstance(v, str) for v in values)
            advice = f"write {name}'s {section} as {_SECTIONS[section]}."
            require(is_list and values, _SETTING, path, advice)
            entries[section][cells.find(name, columns, _SETTING)] = values
    bounds = {}
    for name, ends in entries["bounds"].items():
        low, high = map(cells.number, ends) if len(ends) == 2 else (math.nan, math.nan)
        advice = f"give two numbers for {name}'s bounds, the lower one first."
        require(-math.inf < low < high < math.inf, _SETTING, path, advice)
        advice = f"{name} has both bounds and categories."
        require(name not in entries["categories"], _SETTING, path, advice)
        bounds[name] = low, high
    return bounds, {name: tuple(values) for name, values in entries["categories"].items()}


def form(declared: DatasetSettings, blanks: Sequence[Blank]) -> str:
    """Write a dictionary with what is declared so far, and with entries to fill in.

    What the rows show stands only in comments, so that it declares nothing by itself.
    """
    lines = [_HEADER]
    for section, shape in _SECTIONS.items():
        lines.append(f"{section}:  # {shape}")
        for blank in sorted(blanks, key=lambda blank: not blank.need):
            if blank.section == section:
                need = f"NEEDED, or it {blank.need}. " if blank.need else ""
                seen = f"The rows have {_written(list(blank.seen))}" if blank.seen else ""
                comment = f"  # {need}{seen}".rstrip() if need or seen else ""
                lines.append(f"  {_written(blank.column)}:{comment}")
        for name, values in getattr(declared, section).items():
            lines.append(f"  {_written(name)}: {_written(list(values))}")
    return "\n".join(lines) + "\n"


def _written(value: object) -> str:
    """Write a value as YAML on one line, whatever characters a cell has."""
    text = json.dumps(value, ensure_ascii=False)
    return text if text.isprintable() else json.dumps(value)
