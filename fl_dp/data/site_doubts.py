"""Sites whose column seems to have another unit, or other codes, than the other sites' have.

Sites really differ in their patients, so only two plain signs count. Numbers are a multiple of the
others', and hardly overlap with them. Or a site's common values occur nowhere else, while it lacks
the usual ones. As in `doubts`, this reads training rows, and so never changes the reading.
"""

import json
import re
import shlex
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd

from fl_dp.data.encoding.features import Encoding, Number
from fl_dp.data.names import natural, spellings, text_counts
from fl_dp.data.reading import bulk, cells, meanings
from fl_dp.data.reading.sites import SITE
from fl_dp.data.site_maps import site_key, sites_column
from fl_dp.data.stages import Prepared

Sites = Mapping[str, np.ndarray]  # each site's places in the table, by its name
Compared = Mapping[str, str | None]  # columns, with the decimal mark of each that may be a quantity

_FEWEST_ROWS = 20  # with a value, for a site to be judged
_FEWEST_NUMBERS = 6  # distinct ones; fewer are codes, or describe the site itself
# A factor between two medians, and the share at each end of the numbers that may overlap with it.
# Pounds and inches meet the first, and skewed numbers such as times only the second.
_FACTORS = {1.8: 0.1, 8.0: 0.25}
_LOW_TO_HIGH = 0.1, 0.5, 0.9  # the quantiles at which the factor is taken
_GAP = 1.5  # the factor between two sites' medians from which their units may differ
_MOST_CODES = 20  # of all the sites together
_STRAY = 0.01  # a value is absent where its share is less than this part of its share elsewhere
_FEWEST_EXPECTED = 5  # rows that a site should have had of the values that it lacks
_LEAST_MISMATCH = 0.5  # the shares of the two sides' own values, added
_MOST_LISTED = 4


class Difference(NamedTuple):
    """How a site's column stands out, and the value of `dataset.map` that might mend it."""

    site: str
    column: str
    text: str
    remedy: str


def doubt_sites(table: Prepared, columns: Compared, confirmed: tuple[object, ...]) -> None:
    """Doubt the sites that stand out in one of these columns.

    `confirmed` is `dataset.differs`. Clients that are no places, such as bands of age, are meant to
    differ, and are not compared.
    """
    column = sites_column(table)
    if column is None or not (column == SITE or meanings.names_a_site(column)):
        return
    names = spellings(table.frame[column], [])
    sites = {str(name): rows for name, rows in names.groupby(names).indices.items() if name}
    real = {cells.fold(entry) for entry in confirmed}
    sites = {
        site: rows for site, rows in sites.items() if not {site_key(site), cells.fold(site)} & real
    }
    differences = [
        difference
        for name, decimal in columns.items()
        if name != column and cells.fold(name) not in real
        for difference in _differences(table.frame[name], decimal, sites)
        if cells.fold(_key(difference)) not in real
    ]
    if differences:
        table.doubt(_message(differences, confirmed))


def columns_read(table: Prepared, encoding: Encoding) -> Compared:
    """Return the target, the protected columns and the features, other than dates."""
    roles = table.roles
    decimal = "," if table.settings.decimal == "comma" else "."
    columns: dict[str, str | None] = {roles.target: decimal}
    columns |= dict.fromkeys(roles.protected)
    for feature in encoding.features:
        if not isinstance(feature, Number):
            columns[feature.column] = None
        elif feature.reader == "number":
            columns[feature.column] = feature.notation
    return columns


def _differences(column: pd.Series, decimal: str | None, sites: Sites) -> list[Difference]:
    by_units = list(_other_units(column, decimal, sites)) if decimal else []
    return by_units or list(_other_codes(column, sites))


def _other_units(column: pd.Series, decimal: str, sites: Sites) -> Iterator[Difference]:
    """Compare each site's numbers with those of the largest group of sites that are alike. Zeros
    and signs say nothing of a unit."""
    sizes = np.abs(bulk.numbers(column, decimal))
    by_site = {site: sizes[rows][sizes[rows] > 0] for site, rows in sites.items()}
    by_site = {
        site: values
        for site, values in by_site.items()
        if len(values) >= _FEWEST_ROWS and len(np.unique(values)) >= _FEWEST_NUMBERS
    }
    if len(by_site) < 2:
        return
    medians = {site: float(np.median(values)) for site, values in by_site.items()}
    alike = max(_runs(medians), key=lambda run: (len(run), sum(len(by_site[s]) for s in run)))
    usual = np.concatenate([by_site[site] for site in alike])
    usual_median = float(np.median(usual))
    for site in by_site.keys() - alike:
        is_larger = medians[site] > usual_median
        if _is_a_multiple(*((by_site[site], usual) if is_larger else (usual, by_site[site]))):
            text = f"is typically {medians[site]:.3g}, and {usual_median:.3g} at {_few(alike)}"
            remedy = f"{{{'divide' if is_larger else 'multiply'}: FACTOR}}"
            yield Difference(site, str(column.name), text, remedy)


def _runs(medians: Mapping[str, float]) -> list[list[str]]:
    """Group the sites, which are parted only where their medians leave a gap. Sites that really
    differ tend to do so by degrees."""
    runs: list[list[str]] = []
    for site in sorted(medians, key=medians.__getitem__):
        if not runs or medians[site] >= _GAP * medians[runs[-1][-1]]:
            runs.append([])
        runs[-1].append(site)
    return list(map(sorted, runs))


def _is_a_multiple(larger: np.ndarray, smaller: np.ndarray) -> bool:
    """Whether some numbers are so many times the others that the two hardly overlap.

    A unit scales low and high numbers alike, which is not how children's ages differ from adults'.
    """
    ratios = np.quantile(larger, _LOW_TO_HIGH) / np.quantile(smaller, _LOW_TO_HIGH)
    ratio = ratios[1]
    is_even = ratios.max() / ratios.min() <= np.sqrt(ratio)
    return is_even and any(
        ratio >= factor and np.quantile(larger, end) > np.quantile(smaller, 1 - end)
        for factor, end in _FACTORS.items()
    )


def _other_codes(column: pd.Series, sites: Sites) -> Iterator[Difference]:
    """Compare each site's values with those of the sites that have the commonest set of them."""
    codes, distinct = cells.distinct(column)
    if len(distinct) > _MOST_CODES * len(sites):
        return
    names, of_distinct = np.unique(list(map(cells.name, distinct)), return_inverse=True)
    filled = names != ""
    if filled.sum() > _MOST_CODES:
        return
    counts = {
        site: np.bincount(of_distinct[codes[rows]], minlength=len(names)) * filled
        for site, rows in sites.items()
    }
    # A site with one value, such as a hospital for women, shows no coding.
    counts = {
        site: rows
        for site, rows in counts.items()
        if rows.sum() >= _FEWEST_ROWS and np.count_nonzero(rows) > 1
    }
    by_values: dict[bytes, list[str]] = {}
    for site, rows in counts.items():
        by_values.setdefault((rows > 0).tobytes(), []).append(site)
    if len(by_values) < 2 or _is_nested(np.array(list(counts.values())) > 0):
        return
    alike = max(
        by_values.values(), key=lambda group: (len(group), sum(counts[s].sum() for s in group))
    )
    # A value may be too rare for those sites, so the suspects then face all the others together.
    usual = np.sum([counts[site] for site in alike], axis=0)
    suspects = [site for site in counts if _is_recoded(counts[site], usual)]
    usual = np.sum([rows for site, rows in counts.items() if site not in suspects], axis=0)
    for site in suspects:
        if _is_recoded(counts[site], usual):
            values = _values(column.iloc[sites[site]])
            others = _values(column.iloc[np.concatenate([sites[other] for other in alike])])
            text = f"has {_few(values)}, in place of {_few(others)} at {_few(alike)}"
            pairs = ", ".join(f"{_as_typed(value)}: NEW" for value in values[:_MOST_LISTED])
            yield Difference(site, str(column.name), text, f"{{values: {{{pairs}}}}}")


def _is_nested(has_value: np.ndarray) -> bool:
    """Whether three or more sites each have values of their own, as they have their own wards.

    `has_value` is (sites, values). Pairs of values are more likely spellings of one question.
    """
    is_shared = has_value.sum(axis=0).max() > 1
    return len(has_value) > 2 and not is_shared and has_value.sum(axis=1).max() > 2


def _is_recoded(counts: np.ndarray, usual: np.ndarray) -> bool:
    """Whether two sets of rows have about as many values, and each has some that the other lacks by
    more than chance. The arrays count each value's rows."""
    if abs(np.count_nonzero(counts) - np.count_nonzero(usual)) > 1:
        return False
    shares, usual_shares = counts / counts.sum(), usual / usual.sum()
    only_here = shares[usual_shares < _STRAY * shares].sum()
    only_elsewhere = usual_shares[shares < _STRAY * usual_shares].sum()
    expected = min(only_here * usual.sum(), only_elsewhere * counts.sum())
    return expected >= _FEWEST_EXPECTED and only_here + only_elsewhere >= _LEAST_MISMATCH


def _values(column: pd.Series) -> list[str]:
    return sorted(filter(cells.name, text_counts(column)), key=natural)


def _few(names: list[str]) -> str:
    listing = ", ".join(names[:_MOST_LISTED])
    return f"{listing}, ..." if len(names) > _MOST_LISTED else listing


def _key(difference: Difference) -> str:
    return f"{site_key(difference.site)}.{difference.column}"


def _message(differences: list[Difference], confirmed: tuple[object, ...]) -> str:
    """Describe the first differences with their maps, and give a setting that confirms all."""
    differences = sorted(differences)
    lines = [
        "The sites may not use the same units or codes. Either side of a difference can be mapped."
    ]
    for difference in differences[:_MOST_LISTED]:
        setting = shlex.quote(f"dataset.map.{_key(difference)}={difference.remedy}")
        lines.append(
            f"  At {difference.site}, {difference.column} {difference.text}. To map it, fill in "
            f"{setting}."
        )
    if len(differences) > _MOST_LISTED:
        lines.append(f"  There are {len(differences) - _MOST_LISTED:,} more.")
    sites_of = Counter(difference.column for difference in differences)
    entries = [d.column if sites_of[d.column] > _MOST_LISTED else _key(d) for d in differences]
    listing = ",".join(map(_as_typed, dict.fromkeys([*map(cells.text, confirmed), *entries])))
    lines.append(f"If they really differ so, add {shlex.quote(f'dataset.differs=[{listing}]')}.")
    return "\n".join(lines)


def _as_typed(value: str) -> str:
    """Write a value as it can stand within [ ] or { } on the command line."""
    return (
        value
        if re.fullmatch(r"[\w.-]+", value, re.ASCII)
        else json.dumps(value, ensure_ascii=False)
    )
