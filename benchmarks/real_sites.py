"""A round on real sites, beside one of a bare Flower app that sends the same arrays to and fro.

    python -m benchmarks.real_sites [SITES ...]

Each site is a process on 127.0.0.1, with 1,000 synthetic rows and an MLP. Both use TLS.
Flower is timed only where it is installed, as in the environment that `make bench-peers` makes.
"""

import io
import logging
import os
import socket
import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, redirect_stdout
from importlib import import_module
from importlib.util import find_spec
from multiprocessing import get_context
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from benchmarks.sweeps import new_folder
from fl_dp.config.parsing.python import axes_from
from fl_dp.network.coordinator import Coordinator
from fl_dp.network.endpoint import CoordinatorFile
from fl_dp.network.site_commands import approve_at_all, run_site
from fl_dp.network.transport import GrpcLink
from fl_dp.network.trial import make_trial

_ROUNDS = 40
_COLUMNS = [f"x{n}" for n in range(30)]
_KEYS = Path("trial/coordinator")
_STUDY = {
    "epsilon": 1,
    "rounds": _ROUNDS,
    "model": "mlp",
    "dataset.target": "y",
    "dataset.bounds": dict.fromkeys(_COLUMNS, (-3, 3)),
    "dataset.categories.y": [0, 1],
}


class Measured(NamedTuple):
    """What one study on real sites took."""

    round_seconds: float  # the median
    bytes_sent: int
    bytes_logged: float
    weights: int


class _CountingLink(GrpcLink):
    """A link that counts the bytes of its messages, and notes when each round ends."""

    def __init__(self, file: CoordinatorFile) -> None:
        super().__init__(file)
        self.bytes_sent = 0
        self.round_ends: list[float] = []

    def exchange(self, requests: Mapping[str, bytes]) -> dict[str, bytes]:
        answers = super().exchange(requests)
        self.bytes_sent += sum(map(len, [*requests.values(), *answers.values()]))
        if b'"gradients"' in next(iter(requests.values()))[:80]:
            self.round_ends.append(time.perf_counter())
        return answers


def _free_address() -> str:
    with socket.create_server(("127.0.0.1", 0)) as free:
        return f"127.0.0.1:{free.getsockname()[1]}"


def _start_each(target: Callable[[Any], None], arguments: Sequence[Any]) -> Sequence[BaseProcess]:
    """Call a function with each argument, in a process of its own."""
    spawn = get_context("spawn")
    processes = [spawn.Process(target=target, args=(value,), daemon=True) for value in arguments]
    for process in processes:
        process.start()
    return processes


def _run_quiet_site(path: Path) -> None:
    with redirect_stdout(io.StringIO()):
        run_site(path, once=True)


def measure_real_sites(count: int) -> Measured:
    """Run the study on this many sites, with all their files in the working folder."""
    os.environ["XDG_STATE_HOME"] = str(Path("state").absolute())  # where a site notes its table
    draw = np.random.default_rng(0)
    tables = {f"s{n}": Path(f"s{n}.csv") for n in range(count)}
    for path in tables.values():
        rows = pd.DataFrame(draw.normal(size=(1000, len(_COLUMNS))).round(2), columns=_COLUMNS)
        rows.assign(y=(rows["x0"] > 0).astype(int)).to_csv(path, index=False)
    limits = {"epsilon": 1.0, "delta": 1e-5, "columns": [*_COLUMNS, "y"]}
    files = make_trial(Path("trial"), tables, _free_address(), limits, {"unit": "row"})
    coordinator = Coordinator(axes_from([_STUDY], {}, sweeps=False), list(tables))

    with redirect_stdout(io.StringIO()):
        approve_at_all(files, coordinator.terms.settings)
        with closing(_CountingLink(CoordinatorFile.read(_KEYS / "coordinator.yaml"))) as link:
            sites = _start_each(_run_quiet_site, list(files.values()))
            study = coordinator.agree(link)
            run = coordinator.train(study, link)
    for site in sites:
        site.join()
    seconds = statistics.median(np.diff(link.round_ends))
    logged = run.metrics["communication/bytes"]
    return Measured(seconds, link.bytes_sent, logged, study.plan.weights)


def _quiet_flower() -> Any:
    """Import Flower without its telemetry and its logs."""
    os.environ["FLWR_TELEMETRY_ENABLED"] = "0"  # it is read on import
    flwr = import_module("flwr")
    logging.getLogger("flwr").setLevel(logging.ERROR)
    return flwr


def _echo(address: str) -> None:
    """Run a Flower client that sends back the arrays that it gets."""
    flwr = _quiet_flower()

    class Echo(flwr.client.NumPyClient):  # type: ignore[name-defined]
        def fit(self, parameters: Any, config: Any) -> Any:
            return parameters, 1, {}

    authority = (_KEYS / "authority.pem").read_bytes()
    flwr.client.start_client(
        server_address=address, client=Echo().to_client(), root_certificates=authority
    )


def time_bare_flower(count: int, weights: int) -> float:
    """Return the median seconds of a round in which Flower's clients only echo the weights."""
    flwr = _quiet_flower()
    address = _free_address()
    round_ends = []
    strategy = flwr.server.strategy.FedAvg(
        fraction_evaluate=0,
        min_fit_clients=count,
        min_available_clients=count,
        initial_parameters=flwr.common.ndarrays_to_parameters([np.zeros(weights, np.float32)]),
        evaluate_fn=lambda *_: round_ends.append(time.perf_counter()),
    )
    clients = _start_each(_echo, [address] * count)
    pems = tuple(
        (_KEYS / f"{name}.pem").read_bytes() for name in ("authority", "certificate", "key")
    )
    rounds = flwr.server.ServerConfig(_ROUNDS)
    flwr.server.start_server(
        server_address=address, config=rounds, strategy=strategy, certificates=pems
    )
    for client in clients:
        client.join()
    return statistics.median(np.diff(round_ends))


if __name__ == "__main__":
    for count in map(int, sys.argv[1:] or (4, 16)):
        with new_folder():
            ours = measure_real_sites(count)
            print(
                f"{count} sites, {ours.weights:,} weights: {1000 * ours.round_seconds:.1f} ms a "
                f"round; {ours.bytes_sent:,} bytes, and {ours.bytes_logged:,.0f} logged"
            )
            if find_spec("flwr"):
                seconds = time_bare_flower(count, ours.weights)
                print(f"  Bare Flower: {1000 * seconds:.1f} ms a round")
            else:
                print("  Flower is not installed, so it was not timed.")
