"""The report and MLflow's UI of a paper's whole grid, on few rows, as a reader sees them."""

import re
from contextlib import chdir
from pathlib import Path
from urllib.parse import unquote, urlparse

import pytest
from matplotlib.text import Text

import fl_dp
from fl_dp.reporting import build
from fl_dp.reporting.sections import clients
from fl_dp.tracking.experiment import charts_link
from fl_dp.tracking.store import Store
from tests import figures
from tests.browser import browser, resize
from tests.builders import people
from tests.processes import free_port, listening, started, wait_until
from tests.tex import faults

pytestmark = pytest.mark.slow
SEEDS = 6  # which makes more runs than the 100 that MLflow's UI loads by itself


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    with chdir(tmp_path_factory.mktemp("reports")), pytest.MonkeyPatch.context() as patch:
        patch.setenv("FL_DP_CACHE", str(Path("cache").resolve()))
        patch.delenv("MLFLOW_TRACKING_URI", raising=False)
        table = {"data": people(), "dataset": {"target": "hired", "protected": "sex"}}
        axes = (
            "algorithm=fedavg,fedprox",
            "partition=iid,dirichlet",
            "epsilon=1,3",
            "baselines=true",
        )
        fl_dp.sweep(table, *axes, "privacy.accountant=rdp", rounds=2, nodes=3, n_jobs=1)
        quick = "rounds=2", "dataset.train_rows=1500", "dataset.test_rows=1500"
        fl_dp.sweep("experiment=amiri2022", *quick, seed=range(SEEDS), n_jobs=1)
        # One figure of each kind is enough.
        patch.setattr(clients, "_MOST_CHARTS", 1)
        patch.setattr(build, "_MOST_CHARTS", 5)
        patch.setattr(build, "_MOST_WITH_A_PAPER", 0)
        found = {
            name: fl_dp.report(name, out=Path(name).resolve()) for name in ("fl_dp", "amiri2022")
        }
    return found


def measure(page, selector, expression):
    script = f"return [...document.querySelectorAll(arguments[0])].map(e => {expression})"
    return page.execute_script(script, selector)


@pytest.mark.parametrize("name", ["fl_dp", "amiri2022"])
def test_the_page_reads_on_a_laptop_and_on_a_phone(reports, name):
    report, right = reports[name], "e.getBoundingClientRect().right"
    with browser(1280) as page:
        page.get(report.page.as_uri())
        assert measure(page, "h2", "e.innerText")[:2] == ["What was found", "What was run"]
        bottoms = measure(page, "#s1 img, #s1 table", "e.getBoundingClientRect().bottom")
        assert len(bottoms) == 2 and max(bottoms) <= 900
        page.find_element("link text", "Results").click()
        headers = dict(measure(page, "#table-results th", f"[e.innerText, {right}]"))
        fairness = "equalised-odds difference", "demographic-parity difference"
        assert max(headers[each] for each in fairness) <= measure(page, "#table-results", right)[0]
        linked = {Path(unquote(urlparse(url).path)) for url in measure(page, "figure a", "e.href")}
        assert linked == set(report.page.parent.iterdir()) - {report.page}

        resize(page, 700)
        measure(page, "#table-results details", "e.open = true")
        measure(page, "#table-results .scroll", "e.scrollLeft = 300")
        lefts = "#table-results .scroll, #table-results td", "e.getBoundingClientRect().left"
        wait_until(lambda: len(set(measure(page, *lefts)[:2])) == 1)  # the label stays in view
        assert measure(page, "#table-results .scroll", "e.scrollLeft") == [300]

        resize(page, 390)
        assert measure(page, "html", "e.scrollWidth") == [390]
        page.refresh()
        assert measure(page, "html", "e.scrollHeight")[0] < 15_000
        measure(page, "details", "e.open = true")
        assert measure(page, "html", "e.scrollWidth") == [390]
        sizes = measure(page, "td", f"[{right}, parseFloat(getComputedStyle(e).fontSize)]")
        assert sizes and all(end <= 390 and pixels >= 13 for end, pixels in sizes)
        widths = measure(page, "img", "e.getBoundingClientRect().width")
    for figure, width in zip(report.figures.values(), widths, strict=True):
        texts = figure.findobj(lambda each: isinstance(each, Text) and each.get_text())
        least = min(text.get_fontsize() for text in texts)
        assert least * width / (72 * figure.get_figwidth()) >= 9


@pytest.mark.parametrize("name", ["fl_dp", "amiri2022"])
def test_every_table_compiles_and_fits_an_article(reports, name):
    files = list(reports[name].page.parent.glob("*.tex"))
    assert len(files) == len(reports[name].tables) and faults(*files) == []


@pytest.mark.parametrize("name", ["fl_dp", "amiri2022"])
def test_every_figure_fits_a_page_with_no_overprinted_text_and_no_unnamed_line(reports, name):
    assert figures.spoilt(reports[name]) == {}


def test_a_shortened_papers_report_cites_it_and_gives_figures_but_no_verdict(reports):
    report = reports["amiri2022"]
    opening = report.page.read_text().partition("What was found</h2>")[2].partition("<h2")[0]
    assert "repeats Amiri et al. (2022). " in opening and "no verdict" in opening
    assert "doi:10.1109/DSN-W54100.2022.00018" in report.page.read_text()
    compared = report.tables["claim_comparisons"]
    assert set(compared["verdict"]) == {"no verdict", "not run"}
    assert not re.search(r"-0\.0+(?!\d)", re.sub("<img.*", "", report.page.read_text()))


def test_the_uis_bare_address_opens_on_every_runs_curves_and_leads_to_the_report(reports):
    store, port = reports["fl_dp"].page.parents[1] / "mlflow.db", free_port()
    own = Store.at(f"sqlite:///{store}", "amiri2022")
    with (
        browser() as page,
        started("fl_dp", "ui", "--port", port, f"tracking.uri=sqlite:///{store}"),
    ):
        listening(port)
        page.get(f"http://127.0.0.1:{port}")
        names = "new Set((e.data ?? []).map(line => line.uuid)).size"
        wait_until(lambda: measure(page, ".js-plotly-plot", names)[:4] == [20 * SEEDS] * 4)
        assert measure(page, "h4", "e.innerText")[:4] == [
            *("roc_auc", "f1", "fairness/equalized_odds_difference", "privacy/epsilon")
        ]
        page.get(page.find_element("link text", "Open the report").get_attribute("href"))
        wait_until(lambda: page.find_elements("css selector", "iframe"))
        page.switch_to.frame(0)
        wait_until(lambda: measure(page, "h1", "e.innerText") == ["amiri2022"])
        page.find_element("link text", "Runs").click()
        wait_until(lambda: measure(page, "html", "e.scrollTop")[0] > 0)
        assert measure(page, "a.file", "e.href")[0] == ""
        page.switch_to.default_content()
        assert "claims.tex" in page.find_element("tag name", "body").get_attribute("textContent")

        page.get(f"http://127.0.0.1:{port}/{charts_link(own).replace('CHART', 'TABLE')}")
        resize(page, 1900)
        wait_until(
            lambda: (
                {"epsilon", "roc_auc"}
                <= set(measure(page, "[role=columnheader]", "e.innerText.trim()"))
            )
        )
        colours = {(r.params["epsilon"], r.tags["mlflow.runColor"]) for r in own.runs_so_far()}
        assert len(colours) == len(dict(colours)) == len({colour for _, colour in colours}) == 4

        page.get(f"http://127.0.0.1:{port}/#/experiments")
        wait_until(lambda: page.find_elements("link text", "fl_dp"))[0].click()
        wait_until(lambda: "matching runs" in page.find_element("tag name", "body").text)
