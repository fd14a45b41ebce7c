"""`dataset.schema=declared`: the encoding holds what the user declared, and nothing else."""

import pandas as pd
import yaml

from fl_dp.data.encoding.features import Category
from fl_dp.data.encoding.fitting import Declarations, fit_columns
from fl_dp.errors import FlDpError


def require_declared(rows: pd.DataFrame, known: Declarations, dropped: list[str]) -> None:
    """The error has a preset to fill in. It names the columns, and none of their values."""
    lacking = [column for column in rows if not known.declares(column)]
    if not lacking:
        return
    features, useless = fit_columns(rows[lacking], known, [], rows)
    kinds = {feature.column: type(feature) for feature in features}
    settings = {
        "schema": "declared",
        "bounds": {c: ["LOW", "HIGH"] for c, kind in kinds.items() if kind is not Category},
        "categories": {c: ["VALUE", "VALUE"] for c, kind in kinds.items() if kind is Category},
        "drop": [*dropped, *useless] * bool(useless),
    }
    template = yaml.safe_dump(
        {"dataset": {key: value for key, value in settings.items() if value}},
        default_flow_style=None,
        sort_keys=False,
        allow_unicode=True,
    )
    raise FlDpError(
        f"dataset.schema=declared: {len(lacking):,} column(s) have neither bounds nor categories. "
        "Fill this in from what is publicly known, with a date's bounds in years. Save it as "
        "conf/experiment/declared.yaml, and add `--config-dir conf experiment=declared`.\n\n"
        f"# @package _global_\n{template}"
    )
