"""A table that comes as one file for each site, given as a folder or a pattern."""

import glob
import os
import re
from collections.abc import Callable, Mapping, Sequence
from itertools import combinations
from pathlib import Path

import pandas as pd

from fl_dp.data.reading import cells
from fl_dp.data.reading.files import SUFFIXES
from fl_dp.errors import FlDpError, require

SITE = "site_file"  # the column that says which file each row is from
_NO_TABLE = re.compile(r"(?i)\.|~\$|readme")  # hidden files, and Excel's locks


def names_sites(path: object) -> bool:
    """Whether a path is a folder or a pattern. A folder such as rows.parquet is one table."""
    place = Path(str(path)).expanduser()
    if place.exists():
        return place.is_dir() and place.suffix.lower() != ".parquet"
    return bool(re.search(r"[*?[]", str(path)))


def site_files(path: str) -> dict[str, Path]:
    """Return each site's file by the site's name, which is the file's without its ending."""
    place = Path(path).expanduser()
    if place.is_dir():
        files = [file for file in place.iterdir() if file.suffix.lower() in SUFFIXES]
    else:
        files = list(map(Path, glob.glob(str(place), recursive=True)))  # noqa: PTH207
    files = sorted(file for file in files if file.is_file() and not _NO_TABLE.match(file.name))
    require(files, "dataset.path", path, "no table is there.")
    top = os.path.commonpath([file.parent for file in files])
    by_site: dict[str, Path] = {}
    for file in files:
        name = file.relative_to(top)
        while name.suffix.lower() in SUFFIXES:
            name = name.with_suffix("")
        other = by_site.setdefault(name.as_posix(), file)
        advice = f"{other.name} and {file.name} are of one site; give a pattern that takes one."
        require(other == file, "dataset.path", path, advice)
    return by_site


def spelt_as(frame: pd.DataFrame, names: list[str]) -> pd.DataFrame:
    """Give a column the one of `names` from which it differs only in case and word breaks."""

    def bare(name: str) -> str:
        return re.sub(r"[\s_.]|-(?=\w)", "", cells.fold(name))

    free = {bare(name): name for name in names if name not in frame}
    return frame.set_axis([c if c in names else free.pop(bare(c), c) for c in frame], axis=1)


def stacked(tables: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """Put tables below one another, so that no table's dtype changes how another's cells are read.

    pandas alone would turn True into 1 beside integers, round long integers beside floats or a
    gap, and drop the categorical dtype if one table has one more category.
    """
    tables = [table.copy(deep=False) for table in tables]
    categorical = []
    for name in dict.fromkeys(name for table in tables for name in table):
        holders = [table for table in tables if name in table]
        dtypes = [table[name].dtype for table in holders]
        if len(holders) == len(tables) and all(dtype == dtypes[0] for dtype in dtypes):
            continue
        if all(isinstance(dtype, pd.CategoricalDtype) for dtype in dtypes):
            categorical.append(name)
        elif not all(cells.fits_floats(table[name]) for table in holders):
            for table in holders:
                table[name] = table[name].astype(object)
    frame = pd.concat(tables)
    return frame.astype(dict.fromkeys(categorical, "category")) if categorical else frame


def joined(
    tables: Mapping[str, pd.DataFrame], target: object, used: Callable[[str], bool]
) -> pd.DataFrame:
    """Return all the sites' rows in one table, with the column `SITE`. `used` says whether the job
    reads a column."""
    names: list[str] = []
    parts = {}
    notes = []
    for site, table in tables.items():
        parts[site] = spelt_as(table, names)
        names += [name for name in parts[site] if name not in names]
        notes += [f"{site}: {note}" for note in table.attrs.get("notes", ())]
    require(SITE not in names, "dataset.path", SITE, "rename that column, which is for the files.")
    lacking = {name: [site for site, part in parts.items() if name not in part] for name in names}
    if sites := lacking[target := cells.find(target, names, "dataset.target")]:
        raise FlDpError(
            f"The file of {sites[0]} has no column {target!r}. Rename its target, or give "
            "dataset.path a pattern that leaves the file out."
        )
    partial = [name for name in names if lacking[name] and used(name)]
    for first, second in combinations(partial, 2):
        if {*lacking[first], *lacking[second]} == set(parts):
            raise FlDpError(
                f"The file of {lacking[first][0]} lacks {first!r}, and that of "
                f"{lacking[second][0]} lacks {second!r}. If they are one column, give them one "
                "name. Otherwise list either in dataset.drop."
            )
    notes += [f"{name} is missing for all of {', '.join(lacking[name])}" for name in partial]
    frame = stacked([part.assign(**{SITE: site}) for site, part in parts.items()])
    frame = frame.reset_index(drop=True)
    frame.attrs = {"notes": notes}
    for part in parts.values():
        for key in part.attrs.keys() & {"copies", "categories", "marks"}:
            frame.attrs[key] = part.attrs[key] | frame.attrs.get(key, {})
        if part.attrs.get("separator") == ";":
            frame.attrs["separator"] = ";"
    return frame
