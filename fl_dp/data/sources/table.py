"""A user's own table: a file, one for each site, or a DataFrame given from Python."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar

import pandas as pd

from fl_dp.data.doubts import doubt_codes, doubt_totals, doubt_units
from fl_dp.data.encoding.features import Encoding
from fl_dp.data.encoding.schema import Schema
from fl_dp.data.reading import cells, redcap, sites
from fl_dp.data.reading.files import FORMATS, Reading, read_table
from fl_dp.data.reading.headers import tidy
from fl_dp.data.settings import Value, Values, listed, marks_by_column
from fl_dp.data.site_doubts import columns_read, doubt_sites
from fl_dp.data.site_maps import converted, renamed, site_maps
from fl_dp.data.sources.two_files import TwoFiles
from fl_dp.data.stages import Evidence, Prepared, Raw, Sides
from fl_dp.errors import FlDpError, require


@dataclass(frozen=True, kw_only=True)
class Table(TwoFiles):
    """The table at `path`, or the DataFrame `frame`. The other fields say how a file is read,
    and how its sites differ."""

    encoding: str = "utf-8-sig"
    sheet: str | int | None = None
    frame: Any = None
    columns: tuple[Value, ...] | None = field(default=None, metadata={"neutral": True})
    member: str | None = field(default=None, metadata={"neutral": True})
    map: dict[str | int, Any] | None = field(default=None, metadata={"neutral": True})
    differs: Values = field(default=None, metadata={"neutral": True})

    keeps_own_clients: ClassVar[bool] = True  # whatever `nodes` says

    def __post_init__(self) -> None:
        has_rows = self.path or self.frame is not None
        require(has_rows, "dataset.path", "null", f"name a file of {FORMATS}, or a folder of them.")
        advice = "it takes a DataFrame; for a dict of arrays, use dataset=arrays."
        require(not isinstance(self.frame, dict), "dataset", "table", advice)
        site_maps(self.map)  # which refuses a map that is malformed
        super().__post_init__()

    @classmethod
    def client_column_in(cls, settings: Mapping[str, Any]) -> str | None:
        by_file = settings.get("frame") is None and settings.get("path")
        return sites.SITE if by_file and sites.names_sites(settings["path"]) else None

    def read(self) -> pd.DataFrame:
        if self.frame is not None:
            return tidy(self.frame, self.columns)
        marks = {
            cells.fold(column): list(map(cells.text, listed(values)))
            for column, values in marks_by_column(self.missing).items()
        }
        how = Reading(self.target, self.encoding, self.sheet, self.columns, self.member, marks)
        if sites.names_sites(self.path):
            files = sites.site_files(str(self.path))
            maps = site_maps(self.map)
            tables = {
                site: renamed(read_table(file, how), site, maps) for site, file in files.items()
            }
            return sites.joined(tables, self.target, self._uses)
        path = Path(str(self.path)).expanduser()
        require(path.exists(), "dataset.path", self.path, "there is no such file.")
        return read_table(path, how)

    def _uses(self, column: str) -> bool:
        """Whether the settings make this column a feature or a protected one."""

        def among(*names: Value) -> bool:
            return cells.fold(column) in map(cells.fold, names)

        chosen = self.features is None or among(*listed(self.features))
        return among(*listed(self.protected)) or (chosen and not among(*listed(self.drop)))

    def read_with_inputs(self) -> Raw:
        frame = self.read()
        return Raw(frame, marks=frame.attrs.pop("marks", {}))

    def prepared(self, raw: Raw, schema: Schema, sealed: bool = False) -> Prepared:
        table = super().prepared(raw, schema, sealed)
        if table.roles.event:  # before one site's codes can pass for competing causes
            doubt_sites(table, {table.roles.event: None}, listed(self.differs))
        return table

    def completed(self, table: Prepared) -> Raw:
        doubt_units(table)
        doubt_totals(table)
        if maps := site_maps(self.map):
            table = replace(table, raw=table.raw._replace(frame=converted(table, maps)))
        if not redcap.has_later_rows(table.frame):
            return table.raw
        person, advice = table.roles.person, redcap.advice(table.frame)
        if person is None:
            raise FlDpError(advice)
        if redcap.lacks_ids(table.frame[person]):
            table.doubt(advice)
        table.notes.append(
            "as in a REDCap export, a person's baseline fills their later rows' gaps"
        )
        filled = redcap.with_baselines(table.frame, person, table.roles.target)
        return table.raw._replace(frame=filled)

    def find_encoding(
        self, table: Prepared, columns: list[str], sides: Sides, evidence: Evidence
    ) -> tuple[Encoding, dict[str, str]]:
        encoding, left_out = super().find_encoding(table, columns, sides, evidence)
        doubt_codes(table, evidence.declarations, encoding)
        doubt_sites(table, columns_read(table, encoding), listed(self.differs))
        return encoding, left_out
