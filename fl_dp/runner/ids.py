"""Whether a module that takes ids, as for an `Embedding`, can take a job's rows."""

from typing import Any

from fl_dp.config.jobs.setup import Setup
from fl_dp.data.dataset import Dataset
from fl_dp.data.encoding.sparse import in_pieces
from fl_dp.errors import FlDpError, require


def require_ids_fit(setup: Setup, data: Dataset, model: Any) -> None:
    if setup.job.model.dense or not model.examples.ids:
        return
    advice = "it adds noise to the rows, and this model takes ids; use mechanism=dpsgd."
    require(not setup.assembly.parts.row_release, "mechanism", setup.names["mechanism"], advice)
    try:
        for split in (data.train, data.test):
            for piece in in_pieces(split.features):
                model.require_known_ids(piece, "The dataset's inputs")
    except FlDpError as error:
        if data.encoding.block:
            raise
        advice = "A table's numbers are centred and scaled, so give ids with dataset=arrays."
        raise FlDpError(f"{error} {advice}") from error
