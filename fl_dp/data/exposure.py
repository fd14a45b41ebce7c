"""`dataset.exposure` and `dataset.reference`: the column that a question is about, and the levels
with which the others are compared."""

from fl_dp.data.encoding.features import Category, Encoding
from fl_dp.data.encoding.fitting import Declarations
from fl_dp.data.reading import cells
from fl_dp.data.stages import Prepared
from fl_dp.errors import require

MUST_BE_DECLARED = "noisy counts could lose a rare value; declare its dataset.categories or bounds."


def exposure_in(table: Prepared) -> str | None:
    """Return the exposure's column as the table spells it, or None if the settings name none."""
    if table.schema.exposure is None:
        return None
    return cells.find(table.schema.exposure, list(table.frame), "dataset.exposure")


def require_whole(
    table: Prepared,
    encoding: Encoding,
    left_out: dict[str, str],
    declarations: Declarations,
    estimated: bool,
) -> None:
    """Refuse an encoding that leaves the exposure out, or that pools some of its values."""
    if (name := exposure_in(table)) is None:
        return
    require(
        not estimated or declarations.declares(name), "dataset.exposure", name, MUST_BE_DECLARED
    )
    features = [feature for feature in encoding.features if feature.column == name]
    reason = left_out.get(name, "it is the target, or is encoded")
    require(features, "dataset.exposure", name, f"it must be a feature, and is not ({reason}).")
    if isinstance(category := features[0], Category):
        column = table.frame[name]
        pooled = column[(category.places(column) == len(category.values)) & cells.filled(column)]
        if len(pooled):
            table.doubt(
                f"dataset.exposure={name}: {len(pooled):,} cell(s), such as "
                f"{cells.text(pooled.iloc[0])!r}, would count as unseen; list all its values in "
                "dataset.categories."
            )


def reference_levels(table: Prepared, encoding: Encoding) -> dict[str, str]:
    """Return `dataset.reference`, with each column and level as the encoding spells it."""
    categories = {f.column: f.values for f in encoding.features if isinstance(f, Category)}
    levels = {}
    for name, level in (table.schema.reference or {}).items():
        column = cells.find(name, list(table.frame), "dataset.reference")
        setting = f"dataset.reference.{name}"
        require(column in categories, setting, level, "that column is no feature with categories.")
        values = categories[column]
        advice = f"give one of {', '.join(filter(None, values))}, or add it to dataset.categories."
        require(cells.name(level) in values, setting, level, advice)
        levels[column] = cells.name(level)
    return levels
