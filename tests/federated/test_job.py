from dataclasses import dataclass, replace

import pytest

from fl_dp.errors import FlDpError
from fl_dp.extend import Algorithm, PrivacyMechanism
from fl_dp.methods.fairfed import Histogram
from tests.builders import job


@dataclass(frozen=True)
class Setting(Algorithm):
    changes: dict

    def configure(self, parts):
        return replace(parts, **self.changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"solver": print}, "past the mechanism's noise"),
        ({"row_release": print}, "past the mechanism's noise"),
        ({"query": Histogram(0)}, "budget_share=0"),
        ({"query": Histogram(-1)}, "budget_share=-1"),
    ],
)
def test_an_algorithm_cannot_read_rows_for_free_in_a_private_job(changes, message):
    assert job(algorithm=Setting("size", changes), mechanism=PrivacyMechanism()).guarantee == "none"
    with pytest.raises(FlDpError, match=message):
        job(algorithm=Setting("size", changes))
