"""Read a table from a file as people save it: its format, its member of a zip, its separator."""

import codecs
import csv
import re
import shutil
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import islice, pairwise
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from typing import NamedTuple
from zipfile import ZipFile

import numpy as np
import pandas as pd
from pandas.io.common import get_handle

from fl_dp.data.reading import bulk, cells, r_files, statistical
from fl_dp.data.reading.headers import PEEK, Names, names_target, table_in, tidy
from fl_dp.errors import FlDpError

_SEPARATORS, _SPACES = ",;\t|", r"\s+"
_UTF8, _WORKBOOKS, _PARQUET = "utf-8-sig", (".xlsx", ".xlsm", ".xls"), (".parquet", ".pq")
FORMATS = "CSV, Parquet, Excel, ARFF, Stata, SPSS, SAS or R"
SUFFIXES = {".csv", ".tsv", ".tab", ".txt", ".dat", ".data", ".arff", ".gz", ".bz2", ".xz", ".zip"}
SUFFIXES |= {*_WORKBOOKS, *_PARQUET, *statistical.FORMATS, *r_files.SUFFIXES}


class Reading(NamedTuple):
    """The `dataset` settings that say how a file is read."""

    target: object
    encoding: str = _UTF8
    sheet: str | int | None = None
    columns: Names = None
    member: str | None = None
    marks: Mapping[str, list[str]] = {}  # `dataset.missing`, by each column's folded name


def read_table(path: Path, how: Reading) -> pd.DataFrame:
    """Read a file by the format that its ending names. A text file's cells all stay text."""
    try:
        codecs.lookup(how.encoding)
    except LookupError:
        raise FlDpError(
            f"dataset.encoding={how.encoding}: there is no such encoding; try cp1252 or utf-16."
        ) from None
    try:
        return _read(path, how)
    except FlDpError as error:
        raise FlDpError(f"{path}: {error}") from None
    except UnicodeError as error:
        raise FlDpError(
            f"{path} cannot be read as {how.encoding} text ({error}). Name its encoding, as in "
            "dataset.encoding=cp1252 or dataset.encoding=utf-16."
        ) from None
    except Exception as error:  # each format's library has its own kinds of error
        raise FlDpError(f"{path} cannot be read as a table: {str(error).strip()}") from error


def _read(path: Path, how: Reading) -> pd.DataFrame:
    suffix = path.suffix.lower()
    if path.is_file() and not path.stat().st_size:
        raise FlDpError("the file is empty.")
    if suffix == ".zip":
        return _read_zip(path, how)
    if how.member is not None:
        raise FlDpError(f"dataset.member={how.member} is for a zip file.")
    if suffix in _PARQUET:
        return tidy(_read_parquet(path), how.columns)
    if suffix in _WORKBOOKS:
        return _read_excel(path, how)
    encoding = None if how.encoding == _UTF8 else how.encoding  # these formats name their own
    if suffix in r_files.SUFFIXES:
        return r_files.read_r(path, encoding, how.target, how.sheet, how.columns, how.marks)
    if suffix in statistical.FORMATS:
        return statistical.read_statistical(path, encoding, how.columns, how.marks)
    _require_text(path)
    is_arff = ".arff" in map(str.lower, path.suffixes[-2:])
    return _read_arff(path, how) if is_arff else _read_text(path, how)


def _require_text(path: Path) -> None:
    """Refuse a file with control codes other than UTF-16's zeros, which no encoding would mend."""
    with get_handle(path, "rb", compression="infer", is_text=False) as opened:
        start = opened.handle.read(4096)
    marked = start.startswith((codecs.BOM_LE, codecs.BOM_BE))
    if not marked and b"\0" in start and re.search(rb"[\x01-\x08]", start):
        raise FlDpError(f"it is no text. Save it as {FORMATS}, with that format's ending.")


def _read_zip(path: Path, how: Reading) -> pd.DataFrame:
    """Read the only or the named file of a zip. Hidden files, what a Mac adds and SAS's
    catalogues of labels do not count."""
    with ZipFile(path) as archive, TemporaryDirectory() as folder:
        files = (entry.filename for entry in archive.infolist() if not entry.is_dir())
        shown = [name for name in files if not re.search(r"(^|/)(\.[^/]|__MACOSX/)", name)]
        catalogues = [name for name in shown if name.lower().endswith(statistical.CATALOGUE)]
        members = [name for name in shown if name not in catalogues]
        if how.member is not None:
            by_name = [name for name in members if PurePosixPath(name).name == how.member]
            exact = len(by_name) != 1 or how.member in members
            members = (
                [cells.find(how.member, members, "dataset.member", "file")] if exact else by_name
            )
        if len(members) != 1:
            listed = ", ".join([*members[:12], "..."] if len(members) > 12 else members)
            raise FlDpError(
                f"it holds {len(members):,} files; name one in dataset.member. {listed}"
            )
        member = PurePosixPath(members[0])
        beside = [name for name in catalogues if PurePosixPath(name).parent == member.parent]
        for name in (*members, *beside):
            copy = Path(folder, PurePosixPath(name).name)
            with archive.open(name) as packed, copy.open("wb") as unpacked:
                shutil.copyfileobj(packed, unpacked)
        return _read(Path(folder, member.name), how._replace(member=None))


def _read_parquet(path: Path) -> pd.DataFrame:
    """Read a Parquet file, in which one gap must not round a column's long integers to floats."""
    frame = pd.read_parquet(path)
    floats = frame.select_dtypes("float64")
    if rounded := [name for name in floats if floats[name].abs().max() >= cells.EXACT_IN_FLOAT]:
        exact = pd.read_parquet(path, dtype_backend="numpy_nullable")
        for name in rounded:
            if exact[name].dtype.kind in "iu":
                frame[name] = exact[name].array
    return frame


def _read_arff(path: Path, how: Reading) -> pd.DataFrame:
    """Read an ARFF file. The categories that its header declares go to `attrs["categories"]`."""
    import arff

    with get_handle(path, "r", encoding=how.encoding, compression="infer") as opened:
        content = arff.load(opened.handle)
    names, kinds = zip(*content["attributes"], strict=True)
    frame = tidy(pd.DataFrame(content["data"], columns=list(names)), how.columns)
    declared = zip(frame, kinds, strict=True)
    frame.attrs["categories"] = {name: kind for name, kind in declared if isinstance(kind, list)}
    return frame


def _read_excel(path: Path, how: Reading) -> pd.DataFrame:
    with pd.ExcelFile(path) as book:
        read = partial(pd.read_excel, book, header=None, dtype=object, na_filter=False)
        sheet = how.sheet
        others: list[str] = []
        if sheet is None:
            tops = {name: read(name, nrows=PEEK) for name in book.sheet_names}
            sheet, *others = _sheets_of_data(tops, how.target) or book.sheet_names[:1]
        elif sheet not in range(len(book.sheet_names)):
            sheet = cells.find(sheet, list(book.sheet_names), "dataset.sheet", "sheet")
        frame = table_in(read(sheet), how.target, how.columns)
    if others:
        note = f"only the sheet {sheet!r} is read; dataset.sheet can name {', '.join(others)}"
        frame.attrs["notes"] = [*frame.attrs.get("notes", ()), note]
    return frame


def _sheets_of_data(tops: Mapping[str, pd.DataFrame], target: object) -> list[str]:
    """Return the sheets that name the target, less any codebook, which lists downwards the names
    that another sheet has across."""
    across, down = {}, {}
    for name, top in tops.items():
        if names_target(top.to_numpy().ravel(), target):
            words = top.map(cells.fold).to_numpy()
            row, column = np.argwhere(words == cells.fold(target))[0]
            across[name], down[name] = set(words[row]) - {""}, set(words[:, column]) - {""}

    def describes(name: str, other: str) -> bool:
        shared = len(down[name] & across[other])
        return name != other and shared > max(1, min(len(down[name]), len(across[other])) / 2)

    return [name for name in down if not any(describes(name, other) for other in across)]


def _read_text(path: Path, how: Reading) -> pd.DataFrame:
    with get_handle(path, "r", encoding=how.encoding, compression="infer") as opened:
        lines = list(islice(opened.handle, PEEK))
    if any("\0" in line for line in lines[:1]):
        raise UnicodeError("it has NUL characters")
    csv.field_size_limit(max(csv.field_size_limit(), sum(map(len, lines))))  # for a long text
    separator, rows = _separated(lines, how.target if how.columns is None else None)
    grid = pd.read_csv(
        path,
        sep=separator,
        encoding=how.encoding,
        header=None,
        names=range(max(map(len, rows))),
        dtype=str,
        na_filter=False,
        skipinitialspace=True,
        skip_blank_lines=False,
    )
    frame = table_in(grid, how.target, how.columns)
    frame.attrs["separator"] = separator
    if notes := list(_stray_quotes(frame, separator)):
        frame.attrs["notes"] = [*frame.attrs.get("notes", ()), *notes]
    return frame


def _separated(lines: list[str], target: object) -> tuple[str, list[list[str]]]:
    """Return the separator, and the lines' cells. Most files have spaces in their cells, so those
    are the last resort."""
    reader = partial(csv.reader, skipinitialspace=True)
    marks = [mark for mark in _SEPARATORS if any(mark in line for line in lines)] or [","]
    readings = {mark: list(reader(lines, delimiter=mark)) for mark in marks}
    mark = max(readings, key=lambda mark: _plausibility(readings[mark], target))
    spaced = list(reader((" ".join(line.split()) for line in lines), delimiter=" "))
    if target is not None and [cells.fold(line) for line in lines[:1]] == [cells.fold(target)]:
        return mark, readings[mark]  # the one column that a model of texts needs
    named, alike, _ = _plausibility(readings[mark], target)
    named_by_spaces, alike_by_spaces, _ = _plausibility(spaced, target)
    as_good = named_by_spaces and alike_by_spaces >= alike
    if not named and (as_good or alike_by_spaces > 2 * alike):
        return _SPACES, spaced
    return mark, readings[mark]


def _stray_quotes(frame: pd.DataFrame, separator: str) -> Iterator[str]:
    """Yield a note for each column in which a stray quote seems to have swallowed whole rows."""
    for place, (name, column) in enumerate(frame.items()):
        if not (breaks := bulk.has_breaks(column)).any():
            continue
        others = [*range(place + 1, frame.shape[1]), *range(place)]  # in the order that they follow
        forms = [set(map(_form, frame.iloc[:PEEK, other])) for other in others]
        spanning = column[breaks]
        holds_rows = partial(_holds_rows, separator=separator, before=place, forms=forms)
        swallowed = spanning[spanning.map(holds_rows).astype(bool)].str.count("\n")
        if len(swallowed):
            yield (
                f"{name}: quoted cells, the first in row {swallowed.index[0] + 1:,} of the data, "
                f"hold {swallowed.sum():,} line(s) that look like rows; check for a stray quote"
            )


def _holds_rows(cell: str, separator: str, before: int, forms: list[set[str]]) -> bool:
    """Whether most of a cell's line breaks have the other columns' cells around them, as the ends
    of rows would. `before` columns precede the cell's, and `forms` has those of the others."""
    pattern = separator if separator == _SPACES else re.escape(separator)
    lines = [re.split(pattern, line.strip(" \r")) for line in cell.split("\n")]
    after, like_rows = len(forms) - before, 0
    for ending, starting in pairwise(lines):
        if len(ending) > after and len(starting) > before:
            around = [*ending[len(ending) - after :], *starting[:before]]
            alike = sum(_form(text) in usual for text, usual in zip(around, forms, strict=True))
            like_rows += alike > 0 and 2 * alike >= len(forms)
    return 2 * like_rows >= len(lines)


def _form(cell: object) -> str:
    """Return a cell's text with every number in it made alike."""
    return re.sub(r"-?[\d.]*\d", "0", cells.text(cell))


def _plausibility(rows: list[list[str]], target: object) -> tuple[bool, int, int]:
    """Rate a separator's reading: whether it sets the target's name apart, how many rows have the
    commonest width, and that width."""
    widths = Counter(len(row) for row in rows if len(row) > 1).most_common(1) or [(0, 0)]
    named = target is not None and any(len(row) > 1 and names_target(row, target) for row in rows)
    return named, widths[0][1], widths[0][0]
