"""A report's figures, tables and methods, as a manuscript needs them."""

import re
from contextlib import chdir
from pathlib import Path

import docx
import numpy as np
import pandas as pd
import pytest
from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.image import imread
from matplotlib.text import Text
from scipy import stats

import fl_dp
from fl_dp.config import COMPONENTS, CONF
from fl_dp.reporting.content import Chart
from fl_dp.reporting.figures.panels import STYLE
from fl_dp.reporting.page.saving import drawn, save
from fl_dp.reporting.runs.paths import ShortPaths
from fl_dp.reporting.words import OPTION_NAMES, title
from fl_dp.tracking.runs import StoredRun
from tests.builders import people

SETTINGS = "dataset=table", "dataset.target=hired", "dataset.protected=sex", "rounds=2"


@pytest.fixture(scope="module")
def studies(tmp_path_factory):
    """The folder and the reports of two studies: of many settings, and of a file for each site."""
    folder = tmp_path_factory.mktemp("my private folder")
    with chdir(folder), pytest.MonkeyPatch.context() as patch:
        patch.setenv("FL_DP_CACHE", str(folder / "cache"))
        patch.delenv("MLFLOW_TRACKING_URI", raising=False)
        patch.setattr(Figure, "savefig", lambda figure, file, **_: Path(file).touch())
        table = people(3000)
        table.to_csv("people.csv", index=False)
        Path("sites").mkdir()
        for site, rows in table.groupby("site"):
            rows.drop(columns="site").to_csv(f"sites/{site}.csv", index=False)
        common = *SETTINGS, "privacy.accountant=rdp", "epsilon=1"
        fl_dp.sweep(
            *common,
            *("model=logistic", "nodes=3", "algorithm=fedavg,fedprox", "forecast=false"),
            *("partition=iid,dirichlet", "partition.alpha=0.1,1,10", "tracking.experiment=many"),
            {"dataset.path": str(folder / "people.csv")},
            baselines=[{"mechanism": "none"}],
            n_jobs=1,
        )
        runs = fl_dp.sweep(
            *common,
            *("model=additive", "baselines=true", "tracking.experiment=sites"),
            {"dataset.path": str(folder / "sites/*.csv")},
            n_jobs=1,
        )
        reports = {
            "many": fl_dp.report("many", out=folder / "many"),
            "sites": fl_dp.report("sites", out=folder / "own", word=True, ends=True, digits=2),
        }
    plain = runs.query("mechanism == 'none' and algorithm == 'fedavg' and nodes == 3")
    file = folder / "mlartifacts" / plain["run_id"].item() / "artifacts/predictions.parquet"
    return folder, reports, pd.read_parquet(file)


def texts_of(figure):
    return {" ".join(text.get_text().split()) for text in figure.findobj(Text)}


def curve_named(figure, label):
    """The line of a figure's first panel that has the colour of this label in its legend."""
    (legend,) = figure.subfigs[0].legends
    keys = dict(zip((t.get_text() for t in legend.texts), legend.legend_handles, strict=True))
    return next(ln for ln in figure.axes[0].lines if ln.get_color() == keys[label].get_color())


def test_options_have_names_for_readers_and_any_other_goes_by_its_own():
    for group in OPTION_NAMES.keys() & set(COMPONENTS):
        assert OPTION_NAMES[group].keys() <= {file.stem for file in (CONF / group).glob("*.yaml")}
    settings = {"mechanism": "none", "epsilon": "inf", "training.lr": "0.1", "algorithm": "my_own"}
    assert title(settings) == "no DP, learning rate = 0.1, my own"


@pytest.mark.slow
def test_no_figure_has_a_settings_spelling_or_says_a_thing_twice(studies):
    _, reports, _ = studies
    spelling = re.compile(
        r"\*|\w[_=]\w|[a-z]\.(?!csv)[a-z]|\b(fed[a-z]+|dpsgd|iid|dirichlet|column)\b"
    )
    texts = {t for r in reports.values() for figure in r.figures.values() for t in texts_of(figure)}
    assert len(texts) > 100 and not {text for text in texts if spelling.search(text)}
    assert not {text for text in texts if len(set(parts := text.split(", "))) < len(parts)}


@pytest.mark.slow
def test_a_figure_against_alpha_names_no_single_alpha(studies):
    figure = studies[1]["many"].figures["utility_by_partition_alpha"]
    assert "Dirichlet α" in texts_of(figure)
    assert not [text for text in texts_of(figure) if "α =" in text]


@pytest.mark.slow
def test_no_file_of_a_report_has_an_absolute_path(studies):
    folder, reports, _ = studies
    files = [file for report in reports.values() for file in (report.page, *report.files)]
    assert not [file for file in files if folder.name.encode() in file.read_bytes()]
    assert set(reports["sites"].tables["runs"]["dataset.path"]) == {"sites/*.csv"}


def test_paths_keep_what_tells_them_apart_and_lose_their_folders_in_any_text():
    paths = "/home/ann/a/data.csv", "/home/ann/b/data.csv", "/srv/my files/x.csv"
    short = ShortPaths(StoredRun("", "", "", {"dataset.path": path}, {}, {}) for path in paths)
    assert list(map(short.text, paths)) == ["a/data.csv", "b/data.csv", "x.csv"]
    text = r"No '/home/ann/m.py' or C:\Users\ann\k.txt for fairness/tpr/F at https://a.org/b/c"
    assert short.text(text) == "No 'm.py' or k.txt for fairness/tpr/F at https://a.org/b/c"


@pytest.mark.slow
def test_the_calibration_plot_has_wilsons_intervals_and_the_risks_histogram(studies):
    _, reports, rows = studies
    figure = reports["sites"].figures["calibration"]
    place = figure.axes[0].lines.index(curve_named(figure, "no DP"))
    bins = np.array_split(rows.sort_values("score", kind="stable")["label"].to_numpy(), 10)
    wilson = [
        stats.binomtest(part.sum(), len(part)).proportion_ci(method="wilson") for part in bins
    ]
    bars = np.array(figure.axes[0].collections[place].get_segments())[:, :, 1]
    np.testing.assert_allclose(bars, wilson, atol=1e-4)
    shares, edges, _ = figure.axes[1].patches[place].get_data()
    np.testing.assert_allclose(shares, 100 * np.histogram(rows["score"], edges)[0] / len(rows))


@pytest.mark.slow
def test_the_decision_curve_is_the_net_benefit_of_the_textbook(studies):
    _, reports, rows = studies
    thresholds, benefits = curve_named(
        reports["sites"].figures["decision_curve"], "no DP"
    ).get_data()
    treated, events = rows["score"].to_numpy() >= thresholds[:, None], rows["label"].to_numpy() == 1
    right, wrong = (treated & events).mean(axis=1), (treated & ~events).mean(axis=1)
    np.testing.assert_allclose(benefits, right - wrong * thresholds / (1 - thresholds), atol=1e-6)


@pytest.mark.slow
def test_the_observed_to_expected_ratio_has_a_bootstraps_interval(studies):
    _, reports, rows = studies
    query = (
        "metric == 'calibration/observed_to_expected' and algorithm == 'fedavg' and nodes == '3'"
    )
    ours = reports["sites"].tables["estimates"].query(f"{query} and mechanism == 'none'").iloc[0]
    sample = rows["label"].to_numpy(), rows["score"].to_numpy()

    def ratio(labels, scores, axis=-1):
        return labels.sum(axis) / scores.sum(axis)

    theirs = stats.bootstrap(sample, ratio, paired=True, method="percentile", random_state=0)
    assert ours["estimate"] == pytest.approx(ratio(*sample), rel=1e-5)
    assert [ours["low"], ours["high"]] == pytest.approx(theirs.confidence_interval, abs=0.012)


@pytest.mark.slow
def test_curves_share_one_scale_and_keep_the_categories_spellings(studies):
    figure = studies[1]["sites"].figures["curves"]
    assert len(figure.axes) > 1 and len({axes.get_ylim() for axes in figure.axes}) == 1
    assert {"F", "M"} <= texts_of(figure)


@pytest.mark.slow
def test_tables_can_have_their_intervals_ends_on_the_page_in_latex_and_in_word(studies):
    report = studies[1]["sites"]
    mean, low, high = report.tables["results"].loc[0, ["f1", "f1 low", "f1 high"]]
    interval = f"({low:.2f} to {high:.2f})"
    assert f"{mean:.2f} <small>{interval}" in report.page.read_text()
    assert interval in report.page.with_name("results.tex").read_text()
    document = docx.Document(report.page.with_name("tables.docx"))
    cells = {cell.text for table in document.tables for row in table.rows for cell in row.cells}
    assert f"{mean:.2f} {interval}" in cells and not [text for text in cells if "±" in text]


@pytest.mark.slow
def test_a_report_ends_with_its_methods(studies):
    last = studies[1]["many"].page.read_text().rpartition("<h2>")[2]
    assert last.startswith("Methods")
    facts = "Dirichlet α = 0.1, 1 or 10", "FedAvg or FedProx in 2 rounds", "DP-SGD", "δ = 1e-05"
    facts += (
        "Rényi DP",
        "recalibrated",
        "600 held-out rows, with 1 seed",
        f"fl_dp {fl_dp.__version__}",
    )
    assert [fact for fact in facts if fact not in last] == []


def test_a_figure_in_the_small_font_looks_as_in_the_whole_one(tmp_path):
    def draw():
        figure = Figure((3, 1))
        figure.text(0.1, 0.5, "AV, ε = −1, São Paulo, Київ")
        return figure

    save({"small": drawn(Chart("", "", draw))}, tmp_path)
    with rc_context(STYLE):
        draw().savefig(tmp_path / "whole.png", dpi=200)
    assert b"FlDpSans" in (tmp_path / "small.pdf").read_bytes()
    assert (imread(tmp_path / "small.png") == imread(tmp_path / "whole.png")).all()


def test_figures_that_are_saved_side_by_side_all_arrive_and_an_error_is_raised(tmp_path):
    figures = {name: Figure((1, 1)) for name in "abc"}
    save(figures, tmp_path)
    assert [(tmp_path / f"{name}.png").read_bytes()[1:4] for name in "abc"] == [b"PNG"] * 3
    for name in figures:  # whichever process has it
        broken = {other.replace(name, "no/folder"): figure for other, figure in figures.items()}
        with pytest.raises(FileNotFoundError):
            save(broken, tmp_path)
