"""The time and memory of every command, as a user meets it.

    python -m benchmarks.commands [manual] [small] [large] [TURNS]

`manual` has the manual's own commands. `small` and `large` put a table of 1,934 and one of 300,000
rows through each feature, on the command line and then in one Python process. The tables are read
from FL_DP_DATA. If FL_DP_OTHER names another checkout, the two take turns. Each keeps its best.
"""

import os
import shlex
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import pandas as pd
import psutil

import fl_dp
from benchmarks.sweeps import new_folder

_HERE = Path(__file__).resolve().parents[1]
_CONSENT = "--accept-losses"


class Cost(NamedTuple):
    """What a command took. Both numbers are NaN if it failed, as one does that a checkout lacks."""

    seconds: float
    megabytes: float  # the most that all its processes held at once


def cost_of(command: str, checkout: Path) -> Cost:
    """Run Python with these arguments in the working folder, on the code of a checkout."""
    if _CONSENT not in (checkout / "fl_dp" / "cli.py").read_text():  # it then needs none
        command = command.replace(_CONSENT, "")
    program = [sys.executable, *shlex.split(command)]
    environment = os.environ | {"PYTHONPATH": str(checkout)}
    quiet = subprocess.DEVNULL
    held, ended = [0], threading.Event()

    def watch() -> None:
        while not ended.wait(0.2):
            with suppress(psutil.Error):
                family = process, *process.children(recursive=True)
                held.append(sum(member.memory_info().rss for member in family))

    start = time.perf_counter()
    process = psutil.Popen(program, env=environment, stdout=quiet, stderr=quiet)
    threading.Thread(target=watch).start()
    status = process.wait()
    seconds = time.perf_counter() - start
    ended.set()
    return Cost(float("nan"), float("nan")) if status else Cost(seconds, max(held) / 2**20)


def of_the_manual(folder: Path, data: Path) -> Iterator[dict[str, str]]:
    """Yield series of named commands. Those of a series run in turn, in one new folder."""
    census = pd.read_parquet(_HERE / "fl_dp" / "data" / "sources" / "census.parquet")
    columns = ["age", "sex", "education", "major_occupation", "weeks_worked", "income"]
    workers = census.query("weeks_worked > 0")[columns]
    workers.head(40_000).to_csv(people := folder / "people.csv", index=False)
    workers.head(600).to_csv(few := folder / "few.csv", index=False)
    table = "dataset=table dataset.target=income dataset.protected=sex nodes=5"
    yield {"One job on 600 rows": f"-m fl_dp {table} dataset.path={few} epsilon=1"}
    table += f" dataset.path={people}"
    yield {
        "The tutorial's sweep": f"-m fl_dp -m {table} epsilon=0.3,1,inf seed=range(3)",
        "  its report": "-m fl_dp report fl_dp",
        "  its export": f"-m fl_dp export {table} epsilon=1 {_CONSENT} --out model",
        "  its score.py": f"model/score.py {people}",
    }
    main = "-m fl_dp -m epsilon=1,10,100 device=cpu"
    yield {
        "The main sweep": main,
        "  again, with nothing to do": main,
        "  with --dry-run": f"{main} --dry-run",
        "  its report": "-m fl_dp report fl_dp",
    }
    yield {
        "Decide whether to join": f"-m fl_dp -m dataset=stroke dataset.path={data / 'stroke'} "
        "model=logistic epsilon=1 baselines=true dataset.folds=5 seed=range(3) report=true"
    }
    reviews = pd.read_csv(data / "reviews" / "clothing_reviews.csv.xz")
    reviews = reviews[["Review Text", "Recommended IND"]].set_axis(["review", "liked"], axis=1)
    reviews.to_csv(texts := folder / "reviews.csv", index=False)
    yield {
        "Hashed text, 23,000 reviews": f"-m fl_dp dataset=table dataset.path={texts} "
        "dataset.target=liked dataset.text=[review] nodes=5 epsilon=1"
    }


def small_table(folder: Path, data: Path) -> tuple[Path, str]:
    """Write the contraception survey, and return its file and its settings."""
    survey = pd.read_csv(data / "effects" / "contraception.csv")
    survey[["use", "livch", "age", "urban"]].to_csv(file := folder / "small.csv", index=False)
    declared = "dataset.bounds.age=[-15,20] dataset.categories.livch=[0,1,2,3+]"
    return file, f"dataset.target=use {declared} dataset.categories.urban=[N,Y]"


def large_table(folder: Path, data: Path) -> tuple[Path, str]:
    """Write a sample of ACS Income, and return its file and its settings."""
    people = pd.read_csv(data / "acs_income" / "acs_income_2018.csv.xz")
    people = people.sample(300_000, random_state=0).drop(columns=["OCCP", "POBP"])
    people.to_csv(file := folder / "large.csv", index=False)
    return file, "dataset.target=PINCP"


def features(file: Path, settings: str) -> dict[str, tuple[str, Callable[[], object]]]:
    """Return each feature's command and its call in Python, in the order in which they can run."""
    table = f"dataset=table dataset.path={file} {settings} nodes=4"

    def sweep(more: str) -> tuple[str, Callable[[], object]]:
        words = f"{table} {more}"
        return f"-m fl_dp -m {words}", lambda: fl_dp.sweep(*words.split())

    secret = f"{table} epsilon=3"
    return {
        "sweep": sweep("epsilon=1,3,inf"),
        "report": ("-m fl_dp report fl_dp", fl_dp.report),
        "export": (
            f"-m fl_dp export {secret} {_CONSENT} --out model",
            lambda: fl_dp.export(None, "model", *secret.split(), accept_losses=True),
        ),
        "score": (
            f"model/score.py {file}",
            lambda: fl_dp.load_model(fl_dp.load_results("fl_dp releases")).predict(
                pd.read_csv(file)
            ),
        ),
        "describe": (
            f"-m fl_dp describe {secret} --out cohort",
            lambda: fl_dp.describe("cohort", *secret.split()),
        ),
        "newton": sweep("algorithm=newton epsilon=1,3,inf"),
        "secure sum": sweep("algorithm=fedavg trust=secure_sum epsilon=1"),
        "tuning": sweep("algorithm=fedavg tune=grid epsilon=1"),
        "audit": sweep("algorithm=fedavg audit=canary epsilon=1"),
    }


def compare(commands: dict[str, str], checkouts: list[Path], turns: int) -> pd.DataFrame:
    """Run a series of commands on each checkout in turn, and keep each command's least costs."""
    costs = []
    for _ in range(turns):
        for place, checkout in enumerate(checkouts):
            with new_folder():
                costs += [(name, place, *cost_of(commands[name], checkout)) for name in commands]
    frame = pd.DataFrame(costs, columns=["command", "checkout", "seconds", "MB"])
    least = frame.groupby(["command", "checkout"], sort=False).min().unstack(sort=False)
    shown = least.xs(0, axis=1, level=1)
    if len(checkouts) > 1:
        other = least.xs(1, axis=1, level=1)
        shown = shown.join(other.add_prefix("other's ")).join((shown / other).add_suffix(" ratio"))
    return shown


def seconds_in_python(calls: list[Callable[[], object]]) -> list[float]:
    """Time calls in this process, in one new folder."""
    seconds = []
    with new_folder(), Path("output").open("w") as output:
        for call in calls:
            start = time.perf_counter()
            with redirect_stdout(output), redirect_stderr(output):
                call()
            seconds.append(time.perf_counter() - start)
    return seconds


def main(parts: list[str], turns: int) -> None:
    """Print a table for each of the parts."""
    data = Path(os.environ["FL_DP_DATA"]).resolve()
    checkouts = [_HERE]
    if other := os.environ.get("FL_DP_OTHER"):
        checkouts.append(Path(other).resolve())
    for checkout in checkouts:  # compiles the kernels, which happens once after an install
        with new_folder():
            cost_of("-m fl_dp rounds=1", checkout)
    with TemporaryDirectory() as name:
        for part in parts:
            if part == "manual":
                series = of_the_manual(Path(name), data)
                table = pd.concat([compare(commands, checkouts, turns) for commands in series])
            else:
                write = {"small": small_table, "large": large_table}[part]
                ways = features(*write(Path(name), data))
                table = compare({key: way[0] for key, way in ways.items()}, checkouts, turns)
                table["in Python"] = seconds_in_python([call for _, call in ways.values()])
            print(f"\n{part}\n{table.to_string(float_format='{:.2f}'.format)}", flush=True)


if __name__ == "__main__":
    named = [word for word in sys.argv[1:] if not word.isdigit()]
    counts = [int(word) for word in sys.argv[1:] if word.isdigit()]
    main(named or ["manual", "small", "large"], counts[0] if counts else 3)
