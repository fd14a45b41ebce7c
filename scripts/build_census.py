"""Rebuild the bundled Census-Income table from the UCI files.

    python scripts/build_census.py [FOLDER]

FOLDER holds census-income.data and census-income.test, compressed or not. Without it, they are
downloaded.
"""

import sys
import tarfile
import zipfile
from pathlib import Path

import pandas as pd

from fl_dp.data.reading.download import Remote
from fl_dp.data.sources.census import BUNDLED

REMOTE = Remote(
    "census",
    "census.zip",
    "https://archive.ics.uci.edu/static/public/117/census+income+kdd.zip",
    "54fd206becffcfaf099544c3938c681d64a65709800c94c00a4fba0a00df10c9",
)
FILES = ("census-income.data", "census-income.test")
COLUMNS = (
    *("age", "class_of_worker", "industry_code", "occupation_code", "education", "wage_per_hour"),
    *("enrolled", "marital_status", "major_industry", "major_occupation", "race"),
    *("hispanic_origin", "sex", "union_member", "unemployment_reason", "employment_status"),
    *("capital_gains", "capital_losses", "dividends", "tax_status", "previous_region"),
    *("previous_state", "household_detail", "household_summary", "instance_weight"),
    *("migration_msa", "migration_region", "migration_within_region", "same_house"),
    *("previous_sunbelt", "employer_size", "parents_present", "father_country", "mother_country"),
    *("birth_country", "citizenship", "self_employed", "veteran_questionnaire"),
    *("veteran_benefits", "weeks_worked", "year", "income"),
)
# Amiri et al. 2022 give no recipe. These limits reproduce their row count and their Table I.
KEPT = (
    "age >= 10 and capital_gains <= 30000 and capital_losses <= 3000 and dividends <= 60000 "
    "and instance_weight <= 13000"
)
RENAMED = {
    "race": {"Amer Indian Aleut or Eskimo": "Other", "Asian or Pacific Islander": "Asian"},
    "income": {"- 50000.": "<=50K", "50000+.": ">50K"},
}


def read(path: Path) -> pd.DataFrame:
    """Read both UCI files, from a folder or from the downloaded archive."""
    options = {"header": None, "names": COLUMNS, "skipinitialspace": True, "na_filter": False}
    if path.is_dir():
        return pd.concat([pd.read_csv(min(path.glob(f"{name}*")), **options) for name in FILES])
    with zipfile.ZipFile(path) as outer, tarfile.open(fileobj=outer.open("census.tar.gz")) as inner:
        return pd.concat([pd.read_csv(inner.extractfile(name), **options) for name in FILES])


def build(folder: str | None) -> pd.DataFrame:
    """Filter and rename the rows as the bundled table has them."""
    table = REMOTE.read(folder, read).drop_duplicates().query(KEPT).replace(RENAMED)
    table = table.drop(columns="instance_weight").reset_index(drop=True)
    return table.astype(
        {name: "int32" if table[name].dtype.kind == "i" else "category" for name in table}
    )


if __name__ == "__main__":
    census = build(sys.argv[1] if sys.argv[1:] else None)
    census.to_parquet(BUNDLED, compression="zstd", compression_level=19)
    print(pd.crosstab(census["income"], census["race"]))
