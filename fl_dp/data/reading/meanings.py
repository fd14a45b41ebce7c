"""What a column's name and held-out cells say that it is: an identifier, a code, or a date."""

import re
from itertools import takewhile

import numpy as np
import pandas as pd

from fl_dp.data.reading import bulk, cells

_PEOPLE = {"patient", "student", "person", "user", "customer", "subject", "member", "employee"}
_PEOPLE |= {"participant", "applicant", "borrower", "respondent", "defendant", "household"}
_IDS, _NUMBERS = {"id", "uid", "pid", "uuid", "mrn", "ssn"}, {"no", "nr", "nbr", "number"}
_CODES = {"code", "cd", "icd", "zip", "zipcode", "postcode"}
_DATES = {"date", "dt", "dob", "datetime", "timestamp", "birthdate", "birthday", "datum"}
_SITES = {"site", "hospital", "hosp", "hospnum", "clinic", "centre", "center", "institution", "lab"}
_SITES |= {"laboratory", "practice", "facility", "school", "country", "cohort", "study", "source"}
_CODE_CELL = re.compile(r"0\d+|[a-z]\d+(\.\d+)?")  # 038, V57
_ROW_NUMBERS = re.compile(r"(?i:row[ ._]?names?|unnamed:? [\d.]+)|\.\.\.\d+|X(\.\d+)?")
_WEIGHTS = re.compile(
    r"(sampl(e|ing)|survey|svy|design|fnl|per|household|hh|post ?strat(ification)?"
    r"|replicate|raked|raking|instance) ?(weights?|wgh?t|wt)"
    r"|[pd]weight|anweight|pspwght|p?wgtp|llcpwt|wt(int|mec) (yr|prp)|wtss(all|ps)?|wtfa( a)?"
)
_SERIAL_DATES = 5_000, 60_000  # as a spreadsheet counts days: 1913 to 2064


def _words(name: str) -> list[str]:
    """Split a name such as `patientNbr`, `id_student` or `studentid` into its words."""
    parted = re.sub(rf"(?i)^({'|'.join(_PEOPLE)})(id|no|nbr)$", r"\1 \2", name)
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", parted).casefold())


def names_a_number(name: str) -> bool:
    """Whether a name is an identifier's, as `visit_id`, `id_site` or `case_number` are, and
    `number_of_visits` is not."""
    words = _words(name)
    return bool(words) and (words[0] in _IDS or words[-1] in _IDS | _NUMBERS)


def names_a_person(name: str) -> bool:
    """Whether a name is that of a person's identifier, such as `patient_id` or `mrn`."""
    words = _words(name)
    people = set(words) - _IDS - _NUMBERS - {"num", "key"}
    numbered = names_a_number(name) or words[-1:] in (["num"], ["key"])
    return words in (["mrn"], ["ssn"]) or (numbered and bool(people) and people <= _PEOPLE)


def row_numbers_among(names: list[str]) -> list[str]:
    """Return the first columns if they have names that R or pandas gives to row numbers. `X` is a
    measurement beside `Y` or `X1`, or where there is nothing else."""
    first = list(takewhile(_ROW_NUMBERS.fullmatch, names))
    measured = first == names or not {"Y", "X1", "X2"}.isdisjoint(names)
    return [name for name in first if not (measured and name.startswith("X"))]


def holds_names(name: str) -> bool:
    """Whether a column is one of people's names, as `name` or `patient_name` are, and `drug_name`
    is not."""
    *others, last = _words(name) or [""]
    return last in ("name", "fullname") and set(others) <= _PEOPLE | {"full"}


def names_a_site(name: str) -> bool:
    """Whether a name is that of the place at which a row was recorded, as `hospital_id` is, and
    `hospital_days` and `tumour_site` are not."""
    words = set(_words(name)) - _IDS - _NUMBERS - {"name", "num", "code"}
    return bool(words) and words <= _SITES


def names_weights(name: str) -> bool:
    """Whether a name is that of sampling weights, as `sample_weight` and NHANES's `WTMEC2YR` are.
    `weight` by itself is a body's."""
    return bool(_WEIGHTS.fullmatch(" ".join(_words(name))))


def names_a_code(name: str) -> bool:
    """Whether a name is that of a code, such as `ward_id`, `icd_main` or `zip`."""
    words = _words(name)
    return bool(words) and bool({words[0], words[-1]} & (_IDS | _CODES))


def holds_codes(written: pd.Series) -> bool:
    """Whether some filled cells are written as no quantity is, such as 038 or V57. A single one may
    be a slip."""
    if not re.search(r"[^0-9.\n-]|\n0\d", f"\n{bulk.lines(written)}"):
        return False
    odd = cells.each(written, lambda cell: bool(_CODE_CELL.fullmatch(cells.fold(cell))), bool)
    return bool(odd.sum() >= max(2, len(written) / 200))


def may_be_serial_dates(name: str, values: np.ndarray) -> bool:
    """Whether numbers may be a spreadsheet's dates: by the column's name, or under any name if they
    are many whole numbers within a few decades of ours."""
    values = values[~np.isnan(values)]
    first, last = _SERIAL_DATES
    if not len(values) or values.min() < first:
        return False
    if _DATES.isdisjoint(_words(name)):
        first, last = 36_526, 47_483  # 2000 to 2029
        if len(np.unique(values)) <= 20 or (values % 1).any():
            return False
    return bool(((values >= first) & (values <= last)).all())
