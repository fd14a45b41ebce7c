"""A round on real sites, beside one of a bare Flower app that sends the same arrays to and fro.

    python -m benchmarks.real_sites [SITES ...]

Each site is a process on 127.0.0.1, with 1,000 synthetic rows and an MLP. Both use TLS.
Flower is timed only where it is installed, as in the environment that `make bench-peers` makes.
"""

import logging
import os
import socket
import statistics
import sys
import time
from collections.abc import Mapping
from contextlib import closing
from importlib.util import find_spec
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.sweeps import new_folder
from fl_dp.config.parsing.python import axes_from
from fl_dp.network.commands import run_site
from fl_dp.network.coordinator import Coordinator
from fl_dp.network.endpoint import CoordinatorFile
from fl_dp.network.transport import GrpcLink
from fl_dp.network.trial import make_trial
from fl_dp.network.wire import Message

_ROUNDS, _COLUMNS = 40, [f"x{n}" for n in range(30)]
_KEYS = Path("trial/coordinator")


class Counting(GrpcLink):
    sent = 0

    def exchange(self, requests: Mapping[str, bytes]) -> dict[str, bytes]:
        answers = super().exchange(requests)
        self.sent += sum(map(len, [*requests.values(), *answers.values()]))
        if b'"gradients"' in next(iter(requests.values()))[:80]:
            self.times = [*getattr(self, "times", ()), time.perf_counter()]
        return answers


def _address() -> str:
    with socket.create_server(("127.0.0.1", 0)) as free:
        return f"127.0.0.1:{free.getsockname()[1]}"


def _started(target: Any, arguments: list[Any]) -> list[Any]:
    processes = [
        get_context("spawn").Process(target=target, args=(a,), daemon=True) for a in arguments
    ]
    for process in processes:
        process.start()
    return processes


def _site(path: Path) -> None:
    sys.stdout = Path(os.devnull).open("w")  # noqa: SIM115
    run_site(path)


def ours(count: int) -> tuple[float, float, float, int]:
    """The median seconds of a round, the bytes sent and logged, and the weights."""
    draw, tables = np.random.default_rng(0), {f"s{n}": Path(f"s{n}.csv") for n in range(count)}
    for path in tables.values():
        rows = pd.DataFrame(draw.normal(size=(1000, 30)).round(2), columns=_COLUMNS)
        rows.assign(y=1 * (rows["x0"] > 0)).to_csv(path, index=False)
    make_trial(Path("trial"), tables, _address(), {"epsilon": 1.0, "delta": 1e-5}, [])
    settings = {"epsilon": 1, "rounds": _ROUNDS, "model": "mlp", "dataset.target": "y"}
    settings |= {"dataset.bounds": dict.fromkeys(_COLUMNS, (-3, 3)), "dataset.categories.y": [0, 1]}
    coordinator = Coordinator(axes_from([settings], {}, sweeps=False), list(tables))
    with closing(Counting(CoordinatorFile.read(_KEYS / "coordinator.yaml"))) as link:
        sites = _started(_site, sorted(Path("trial/sites").glob("*/site.yaml")))
        run = coordinator.train(study := coordinator.agree(link), link)
        link.tell(Message({"finished": True}).packed())
    for site in sites:
        site.join()
    logged = run.metrics["communication/bytes"]
    return statistics.median(np.diff(link.times)), link.sent, logged, study.plan.weights


def _quiet_flower() -> Any:
    """Import Flower without its telemetry and its logs."""
    os.environ["FLWR_TELEMETRY_ENABLED"] = "0"  # it is read on import
    import flwr

    logging.getLogger("flwr").setLevel(logging.ERROR)
    return flwr


def _echo(address: str) -> None:
    flwr = _quiet_flower()

    class Echo(flwr.client.NumPyClient):  # type: ignore[name-defined]
        def fit(self, parameters: Any, config: Any) -> Any:
            return parameters, 1, {}

    authority = (_KEYS / "authority.pem").read_bytes()
    flwr.client.start_client(
        server_address=address, client=Echo().to_client(), root_certificates=authority
    )


def bare(count: int, weights: int) -> float:
    flwr, address, times = _quiet_flower(), _address(), []
    strategy = flwr.server.strategy.FedAvg(
        fraction_evaluate=0,
        min_fit_clients=count,
        min_available_clients=count,
        initial_parameters=flwr.common.ndarrays_to_parameters([np.zeros(weights, np.float32)]),
        evaluate_fn=lambda *_: times.append(time.perf_counter()),
    )
    clients = _started(_echo, [address] * count)
    pems = tuple(
        (_KEYS / f"{name}.pem").read_bytes() for name in ("authority", "certificate", "key")
    )
    rounds = flwr.server.ServerConfig(_ROUNDS)
    flwr.server.start_server(
        server_address=address, config=rounds, strategy=strategy, certificates=pems
    )
    for client in clients:
        client.join()
    return statistics.median(np.diff(times))


if __name__ == "__main__":
    for count in map(int, sys.argv[1:] or (4, 16)):
        with new_folder():
            seconds, sent, logged, weights = ours(count)
            print(
                f"{count} sites, {weights:,} weights: {1000 * seconds:.1f} ms a round; "
                f"{sent:,} bytes, and {logged:,.0f} logged"
            )
            if find_spec("flwr"):
                print(f"  bare Flower: {1000 * bare(count, weights):.1f} ms a round")
            else:
                print("  Flower is not installed, so it was not timed.")
