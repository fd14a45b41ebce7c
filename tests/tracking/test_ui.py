import socket
import subprocess
from contextlib import suppress

import psutil
import pytest

from fl_dp.errors import FlDpError
from fl_dp.tracking import ui
from fl_dp.tracking.store import Store
from tests.processes import free_port, wait_until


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
