"""The first screen's verdicts, on invented runs for which the right ones are known."""

import pandas as pd
import pytest

from fl_dp.config.report_options import ReportOptions
from fl_dp.reporting.options import Options
from fl_dp.reporting.runs.cell import Cell
from fl_dp.reporting.runs.study import Study
from fl_dp.reporting.sections.verdicts import topics, verdict_on
from fl_dp.tracking.runs import StoredRun

ODDS = "fairness/equalized_odds_difference"
USUAL = {"roc_auc": 0.8, "f1": 0.4, "calibration/slope": 0.98, ODDS: 0.1}
TAGS = {
    "format": "1",
    "data.synthetic": "false",
    "privacy.guarantee": "simulated",
    "privacy.unit": "record",
    "privacy.trust": "local",
}


def cell(epsilon, changes):
    """Three seeds, whose luck goes one way with DP and the other way without."""
    changes = dict(changes)
    fixed = {"classes_predicted": changes.pop("classes_predicted", 2)}
    settings = {"epsilon": epsilon, "mechanism": "dpsgd"}
    runs = []
    for seed in range(3):
        luck = (seed - 1) * (-0.001 if epsilon == "inf" else 0.001)
        metrics = {name: value + luck for name, value in (USUAL | changes).items()} | fixed
        params = settings | {"seed": str(seed)}
        runs.append(StoredRun(f"{epsilon} {seed}", "", "FINISHED", params, TAGS, metrics))
    return Cell(None, settings, tuple(runs), None, baseline="no DP" if epsilon == "inf" else "")


def verdicts(changes_by_epsilon, best=None):
    cells = [cell(*item) for item in ({"inf": {}} | changes_by_epsilon).items()]
    study = Study(None, pd.DataFrame(), cells, ["epsilon"], [], [])
    options = Options.of(ReportOptions(best=best), study.metrics, ["epsilon"], "roc_auc")
    notes = [verdict_on(topic, study) for topic in topics(study, options)]
    return {note.heading: note.text for note in notes}


def test_a_worse_calibration_is_told_though_the_auc_is_the_same():
    told = verdicts({"1": {"calibration/slope": 0.87}, "3": {}})
    assert list(told) == [
        "Accuracy: no clear change.",
        "Calibration: worse with privacy.",
        "Fairness: no clear change.",
    ]
    text = told["Calibration: worse with privacy."]
    assert "is 0.870 with ε = 1, against 0.980 without DP" in text and "ε = 3" not in text
    assert text.endswith("Risks are too extreme with ε = 1.")


def test_a_calibration_that_goes_both_ways_in_many_settings_is_told_in_two_sentences():
    slopes = {"0.1": 0.6, "1": 0.7, "2": 1.3, "3": 0.75, "9": 1.0, "inf": 0.92}
    told = verdicts({epsilon: {"calibration/slope": slope} for epsilon, slope in slopes.items()})
    assert told["Calibration: mixed."] == (
        "The calibration slope is worse in 4 of 5 settings (at worst 0.600, against 0.920 without "
        "DP), but it is better with ε = 9. Risks are too extreme or too alike in 4 of 6 settings."
    )


@pytest.mark.parametrize(
    ("private", "plain", "verdict"),
    [
        (1.2, 0.98, "worse with privacy"),
        (0.99, 0.8, "better with privacy"),
        (1.03, 0.99, "close to ideal"),
    ],
)
def test_a_slope_is_judged_by_its_distance_from_one(private, plain, verdict):
    told = verdicts({"1": {"calibration/slope": private}, "inf": {"calibration/slope": plain}})
    assert f"Calibration: {verdict}." in told


def test_beating_a_constant_model_is_no_gain_and_the_aucs_fall_is_told():
    constant = {"f1": 0.01, ODDS: 0.01, "classes_predicted": 1}
    told = verdicts({"1": {"roc_auc": 0.7}, "inf": constant}, best="f1")
    assert "AUC is 0.700 with ε = 1, against 0.800 without" in told["Accuracy: worse with privacy."]
    assert "Fairness: not judged." in told and "better" not in str(told)
    assert "Accuracy: mixed." in verdicts({"1": {"roc_auc": 0.7}, "inf": {"f1": 0.3}}, best="f1")


def test_a_private_model_that_is_constant_loses_accuracy_and_is_not_called_fairer():
    told = verdicts({"1": {"f1": 0.01, ODDS: 0.01, "classes_predicted": 1}}, best="f1")
    assert "F1 is 0.010 with ε = 1, against 0.400 without" in told["Accuracy: worse with privacy."]
    assert "Fairness: not judged." in told


def test_of_several_settings_the_worst_is_quoted_and_many_are_only_counted():
    aucs = {"0.1": 0.6, "1": 0.7, "2": 0.72, "3": 0.75, "9": 0.8}
    told = verdicts({epsilon: {"roc_auc": auc} for epsilon, auc in aucs.items()})
    assert told["Accuracy: worse with privacy."] == (
        "The AUC is worse in 4 of 5 settings (at worst 0.600, against 0.800 without DP)."
    )
