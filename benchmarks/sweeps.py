"""Time and memory of sweeps at their extremes, each in a new folder.

    python -m benchmarks.sweeps [main] [accountant] [trust] [start] [scale] [paper] [report]
                                [loan] [folds]

`loan` needs the two files in FL_DP_DATA/loan: the loans of 2007-2011, and the Kaggle sample.
"""

import gzip
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import joblib
import numpy as np

import fl_dp

_TIMED = str(Path(__file__).with_name("timed_cli.py").resolve())
_FL_DP = ("-m", "fl_dp")


@contextmanager
def new_folder() -> Iterator[None]:
    with TemporaryDirectory() as folder, chdir(folder):
        yield


def timed(*arguments: str) -> tuple[float, float]:
    """Seconds of a Python command, and the megabytes of its largest process."""
    start = time.perf_counter()
    with Path("output").open("w") as output:
        process = subprocess.Popen([sys.executable, *arguments], stdout=output, stderr=output)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{' '.join(arguments)} failed:\n{Path('output').read_text()}")
    return time.perf_counter() - start, usage.ru_maxrss / 2**10


def sweep(*settings: str) -> tuple[float, float, float, float]:
    """Seconds in all, seconds to the first step, the engine's share of the cores, megabytes."""
    began = time.time()
    seconds, megabytes = timed(_TIMED, "calls", "-m", *settings)
    starts, busy, memory = np.loadtxt("calls", ndmin=2).T
    share = busy.sum() / (seconds * joblib.cpu_count())
    return seconds, starts.min() - began, share, max(megabytes, memory.max())


def main_job() -> None:
    with new_folder():
        print(f"--help: {min(timed(*_FL_DP, '--help')[0] for _ in range(3)):.2f} s")
    for settings in (["epsilon=1,10,100"], ["nodes=1", "mechanism=none"]):
        with new_folder():
            seconds, _, _, megabytes = sweep(*settings)
            scores = ", ".join(
                f"{f1:.3f}" for f1 in fl_dp.load_results().sort_values("epsilon")["f1"]
            )
        print(f"{' '.join(settings)}: {seconds:.1f} s, {megabytes:,.0f} MB, F1 {scores}")


def accountant() -> None:
    """What `pld` adds to `rdp`, with none of its answers on disk, and with all."""
    sweeps = {
        "The main sweep": ["epsilon=1,10,100"],
        "100 Dirichlet jobs": ["partition=dirichlet", "epsilon=1,3,10,100", "seed=range(25)"],
    }
    with TemporaryDirectory() as cache, patch.dict(os.environ, FL_DP_CACHE=cache):
        with new_folder():
            sweep("rounds=1", "mechanism=none")  # fills the cache with all else
        for name, settings in sweeps.items():
            seconds = []
            for kind in ("rdp", "pld", "pld"):
                with new_folder():
                    seconds.append(sweep(*settings, f"privacy.accountant={kind}")[0])
            cold, warm = (each / seconds[0] - 1 for each in seconds[1:])
            print(f"{name}: {seconds[0]:.1f} s; {cold:+.0%} at first, and {warm:+.0%} after that")


def trust() -> None:
    """The main sweep under each trust. They take turns, and each keeps its best."""
    kinds = [["trust=local"], ["trust=secure_sum"]]
    kinds += [["trust=secure_sum", f"nodes={nodes}"] for nodes in (10, 10_000)]
    turns = []
    for settings in kinds * 4:
        with new_folder():
            turns.append(timed(*_FL_DP, "-m", "epsilon=1,10,100", *settings)[0])
    for settings, seconds in zip(kinds, np.reshape(turns, (4, -1)).min(axis=0), strict=True):
        print(f"{' '.join(settings)}: {seconds:.1f} s")


def folds() -> None:
    """Each of the stroke trial's 36 countries left out in turn, beside 36 jobs."""
    data = "dataset=stroke", f"dataset.path={Path(os.environ['FL_DP_DATA']).resolve() / 'stroke'}"
    for model in ("logistic", "mlp"):
        seconds = []
        for way in ("dataset.folds=clients", "dataset.split_seed=range(36)") * 2:
            with new_folder():
                seconds.append(timed(*_FL_DP, *data, "epsilon=1", f"model={model}", way)[0])
        print(f"{model}: {min(seconds[::2]):.1f} s, beside {min(seconds[1::2]):.1f} s")


def start() -> None:
    with new_folder():
        seconds, first, _, megabytes = sweep("epsilon=range(1,11)", "seed=range(100)", "rounds=1")
    print(f"1,000 jobs: first step at {first:.1f} s; {seconds:.0f} s, {megabytes:,.0f} MB")


def scale() -> None:
    base = {"dataset.train_rows": "19000", "nodes": "15", "rounds": "100", "seed": "range(2)"}
    tenfold = {
        "dataset.train_rows": "190000",
        "nodes": "150",
        "rounds": "1000",
        "seed": "range(20)",
    }
    for key in (None, *tenfold):
        settings = base | ({key: tenfold[key]} if key else {})
        with new_folder():
            seconds, _, _, megabytes = sweep(*map("=".join, settings.items()))
        print(f"{f'{key}={tenfold[key]}' if key else base}: {seconds:.1f} s, {megabytes:,.0f} MB")


def paper() -> None:
    with new_folder():
        seconds, _, share, megabytes = sweep("experiment=amiri2022")
    print(f"amiri2022: {seconds:.0f} s, {megabytes:,.0f} MB, {1 - share:.0%} outside the engine")


def report() -> None:
    small = ("dataset.train_rows=2000", "dataset.test_rows=2000", "rounds=10", "seed=range(5)")
    grid = ("epsilon=0.1,1,10,100,1e3", "nodes=2,4,8,16,32", "partition=iid,dirichlet")
    with new_folder():
        sweep(*small, *grid, "partition.alpha=0.1,1,10")
        seconds, megabytes = timed(*_FL_DP, "report", "fl_dp")
    print(f"A report on 500 runs: {seconds:.0f} s, {megabytes:,.0f} MB")


def loan() -> None:
    folder = Path(os.environ["FL_DP_DATA"]).resolve() / "loan"
    grid = ("experiment=pustozerova2023", "dataset=loan", "seed=0")
    with new_folder():
        seconds, _, _, megabytes = sweep(*grid, f"dataset.path={folder / 'loans_2007_2011.csv.gz'}")
    print(f"One seed of the Loan grid: {seconds:.0f} s, {megabytes:,.0f} MB")
    sample = folder / "accepted_sample_2000.csv.gz"
    header, rows = gzip.decompress(sample.read_bytes()).split(b"\n", 1)
    with new_folder():
        with Path("loans.csv.gz").open("wb") as file:
            file.write(gzip.compress(header + b"\n"))
            file.writelines([gzip.compress(rows)] * 1130)
        seconds, megabytes = timed(*_FL_DP, "dataset=loan", "dataset.path=loans.csv.gz", "rounds=1")
    print(f"Loan, the sample repeated to 2.26 million rows: {seconds:.0f} s, {megabytes:,.0f} MB")


if __name__ == "__main__":
    parts = {"main": main_job} | {
        part.__name__: part
        for part in (accountant, trust, folds, start, scale, paper, report, loan)
    }
    with new_folder():
        sweep("rounds=1")  # compiles the kernels, which happens once after an install
    for name in sys.argv[1:] or ["main", "start"]:
        parts[name]()
