import runpy
import sys
from pathlib import Path

import pytest

from tests.exporting.folders import ROWS, as_table


@pytest.fixture
def score(monkeypatch, capsys):
    """Runs out/score.py in this process, where it cannot import fl_dp. It gives the table and the
    warnings."""

    def run(*arguments):
        with monkeypatch.context() as patch:
            for name in [name for name in sys.modules if name.partition(".")[0] == "fl_dp"]:
                patch.setitem(sys.modules, name, None)
            patch.syspath_prepend("out")
            patch.setattr(sys, "argv", ["score.py", *arguments])
            patch.setattr(sys, "dont_write_bytecode", False)
            try:
                runpy.run_path("out/score.py", run_name="__main__")
            finally:
                for file in Path("out").glob("*.py"):
                    sys.modules.pop(file.stem, None)
        printed = capsys.readouterr()
        return as_table(printed.out), printed.err

    ROWS.to_csv("rows.csv", index=False)
    return run
