"""MLflow's UI on a store, reachable from this machine only."""

import os
import socket
import subprocess
import sys
import time
from contextlib import suppress
from tempfile import TemporaryFile

from fl_dp.errors import FlDpError
from fl_dp.terminal import say
from fl_dp.tracking.store import Store, hide_passwords

_HOST = "127.0.0.1"
# Without these, the UI opens on its pages for language models.
_CHARTS = "runs?workflowType=machine_learning&compareRunsMode=CHART"


def serve(store: Store, port: int) -> None:
    store.require_file()
    try:
        socket.create_server((_HOST, port)).close()
    except (OSError, OverflowError) as error:
        raise FlDpError(
            f"Port {port} cannot be used ({error}); give another with --port."
        ) from error
    command = [sys.executable, "-m", "mlflow", "server", "--host", _HOST, "--port", str(port)]
    command += ["--workers", "1", "--uvicorn-opts", "--log-level warning"]
    environment = os.environ | {
        "MLFLOW_BACKEND_STORE_URI": store.uri,  # here, a password is not in the process list
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        "MLFLOW_ENABLE_AI_GATEWAY": "false",
    }
    say(f"Opening {store.shown} at http://{_HOST}:{port}; Ctrl-C stops it.")
    with TemporaryFile("w+") as log:
        server = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
        try:
            with suppress(KeyboardInterrupt):
                _announce(store, port, server)
                if server.wait():
                    log.seek(0)
                    raise FlDpError(
                        f"MLflow's server stopped:\n{hide_passwords(log.read())[-600:]}"
                    )
        finally:
            server.terminate()
            server.wait()


def _announce(store: Store, port: int, server: subprocess.Popen) -> None:
    """Once the server listens, link to each experiment's curves."""
    with store.reachable():
        experiments = store.client.search_experiments(max_results=20)
    while server.poll() is None:
        with suppress(OSError), socket.create_connection((_HOST, port)):
            for found in experiments:
                if found.name != "Default":
                    page = f"http://{_HOST}:{port}/#/experiments/{found.experiment_id}/{_CHARTS}"
                    say(f"  {found.name}: {page}")
            return
        time.sleep(0.2)
