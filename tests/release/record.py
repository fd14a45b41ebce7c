"""Made tests/fixtures/release-b20e0ed.tar.xz. It runs only against a checkout of that commit:

PYTHONPATH=CHECKOUT:tests/release python tests/release/record.py ARCHIVE
"""

import json
import shutil
import sqlite3
import subprocess
import sys
import tarfile
import time
from contextlib import chdir, closing, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import pandas as pd
import yaml
from jobs import FINISHED, INTERRUPTED

import fl_dp
from fl_dp.config import COMPONENTS, CONF
from fl_dp.runner import worker
from tests.builders import people


def results(line, *more):
    run = fl_dp.run(*line.split(), *more, config_dir="conf").iloc[0]
    client = fl_dp.runner.store.Store.at(None).client
    folder = Path("mlartifacts") / run["run_id"] / "artifacts"
    rows = pd.read_csv("people.csv").head(5)
    return {
        "run_id": run["run_id"],
        "id": run["job.id"],
        "params": client.get_run(run["run_id"]).data.params,
        "curves": {
            key: [point.value for point in client.get_metric_history(run["run_id"], key)]
            for key in client.get_run(run["run_id"]).data.metrics
        },
        "privacy": json.loads((folder / "privacy.json").read_text()),
        "predictions": fl_dp.load_model(run["run_id"]).predict(rows).tolist(),
    }


def interrupt(line):
    train = worker.rounds.train

    def two_rounds(*arguments):
        for _ in zip(range(2), train(*arguments), strict=False):
            time.sleep(2)  # for the last save to end, so that this round's is not put off
            yield
        raise KeyboardInterrupt

    with (
        patch.object(worker, "SYNC_SECONDS", 0),
        patch.object(worker.rounds, "train", two_rounds),
        suppress(KeyboardInterrupt),
    ):
        fl_dp.run(*line.split(), config_dir="conf")


def main(archive):
    sys.path.insert(0, str(Path.cwd()))
    people().to_csv("people.csv", index=False)
    expected = {"jobs": {line: results(line) for line in FINISHED}}
    for line in INTERRUPTED:
        expected["jobs"][line] = results(line, "tracking.experiment=unbroken")
        interrupt(line)
    printed = subprocess.check_output([sys.executable, "program.py"], text=True)
    expected["program"] = json.loads(printed.splitlines()[-1])
    expected["python"] = list(sys.version_info[:2])
    expected["targets"] = {
        f"{group}={file.stem}": yaml.safe_load(file.read_text())["_target_"]
        for group in COMPONENTS
        for file in (CONF / group).iterdir()
    }
    Path("expected.json").write_text(json.dumps(expected))
    with closing(sqlite3.connect("mlflow.db", isolation_level=None)) as store:
        for table, column in (("experiments", "artifact_location"), ("runs", "artifact_uri")):
            change = f"UPDATE {table} SET {column} = replace({column}, ?, '/STORE')"
            store.execute(change, [str(Path.cwd())])
        store.execute("VACUUM")

    def anonymous(member):
        return member.replace(uid=0, gid=0, uname="", gname="", deep=False)

    with tarfile.open(archive, "w:xz") as packed:
        for name in ("people.csv", "expected.json", "mlflow.db", "mlartifacts", "multirun"):
            packed.add(name, filter=anonymous)


if __name__ == "__main__":
    target = Path(sys.argv[1]).resolve()
    with TemporaryDirectory() as scratch:
        shutil.copytree(Path(__file__).parent / "study", scratch, dirs_exist_ok=True)
        with chdir(scratch):
            main(target)
