"""What a report calls its methods, and how it says which settings are meant."""

import pytest

from fl_dp.reporting.runs.cell import Cell
from fl_dp.reporting.runs.grouping import method_labels
from fl_dp.reporting.text import where
from fl_dp.tracking.runs import StoredRun


def cell(algorithm, trust="local", baseline=""):
    settings = {"epsilon": "1", "mechanism": "dpsgd", "algorithm": algorithm, "trust": trust}
    run = StoredRun("", "", "FINISHED", settings, {"privacy.trust": trust}, {})
    return Cell(None, settings, (run,), None, baseline)


def test_a_lone_method_goes_by_its_algorithm_and_a_baseline_by_its_name():
    cells = [cell("newton", "secure_sum"), cell("local", baseline="each client alone")]
    labels = method_labels(cells, ["algorithm"])
    assert list(labels.values()) == ["Newton's method", "each client alone"]


@pytest.mark.parametrize(
    ("names", "total", "expected"),
    [
        (["ε = 1", "no DP"], 3, "with ε = 1 and without DP"),
        (["FedProx, ε = 1"], 1, "with FedProx, ε = 1"),
        (["FedProx, ε = 1"], 4, "in 1 of 4 settings"),
        (list("abcd"), 4, "in all 4 settings"),
        ([""], 1, "overall"),
    ],
)
def test_settings_are_named_only_if_that_is_short(names, total, expected):
    assert where(names, total) == expected
