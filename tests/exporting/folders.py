"""Made-up stored models, and ways to run what their exported folders hold."""

import io
import json
import runpy
import shutil
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fl_dp
from fl_dp.data.encoding.features import Block, Category, Encoding, Number
from fl_dp.evaluation.decision import GROUP_RULE
from fl_dp.exporting.folder import model_files, write_folder
from fl_dp.models.dense import Network
from fl_dp.tracking.formats import MODEL_FORMAT

needs_r = pytest.mark.skipif(not shutil.which("Rscript"), reason="R is not installed")

FEATURES = (
    Number("Age", "number", ".", 18, 70, 40, 12, True),
    Number("price", "number", ",", -50, 5000, 900, 700, False),
    Number("income", "log", ".", 0, 14, 9, 2, True),
    Number("tenure", "digits", ".", 0, 10, 0, 10, True),
    Number("seen", "year", "dmy or serial", 2000, 2030, 2020, 5, True),
    Number("seen", "month", "dmy or serial", 1, 12, 6.5, 3.5, True),
    Category("=site", ("north", "são paulo", "=1+1", ""), (0.4, 0.3, 0.1, 0.1)),
    Category("job", ("nurse", "7")),
)
CELLS = {
    "Age": ["33", "41.5", "", "?", "99", "old", "true"],
    "price": ["1.234,5", "7,25", "(12)", "€ 1 200", "NA", "1.234"],
    "income": ["52,000", "$1,234.50", "-3", "0", "n/a", "1e9"],
    "tenure": ["10+ years", "< 1 year", "3 years", "none"],
    "seen": ["01/02/2021", "2019-12-31", "44197", "20210731", "Mar 2015", "", "soon"],
    "=site": ["North", "SÃO  PAULO", "=1+1", "?", "east"],
    "job": ["Nurse.", "7.0", "cook", ""],
    "sex": ["F", "m", "?", "x"],
    "team": ["R and D", "sales"],
}
ROWS = pd.DataFrame({k: np.random.default_rng(len(k)).choice(v, 230) for k, v in CELLS.items()})
GROUPS = ['F and "R and D"', "M and sales", "(missing) and sales"]
BY_GROUP = {
    "groups": {"columns": ["sex", "team"], "names": GROUPS},
    "decision": {
        f"{part}/{name}": value
        for shift, name in enumerate(GROUPS)
        for part, value in zip(GROUP_RULE, (shift - 3, shift - 1, 3, 0.3, 0.6), strict=True)
    },
}
TASK = {"task": {"_target_": "tests.tasks.quantity.Quantity", "scale": 1.0}, "classes": ["all"]}
TABLE, ARRAYS = Encoding(FEATURES), Encoding(block=Block((2, 3), 4.0, 2.0), row_norm=2.0)


def dense(encoding=TABLE, hidden=(), outputs=2, hinge=False, tanh=False, **more):
    network = Network((encoding.width, *hidden, outputs), tanh=tanh)
    weights = np.random.default_rng(0).normal(0, 0.5, network.size).astype(np.float32)
    described, state = network.export(weights)
    stored = {"model": described | {"hinge": hinge}, "encoding": encoding.to_json()}
    classes = ["no", "=yes()", "maybe", "other"][:outputs]
    return stored | {"format": MODEL_FORMAT, "classes": classes} | more, state


def predictor(stored, state):
    Path("stored").mkdir()
    Path("stored/model.json").write_text(json.dumps(stored))
    np.savez("stored/weights.npz", **state)
    return fl_dp.load_model(Path("stored"))


def written(stored, state):
    """Write the folder `out`, with an empty model.pt2, which nothing may then need."""
    write_folder(Path("out"), model_files(stored, state, write_program=lambda *_: b""))


def as_table(printed):
    return pd.read_csv(io.StringIO(printed), keep_default_na=False)


def score_here(folder, *arguments):
    """Run a folder's score.py in this process, where it can import neither fl_dp nor the tests.
    Return the table and the warnings."""
    output, errors = io.TextIOWrapper(io.BytesIO()), io.StringIO()
    with pytest.MonkeyPatch.context() as patch, redirect_stdout(output), redirect_stderr(errors):
        for name in [name for name in sys.modules if name.partition(".")[0] in ("fl_dp", "tests")]:
            patch.setitem(sys.modules, name, None)
        patch.syspath_prepend(folder)
        patch.setattr(sys, "argv", ["score.py", *map(str, arguments)])
        patch.setattr(sys, "dont_write_bytecode", False)
        try:
            runpy.run_path(f"{folder}/score.py", run_name="__main__")
        finally:
            for file in Path(folder).glob("*.py"):
                sys.modules.pop(file.stem, None)
    return as_table(output.buffer.getvalue().decode()), errors.getvalue()


def score_in_r(*arguments, env=None):
    """Run out/score.R as `score_here` runs score.py."""
    command = ["Rscript", "--vanilla", "out/score.R", *arguments]
    done = subprocess.run(command, capture_output=True, encoding="utf-8", env=env)
    if done.returncode:
        raise SystemExit(done.stderr)
    return as_table(done.stdout), done.stderr
