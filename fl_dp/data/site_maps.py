"""`dataset.map`: each site's own column names, codes and units, in a table of several sites.

A file's columns are renamed before the files are joined. Cells are converted afterwards, each by
its own row's site, so that the sites may as well be the values of a column.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import fields
from typing import Any

import pandas as pd
from pydantic import TypeAdapter, ValidationError

from fl_dp.data.mapping import ColumnMap
from fl_dp.data.reading import cells, notation
from fl_dp.data.reading.sites import SITE
from fl_dp.data.stages import Prepared
from fl_dp.errors import FlDpError, require, suggest

SiteMaps = dict[str, dict[str, ColumnMap]]  # by `site_key`, and then by column
_OPTIONS = [option.name for option in fields(ColumnMap)]
_EXAMPLE = "write it as in 'dataset.map.SITE.COLUMN={divide: 10}'."


def site_key(site: object) -> str:
    """Spell a site's name as a setting's key has it, in which a dot would end the name."""
    return cells.name(site).replace(".", "_")


def sites_column(table: Prepared) -> str | None:
    """Return the column that names each row's file, or else its client."""
    return SITE if SITE in table.frame else table.roles.clients


def site_maps(setting: Mapping[Any, Any] | None) -> SiteMaps:
    """Check `dataset.map`, and return each site's maps."""
    merged: dict[tuple[str, str], dict[str, Any]] = defaultdict(dict)
    for site, column, options in _entries(setting or {}):
        merged[site_key(site), column] |= options
    maps: SiteMaps = defaultdict(dict)
    for (site, column), options in merged.items():
        where = f"dataset.map.{site}.{column}"
        for option in options.keys() - _OPTIONS:
            raise FlDpError(f"{where} has no {option!r}. {suggest(str(option), _OPTIONS)}")
        try:
            maps[site][column] = TypeAdapter(ColumnMap).validate_python(options)
        except ValidationError as error:
            problem = error.errors()[0]["msg"].removeprefix("Value error, ")
            raise FlDpError(f"{where}={options}: {problem}.") from None
    return dict(maps)


def _entries(setting: Mapping[Any, Any]) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """Yield each site and column with its options. YAML nests them, and the command line joins the
    site, the column and perhaps an option by dots. A column's own name may have dots too."""
    for key, value in setting.items():
        site, _, rest = str(key).partition(".")
        by_column = {rest: value} if rest else value
        require(isinstance(by_column, dict), f"dataset.map.{key}", value, _EXAMPLE)
        for name, options in by_column.items():
            column, _, option = str(name).rpartition(".")
            if column and (option == "values" or not isinstance(options, dict)):
                yield site, column, {option: options}
            else:
                require(isinstance(options, dict), f"dataset.map.{site}.{name}", options, _EXAMPLE)
                yield site, str(name), options


def renamed(frame: pd.DataFrame, site: str, maps: SiteMaps) -> pd.DataFrame:
    """Give the columns of a site's file their common names. What its header declares of a mapped
    column is in the site's own codes, so it does not pass to the whole table."""
    of_site = maps.get(site_key(site), {})
    names = {
        cells.find(how.column, list(frame), f"dataset.map.{site}.{name}"): name
        for name, how in of_site.items()
        if how.column
    }
    taken = set(map(cells.fold, names.values()))
    displaced = [title for title in frame if title not in names and cells.fold(title) in taken]
    frame = frame.drop(columns=displaced).rename(columns=names)
    remade = set(map(cells.fold, [*names, *of_site]))
    for key in frame.attrs.keys() & {"categories", "marks"}:
        declared = frame.attrs[key].items()
        frame.attrs[key] = {name: of for name, of in declared if cells.fold(name) not in remade}
    return frame


def converted(table: Prepared, maps: SiteMaps) -> pd.DataFrame:
    """Return the table with each site's codes and units mapped.

    Marks of missing values are cleared first, since -999 in another unit would be no mark.
    """
    frame, column = table.frame, sites_column(table)
    if column is None:
        raise FlDpError(
            "dataset.map needs sites. Give dataset.path a folder with a file for each, or name "
            "their column in partition.column or dataset.client_column."
        )
    sites = cells.each(frame[column], site_key)
    for site, of_site in maps.items():
        if not (rows := sites == site).any():
            table.doubt(
                f"dataset.map: there is no site {site!r}. {suggest(site, sorted(set(sites)))}"
            )
        for name, how in of_site.items():
            where = f"dataset.map.{site}.{name}"
            advice = "only a site that has a file of its own can have its own name for a column."
            require(column == SITE or not how.column, f"{where}.column", how.column, advice)
            title = cells.find(name, list(frame), where)
            whole = frame[title].astype(object)
            whole[rows] = _site_cells(table, whole[rows], how, where).to_numpy(object)
            if isinstance(frame[title].dtype, pd.CategoricalDtype):  # its numbers stay names
                whole[:] = cells.each(whole, cells.text)
                whole = whole.astype("category")
            frame = frame.assign(**{title: whole})
    return frame


def _site_cells(table: Prepared, column: pd.Series, how: ColumnMap, where: str) -> pd.Series:
    """Map one site's cells. Only the settings say how their numbers are written, so that no cell
    changes how another is read."""
    stated = table.settings.decimal
    if how.converts and stated is None and "," in notation.decimal_marks(column):
        table.doubt(f"{where}: its numbers have decimal commas. Set dataset.decimal=comma.")
    marks = table.marks.get(str(column.name), [])
    column = cells.cleared(column, cells.marked(column, marks))
    return how.apply(column, "," if stated == "comma" else ".")
