"""A table's schema, and the one way in which it is applied.

Each row is read from its own cells and the schema alone. No cell can raise an error, and a row that
cannot be used stays in its place as a blank. Studies, releases and real sites all end here. A
stored model and an export's score.py keep the `Encoding` and the `Groups`, and apply those.
"""

from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from fl_dp.data.dataset import Dataset, Split
from fl_dp.data.encoding.features import Encoding
from fl_dp.data.encoding.schema import Estimate
from fl_dp.data.encoding.sparse import Features
from fl_dp.data.exposure import exposure_in, reference_levels
from fl_dp.data.groups import Groups
from fl_dp.data.stages import Prepared, Raw
from fl_dp.data.targets import Target


@dataclass(frozen=True)
class TableSchema:
    """All that is needed to turn a row's cells into its features, its target and its group."""

    encoding: Encoding
    target: Target
    groups: Groups
    favourable: int  # the index of the class that people want
    left_out: dict[str, str] = field(default_factory=dict)  # columns, with the reason
    estimate: Estimate | None = None  # the noisy counts' result, if it came from any

    def apply(
        self,
        table: Prepared,
        train: np.ndarray,
        test: np.ndarray,
        usable: np.ndarray | bool = True,
    ) -> Dataset:
        """Read the rows at the places `train` and `test`. A row is blank if its target cannot be
        read, or if it is not `usable` for a reason of its source's."""
        frame, roles = table.frame, table.roles
        outcome = self.target.read(frame)
        groups = self.groups.read(frame)
        blank = ~(usable & (outcome.labels >= 0))

        def split(rows: np.ndarray, cells: pd.DataFrame) -> Split:
            _, labels, values = outcome.rows(rows)
            features = self._features(table.raw._replace(frame=cells), table.settings.keeps_indices)
            return Split(features, labels.clip(min=0), groups[rows], values, blank[rows])

        training_cells, held_out_cells = frame.iloc[train], frame.iloc[test]
        named_positive = table.settings.positive is not None or table.schema.favourable is not None
        return Dataset(
            train=split(train, training_cells),
            test=split(test, held_out_cells),
            classes=outcome.classes,
            groups=tuple(self.groups.names),
            privileged=self.groups.privileged,
            encoding=self.encoding,
            cells=training_cells,
            held_out_cells=held_out_cells,
            left_out=self.left_out,
            schema_share=self.estimate.training_share if self.estimate else 0.0,
            level_shares=self.estimate.level_shares if self.estimate else {},
            notes=tuple(table.notes),
            sealed=table.sealed,
            kept_whole=roles.kept_whole,
            protected=tuple(map(str, roles.protected)),
            favourable=self.favourable,
            person=roles.person,
            target=str(roles.target),
            named_positive=named_positive,
            scale=self.target.number(),
            entry=roles.entry if table.schema.enters_late else None,
            client_column=roles.clients,
            exposure=exposure_in(table),
            reference=reference_levels(table, self.encoding),
            bounded=tuple(table.settings.bounds),
            bands={name: tuple(cuts) for name, cuts in self.groups.bands.items()},
        )

    def _features(self, rows: Raw, sparse: bool) -> Features:
        if self.encoding.block:
            return self.encoding.of_array(rows.inputs[rows.frame.index.to_numpy()])
        encoding = replace(self.encoding, missing={})  # a prepared table has no marks left
        if sparse and encoding.features:
            return encoding.as_indices(rows.frame)
        return encoding.transform(rows.frame)
