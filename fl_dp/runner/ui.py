"""MLflow's UI on a store, reachable from this machine only."""

import os
import socket
import subprocess
import sys
from contextlib import suppress

from fl_dp.errors import FlDpError
from fl_dp.runner.store import Store


def serve(store: Store, port: int) -> None:
    store.require_file()
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except (OSError, OverflowError) as error:
        raise FlDpError(
            f"Port {port} cannot be used ({error}); give another with --port."
        ) from error
    command = [sys.executable, "-m", "mlflow", "server", "--host", "127.0.0.1", "--port", str(port)]
    command += ["--workers", "1", "--uvicorn-opts", "--log-level warning"]
    # The address goes by the environment, where a password does not show in the process list.
    settings = {
        "MLFLOW_BACKEND_STORE_URI": store.uri,
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    }
    print(f"Opening {store.shown} at http://127.0.0.1:{port} (Ctrl-C stops it)", flush=True)
    with subprocess.Popen(command, env=os.environ | settings) as server:
        with suppress(KeyboardInterrupt):
            if server.wait():
                raise FlDpError("MLflow's server stopped; its message is above.")
        server.terminate()
