"""What a report calls its methods, and how it says which settings are meant."""

import pytest
from matplotlib import rc_context

from fl_dp.evaluation.intervals import Estimate
from fl_dp.reporting.figures.panels import STYLE, Line, Panel, grid
from fl_dp.reporting.runs.cell import Cell
from fl_dp.reporting.runs.grouping import method_labels
from fl_dp.reporting.text import where
from fl_dp.reporting.words import title
from fl_dp.tracking.runs import StoredRun
from tests import figures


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


def test_the_column_of_sites_is_named_once():
    settings = {"dataset.client_column": "ward", "partition.column": "ward"}
    assert title(settings) == "a client for each ward"


def test_a_title_puts_a_search_in_words():
    space = '{"training.lr": [0.1, 0.3], "privacy.clip_norm": ["auto", 2.0]}'
    assert title({"tune.space": space}) == "trying learning rate 0.1 or 0.3 and clip norm auto or 2"
    assert title({"tune.space": '{"training": {"lr": 0.1}}'}) == "trying learning rate 0.1"
    assert title({"tune.space": "{}"}) == "trying the usual values"


def test_a_title_names_the_protected_columns_as_groups():
    assert title({"dataset.protected": "Race"}) == "groups by Race"
    assert title({"dataset.protected": '["Race","sex"]'}) == "groups by Race and sex"


@pytest.mark.parametrize("others", [["dpsgd"], ["dpsgd", "objective"]])
def test_a_long_category_is_wrapped_whole_and_leaves_its_panel_room(others):
    points = dict.fromkeys([*others, "output_paper"], Estimate(0.5, 0.4, 0.6, 2))
    with rc_context(STYLE):
        figure = grid([[Panel("mechanism", "f1", [Line("", points, 0)], "names")] * 2])
    assert figures.faults(figure) == []
    axes = figure.axes[0]
    assert axes.get_xticklabels()[-1].get_text().split()[-1] == "published"
    assert axes.bbox.height > 0.3 * figure.bbox.height
