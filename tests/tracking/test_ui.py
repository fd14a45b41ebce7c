import socket
import subprocess
from contextlib import suppress

import psutil
import pytest

import fl_dp
from fl_dp.errors import FlDpError
from fl_dp.tracking import ui
from fl_dp.tracking.store import Store
from tests.browser import browser
from tests.processes import free_port, listening, started, wait_until


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["Ctrl-C", "MLflow is killed"])
def test_the_port_is_free_when_the_ui_ends(small, monkeypatch, ending):
    """MLflow's command starts the server as a child. On Windows it gets no signal to pass on."""
    wait, family = subprocess.Popen.wait, []

    def ended(process, timeout=None):
        if "mlflow" in process.args and not family:
            family.extend(psutil.Process(process.pid).children(recursive=True))
            process.kill()
            if ending == "Ctrl-C":
                raise KeyboardInterrupt
        return wait(process, timeout)

    monkeypatch.setattr(subprocess.Popen, "wait", ended)
    try:
        with suppress(FlDpError):
            ui.serve(Store.at(None), port := free_port())
        assert family
        wait_until(lambda: socket.create_server(("127.0.0.1", port)).close() or True, 10)
    finally:
        for process in family:
            with suppress(psutil.NoSuchProcess):
                process.kill()


@pytest.mark.slow
def test_the_prepared_view_outlasts_a_visit_to_a_run_and_is_a_saved_view(small):
    run_id = fl_dp.run(*small)["run_id"].item()
    charts = ["roc_auc", "f1", "fairness/equalized_odds_difference", "privacy/epsilon"]

    def texts(selector):
        script = "return [...document.querySelectorAll(arguments[0])].map(e => e.innerText.trim())"
        return page.execute_script(script, selector)

    def open_the_run():
        page.execute_script(f"location.hash = '#/experiments/1/runs/{run_id}'")
        wait_until(lambda: "Overview" in texts("[role=tab]"), 60)

    with browser(1900) as page, started("fl_dp", "ui", "--port", port := free_port()):
        listening(port)
        page.get(f"http://127.0.0.1:{port}")
        wait_until(lambda: texts("h4")[:4] == charts)
        open_the_run()
        page.back()
        wait_until(lambda: texts("h4")[:4] == charts, 30)

        open_the_run()
        page.find_element("css selector", "a[href$='/experiments/1/runs']").click()
        wait_until(lambda: {"epsilon", "roc_auc"} <= set(texts("[role=columnheader]")), 30)

        page.find_element("xpath", "//button[contains(., 'Views')]").click()
        wait_until(lambda: any("fl_dp: by round" in item for item in texts("[role=menu]")), 30)
