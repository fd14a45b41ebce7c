"""score.py and the modules that it imports, copied from this package so that no rule can drift."""

import ast
import inspect
from pathlib import Path

from fl_dp import spreadsheet
from fl_dp.data.encoding import encoders
from fl_dp.data.reading import cells

_IMPORTS = "from fl_dp import spreadsheet\nfrom fl_dp.data.reading import cells\n"
_IMPORTS_BESIDE = """\
sys.dont_write_bytecode = True  # a __pycache__ would bring this machine's paths into the folder
import cells
import spreadsheet
"""


def script_files(with_encoders: bool = False) -> dict[str, str]:
    script = Path(__file__).with_name("score.py").read_text("utf-8")
    script = script.replace("from fl_dp.data.encoding import encoders", "import encoders")
    return {
        **({"encoders.py": inspect.getsource(encoders)} if with_encoders else {}),
        "score.py": script.replace(_IMPORTS, _IMPORTS_BESIDE),
        "cells.py": _standalone(inspect.getsource(cells)),
        "spreadsheet.py": _standalone(inspect.getsource(spreadsheet)),
    }


def _standalone(source: str) -> str:
    """A module without its imports from fl_dp, and without the definitions that need them."""
    lines, lost = source.splitlines(keepends=True), set()
    dropped: set[int] = set()
    for statement in ast.parse(source).body:
        if isinstance(statement, ast.ImportFrom) and str(statement.module).startswith("fl_dp"):
            lost |= {alias.asname or alias.name for alias in statement.names}
        elif not any(isinstance(n, ast.Name) and n.id in lost for n in ast.walk(statement)):
            continue
        dropped.update(range(statement.lineno - 1, statement.end_lineno or 0))
    return "".join(line for at, line in enumerate(lines) if at not in dropped).rstrip() + "\n"
