"""score.py and the modules that it imports, copied from this package so that no rule can drift.

The copies lie side by side in the exported folder, so only their imports of fl_dp are rewritten.
"""

import ast
import inspect
from importlib import import_module
from pathlib import Path

# Each module's name in the folder. It may import only NumPy, pandas and the others in this table,
# except within a function that score.py can do without.
COPIED = {
    "fl_dp.data.reading.cells": "cells",
    "fl_dp.data.reading.bulk": "bulk",
    "fl_dp.data.reading.files": "files",
    "fl_dp.data.reading.headers": "headers",
    "fl_dp.data.reading.notation": "notation",
    "fl_dp.data.reading.r_files": "r_files",
    "fl_dp.data.reading.statistical": "statistical",
    "fl_dp.data.reading.value_labels": "value_labels",
    "fl_dp.data.encoding.features": "features",
    "fl_dp.data.encoding.misfits": "misfits",
    "fl_dp.data.encoding.sparse": "sparse_rows",  # since `sparse` would hide a library of that name
    "fl_dp.data.encoding.embedding": "embedding",
    "fl_dp.data.encoding.encoders": "encoders",
    "fl_dp.data.encoding.pictures": "pictures",
    "fl_dp.data.encoding.pretrained": "pretrained",
    "fl_dp.data.encoding.words": "words",
    "fl_dp.data.groups": "groups",
    "fl_dp.data.bands": "bands",
    "fl_dp.errors": "errors",
    "fl_dp.spreadsheet": "spreadsheet",
}
_NO_CACHE = (
    "sys.dont_write_bytecode = True  # a __pycache__ would bring this machine's paths into the "
    "folder\n"
)


def script_files() -> dict[str, str]:
    """Return the source of score.py and of each module that it imports, by the file's name."""
    script = Path(__file__).with_name("score.py").read_text("utf-8")
    files = {"score.py": _side_by_side(script.replace("from fl_dp", f"{_NO_CACHE}from fl_dp", 1))}
    for module, name in COPIED.items():
        files[f"{name}.py"] = _side_by_side(inspect.getsource(import_module(module)))
    return files


def _side_by_side(source: str) -> str:
    """Make a module's imports of fl_dp refer to the copies beside it."""
    lines = source.splitlines(keepends=True)
    for statement in reversed(ast.parse(source).body):
        if isinstance(statement, ast.ImportFrom) and str(statement.module).startswith("fl_dp"):
            lines[statement.lineno - 1 : statement.end_lineno] = _imports_of_copies(statement)
    return "".join(lines)


def _imports_of_copies(statement: ast.ImportFrom) -> list[str]:
    module = str(statement.module)
    if module in COPIED:
        return [f"from {COPIED[module]} import {', '.join(map(ast.unparse, statement.names))}\n"]
    lines = []
    for alias in statement.names:  # modules of a package
        copy, name = COPIED[f"{module}.{alias.name}"], alias.asname or alias.name
        lines.append(f"import {copy}\n" if copy == name else f"import {copy} as {name}\n")
    return lines
