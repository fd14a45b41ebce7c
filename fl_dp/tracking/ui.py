"""MLflow's UI on a store, reachable from this machine only."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import entry_points
from tempfile import TemporaryFile

import psutil

from fl_dp.errors import FlDpError
from fl_dp.terminal import say
from fl_dp.tracking.app import LANDING, VIEWS
from fl_dp.tracking.experiment import REPORTS, charts_link, saved_views
from fl_dp.tracking.store import Store, hide_passwords

_HOST = "127.0.0.1"
_MOST_LINKS = 20


def serve(store: Store, port: int) -> None:
    """Run MLflow's server on the store until Ctrl-C, and print a link to each experiment."""
    store.require_file()
    store.follow_move()
    try:
        socket.create_server((_HOST, port)).close()
    except (OSError, OverflowError) as error:
        raise FlDpError(
            f"Port {port} cannot be used ({error}); give another with --port."
        ) from error
    command = [sys.executable, "-m", "mlflow", "server", "--host", _HOST, "--port", str(port)]
    command += ["--workers", "1", "--uvicorn-opts", "--log-level warning"]
    command += ["--artifacts-destination", (store.home / "mlartifacts").as_uri()]
    if entry_points(group="mlflow.app", name="fl_dp"):
        command += ["--app-name", "fl_dp"]
    places = links(store)
    with store.reachable():
        views = saved_views(store, places)
    environment = os.environ | {
        LANDING: next(iter(places.values()), "#/"),
        VIEWS: json.dumps(views),
        "MLFLOW_BACKEND_STORE_URI": store.uri,  # here, a password is not in the process list
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        "MLFLOW_ENABLE_AI_GATEWAY": "false",
    }
    say(f"Opening {store.shown}; Ctrl-C stops it.")
    with TemporaryFile("w+") as log:
        server = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
        children: list[psutil.Process] = []
        try:
            with suppress(KeyboardInterrupt):
                _announce(places, port, server)
                children = _children(server)
                if server.wait():
                    log.seek(0)
                    raise FlDpError(
                        f"MLflow's server stopped:\n{hide_passwords(log.read())[-600:]}"
                    )
        finally:
            _end(server, children or _children(server))


def _children(server: subprocess.Popen) -> list[psutil.Process]:
    return psutil.Process(server.pid).children(recursive=True) if server.poll() is None else []


def _end(server: subprocess.Popen, children: list[psutil.Process]) -> None:
    """End the server and its children.

    MLflow's command serves through a child, which outlives it if it is killed, as `terminate` does
    on Windows.
    """
    server.terminate()
    server.wait()
    for child in children:
        with suppress(psutil.NoSuchProcess):
            child.kill()


def links(store: Store) -> dict[str, str]:
    """Return the link to each experiment's curves, the one with the latest run first."""
    latest_start = {}
    with store.reachable():
        for experiment in store.client.search_experiments():
            if experiment.name == REPORTS:
                continue
            if runs := store.client.search_runs([experiment.experiment_id], max_results=1):
                latest_start[experiment.name] = runs[0].info.start_time
    places = {}
    for name in sorted(latest_start, key=lambda name: -latest_start[name])[:_MOST_LINKS]:
        named = replace(store, experiment=name)
        places[name] = f"#/experiments/{named.experiment_id}/runs?workflowType=machine_learning"
        with suppress(FlDpError), named.reachable():  # a read-only store cannot save the view
            places[name] = charts_link(named)
    return places


def _announce(places: dict[str, str], port: int, server: subprocess.Popen) -> None:
    """Wait until the server listens, and then print the links."""
    while server.poll() is None:
        with suppress(OSError), socket.create_connection((_HOST, port)):
            for name, link in (places or {"no runs yet": ""}).items():
                say(f"  {name}: http://{_HOST}:{port}/{link}")
            return
        time.sleep(0.2)
