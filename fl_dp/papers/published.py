"""The report of `experiment=published`: our results beside those that four sources published."""

import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import pandas as pd
from matplotlib.figure import Figure

from fl_dp.evaluation.intervals import Estimate, estimate
from fl_dp.evaluation.metrics import PARITY
from fl_dp.papers.remedies import accuracy_by_gap
from fl_dp.reporting.content import Chart, Note, Section, Table
from fl_dp.reporting.figures.panels import Line, Panel, grid
from fl_dp.reporting.runs.cell import Cell
from fl_dp.reporting.runs.grouping import caveats, matching
from fl_dp.reporting.runs.predictions import read_artifact
from fl_dp.reporting.runs.study import Study
from fl_dp.reporting.text import plural


class Result(NamedTuple):
    """A published accuracy, and the settings of our runs that are compared with it."""

    setting: str
    ours: dict[str, object]
    accuracy: float = math.nan  # NaN for a row of ours that has no published counterpart
    tolerance: float = math.nan  # ours agrees if it is within this of the published accuracy


class FermiPoint(NamedTuple):
    """A point on DP-FERMI's published curve, and the slack of the constraint that we run for it."""

    weight: float  # λ, the weight of its fairness penalty
    accuracy: float
    gap: float  # the demographic-parity difference
    slack: float | None


def _flamby_settings(mechanism: str, epsilon: float, scaling: str = "flamby") -> dict[str, object]:
    return {"dataset.scaling": scaling, "mechanism": mechanism, "epsilon": epsilon}


# The mean and standard deviation of the five seeds in dp_example/results_fed_heart_disease.csv
# (owkin/FLamby at edacf54), for δ = 1e-4.
_FLAMBY = (
    Result("no DP", _flamby_settings("dpsgd_flamby", math.inf), 0.7125, 0.0238),
    Result("its ε = 5", _flamby_settings("dpsgd_flamby", 5), 0.7036, 0.0487),
    Result("its ε = 1", _flamby_settings("dpsgd_flamby", 1), 0.6853, 0.0548),
    Result("its recipe, with noise for ε = 1", _flamby_settings("dpsgd", 1)),
    Result("our defaults, no DP", _flamby_settings("dpsgd", math.inf, "held_out")),
    Result("our defaults, with noise for ε = 1", _flamby_settings("dpsgd", 1, "held_out")),
)
# examples/mnist_README.md of pytorch/opacus at 4d0ebc8, which gives ± 0.0034 over ten runs.
_OPACUS = (
    Result(
        "σ = 1.3, 15 epochs", {"dataset": "mnist", "privacy.noise_multiplier": 1.3}, 0.9463, 0.005
    ),
)
# The README of kenziyuliu/private-cross-silo-fl at f16ff76 (Liu, Hu, Wu and Smith 2022): the test
# MSE at ε = 6, of a score that is scaled from 0 to 1.
_SCHOOLS = {"mr_mtl": 0.02394, "fedavg": 0.02564, "local": 0.02628}
_RANGE_OF_SCORES = 69
_SCHOOLS_TOLERANCE = 0.03  # relative to the published MSE
# Lowy, Gupta and Razaviyayn 2023, from the numbers behind the chart in the authors' repository,
# at ε = 1.
_FERMI = (
    FermiPoint(0, 0.8415, 0.2017, None),
    FermiPoint(0.25, 0.8396, 0.1417, 0.142),
    FermiPoint(0.5, 0.8337, 0.0983, 0.098),
    FermiPoint(0.75, 0.8237, 0.0455, 0.046),
    FermiPoint(1, 0.8131, 0.0099, 0.01),
)


def sections(study: Study) -> list[Section]:
    """Build the section that compares our runs with each source that the study has runs for."""
    section = Section("Beside the published results")
    rows = [
        *_accuracy_rows(study, "FLamby, four hospitals", _FLAMBY, "clients/accuracy_mean"),
        *_accuracy_rows(study, "Opacus, MNIST", _OPACUS, "accuracy"),
    ]
    if rows:
        caption = (
            "FLamby's score is the unweighted mean of the hospitals' accuracies. Ours agrees if it "
            "is within the standard deviation of FLamby's seeds, or within 0.005 of Opacus's mean. "
            "ε spent is each client's, in the order of their names."
        )
        section.parts.append(Table("published", caption, pd.DataFrame(rows)))
    if schools := _school_rows(study):
        caption = (
            "Liu et al.'s schools at ε = 6: the MSE of the scaled score, as a mean over the "
            "splits. Ours agrees if it is within 3%."
        )
        section.parts.append(Table("schools", caption, pd.DataFrame(schools)))
    if verdicts := [row["verdict"] for row in (*rows, *schools) if row["verdict"]]:
        figures = plural(len(verdicts), "published figure")
        text = f"Ours agree with {verdicts.count('agrees')} of {figures}."
        section.parts.append(Note("Do the results reproduce?", text, leads=True))
    pairs = [
        (point, cell)
        for point in _FERMI
        for cell in matching(study.cells, {"dataset": "adult", "constraint.slack": point.slack})
    ]
    if pairs:
        section.parts.extend(_fermi_parts(pairs))
    return [section]


def _accuracy_rows(
    study: Study, source: str, results: tuple[Result, ...], metric: str
) -> Iterator[dict]:
    """Yield a table row for each cell that matches one of a source's published results."""
    for result in results:
        for cell in matching(study.cells, result.ours):
            ours = cell.estimate(metric)
            was_published = not math.isnan(result.accuracy)
            verdict = (
                "agrees" if abs(ours.mean - result.accuracy) <= result.tolerance else "differs"
            )
            yield {
                "source": source,
                "setting": result.setting,
                "published": f"{result.accuracy:.4f}" if was_published else "",
                "ours": ours.text(digits=3),
                "seeds": len(cell.runs),
                "sd of the seeds": f"{cell.values(metric).std():.3f}".replace("nan", ""),
                "ε spent": _epsilon_spent(cell),
                "verdict": verdict if was_published else "",
            }


def _school_rows(study: Study) -> list[dict[str, object]]:
    """Make a table row for each algorithm, with our MSE on the schools beside Liu et al.'s."""
    rows: list[dict[str, object]] = []
    for algorithm, published in _SCHOOLS.items():
        wanted = {"dataset.scaling": "by_school", "algorithm": algorithm, "epsilon": 6}
        if cells := matching(study.cells, wanted):
            values = pd.concat([cell.values("mse") for cell in cells]) / _RANGE_OF_SCORES**2
            relative_difference = values.mean() / published - 1
            rows.append(
                {
                    "algorithm": algorithm,
                    "published": f"{published:.5f}",
                    "ours": estimate(values).text(digits=5),
                    "splits": len(values),
                    "difference": f"{relative_difference:+.1%}",
                    "verdict": "agrees"
                    if abs(relative_difference) <= _SCHOOLS_TOLERANCE
                    else "differs",
                }
            )
    return rows


def _epsilon_spent(cell: Cell) -> str:
    """Format the ε that each client spent, or the worst one if the run does not list them."""
    if not cell.private:
        return ""
    spent = [cell.values("privacy/epsilon").max()]
    if privacy := read_artifact(cell.store, cell.runs[0], "privacy.json"):
        spent = [client["epsilon"] for client in privacy["clients"]]
    return ", ".join(f"{epsilon:.2f}" for epsilon in spent)


def _fermi_parts(pairs: list[tuple[FermiPoint, Cell]]) -> list[Table | Chart]:
    """Make the table and the chart that compare `constraint=parity` with DP-FERMI."""
    rows = [
        {
            "its λ": weight,
            "its accuracy": accuracy,
            "its gap": gap,
            "our slack": slack or "no constraint",
            "our accuracy": cell.estimate("accuracy").text(digits=3),
            "our gap": cell.estimate(PARITY).text(digits=3),
            "seeds": len(cell.runs),
            "ε spent": _epsilon_spent(cell),
        }
        for (weight, accuracy, gap, slack), cell in pairs
    ]
    about = (
        "DP-FERMI's published curve on Adult at ε = 1, and constraint=parity. The data differ: "
        "ours are all 48,842 rows, each once. Theirs appear to be the 30,162 complete rows of "
        "adult.data, each twice, with fnlwgt as an input."
    )
    cells = [cell for _, cell in pairs]
    caption = (
        "Accuracy against the parity gap between the sexes. The table has the gaps' intervals."
    )
    chart = Chart("fermi_curve", caption, partial(_draw_fermi_curves, cells))
    return [Table("fermi", about, pd.DataFrame(rows)), chart]


def _draw_fermi_curves(cells: list[Cell]) -> Figure:
    """Draw accuracy against the parity gap, for our cells and for the published curve."""
    theirs = {gap: Estimate(accuracy, accuracy, accuracy, 1) for _, accuracy, gap, _ in _FERMI}
    ours = accuracy_by_gap(cells, PARITY)
    lines = [
        Line("our parity constraint", ours, 0),
        Line("DP-FERMI, as published", theirs, 1, "--"),
    ]
    return grid([[Panel(PARITY, "accuracy", lines)]], f"Adult, ε = 1, {caveats(cells)}")
