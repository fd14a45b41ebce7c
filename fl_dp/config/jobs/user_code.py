"""Finds the user's own code that a job's parts can reach, so that a change in it reruns the job.

From a part in a module, every import is followed, also one inside a function. A script or a
notebook also holds its sweep, which may change, so there only the names that the part uses count.
"""

import ast
import dis
import hashlib
import inspect
import json
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from importlib.machinery import ModuleSpec, PathFinder
from importlib.metadata import distributions
from importlib.util import find_spec, resolve_name
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any
from urllib.parse import urlparse
from urllib.request import url2pathname

from fl_dp.errors import FlDpError
from fl_dp.identity import LIBRARIES, own_code, plain_values, script_function, with_bases

_PLAIN = (bool, int, float, str, type(None))
# By a module's name: the spec of its import, which a reload replaces, and its file's digest then.
_first_seen: dict[str, tuple[object, str]] = {}


@dataclass
class UserCode:
    """The user's code that some parts reach."""

    modules: dict[str, Path] = field(default_factory=dict)  # each module's file, by its name
    of_script: set[str] = field(default_factory=set)  # definitions and values, as text
    _visited: dict[int, object] = field(default_factory=dict)

    @classmethod
    def reached_by(cls, parts: Iterable[Any]) -> "UserCode":
        """Follow these classes, functions and objects, without importing anything."""
        code = cls()
        for part in parts:
            code._follow(part)
        return code

    @property
    def files(self) -> dict[str, Path]:
        """Each file by its place under an entry of `sys.path`, such as "tools/helper.py"."""
        places = {}
        for name, file in sorted(self.modules.items()):
            packages = name.split(".") if file.stem == "__init__" else name.split(".")[:-1]
            places["/".join([*packages, file.name])] = file
        return places

    def texts(self, covered: Iterable[Any]) -> list[str]:
        """Return what goes into a job's id, which already has the source of the `covered` parts."""
        parts = with_bases(covered)
        homes = {part.__module__ for part in parts}
        digests = {name: _file_digest(name, file) for name, file in sorted(self.modules.items())}
        return [
            *(f"{name} {text}" for name, text in digests.items() if text and name not in homes),
            *sorted(self.of_script.difference(own_code(parts))),
        ]

    def _follow(self, value: Any) -> None:
        """Add the code of a module, a class, a function, or an object and all that it holds."""
        if isinstance(value, _PLAIN) or id(value) in self._visited:
            return
        self._visited[id(value)] = value  # which keeps its id from being used again
        held: list[Any] = []
        if isinstance(value, ModuleType):
            self._import(value.__name__)
        elif isinstance(value, type | FunctionType):
            self._follow_definition(value)
        elif isinstance(value, dict):
            held = list(value.values())
        elif isinstance(value, list | tuple):
            held = list(value)
        elif isinstance(value, partial):
            held = [value.func, value.args, value.keywords]
        elif inspect.ismethod(value):
            held = [value.__func__, value.__self__]
        else:
            state = getattr(value, "__dict__", {})
            held = [type(value), state.get("__wrapped__")]  # as `functools.cache` has
            if type(value).__module__ in ("__main__", *self.modules):
                held.append(state)
        for item in held:
            self._follow(item)

    def _follow_definition(self, definition: Any) -> None:
        for base in getattr(definition, "__bases__", ()):
            self._follow(base)
        if definition.__module__ != "__main__":
            self._import(definition.__module__ or "")
            return
        self.of_script.update(own_code([definition]))
        members = list(vars(definition).values()) if isinstance(definition, type) else [definition]
        for member in members:
            if function := script_function(member):
                self._follow_names(function)
            elif isinstance(member, type | FunctionType):
                self._follow(member)

    def _follow_names(self, function: FunctionType) -> None:
        """Add what a script's function imports, and the variables outside it that it reads."""
        variables = {}
        for instruction in _instructions(function.__code__):
            name = instruction.argval
            if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME") and name in function.__globals__:
                variables[name] = function.__globals__[name]
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            with suppress(ValueError):  # the variable has no value yet
                variables[name] = cell.cell_contents
        if defaults := [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]:
            variables[f"defaults of {function.__qualname__}"] = defaults
        for name, value in variables.items():
            if isinstance(value, (*_PLAIN, tuple, list, dict)):
                self.of_script.add(f"{name} = {plain_values(value)}")
            elif type(value).__module__ == "__main__":
                self.of_script.add(f"{name} = {plain_values(getattr(value, '__dict__', None))}")
            self._follow(value)
        with suppress(OSError):  # it has no source, of which `own_code` warns
            indented = inspect.getsource(function)
            source = f"if True:\n{indented}" if indented[0].isspace() else indented
            for name in _imports(source.encode(), ""):
                self._import(name)

    def _import(self, name: str) -> None:
        """Add a module if it is the user's, with its packages and all that they import."""
        if name in self.modules or name.partition(".")[0] in ("", "__main__", *LIBRARIES):
            return
        self._import(name.rpartition(".")[0])
        spec = _spec_of(name)
        if spec is None or not spec.has_location or not _is_users_file(Path(str(spec.origin))):
            return
        file = self.modules[name] = Path(str(spec.origin))
        if file.suffix == ".py":
            for imported in _imports(file.read_bytes(), spec.parent or ""):
                self._import(imported)


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Yield the instructions of a function, and of those that are defined inside it."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


@cache
def _imports(source: bytes, package: str) -> list[str]:
    """List the full names that this source may import. Some of them are no modules."""
    try:
        tree = ast.parse(source)
    except SyntaxError:  # importing it will say so
        return []
    names = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = "." * node.level + (node.module or "")
            dot = "." if node.module else ""
            names += [f"{module}{dot}{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Call) and node.args and isinstance(node.args[0], ast.Constant):
            called = ast.unparse(node.func).rpartition(".")[2]
            if called in ("import_module", "__import__"):
                names.append(str(node.args[0].value))
    resolved = []
    for name in names:
        with suppress(ImportError):  # a relative import from outside any package
            resolved.append(resolve_name(name, package))
    return resolved


def _spec_of(name: str) -> ModuleSpec | None:
    """Find a module without running it or its packages, or return None if there is none."""
    if spec := getattr(sys.modules.get(name), "__spec__", None):
        return spec
    package = name.rpartition(".")[0]
    if not package:
        return None if name in sys.modules else find_spec(name)
    folders = getattr(_spec_of(package), "submodule_search_locations", None)
    if not folders:
        return None
    # Asked for by its last name, since the finder would look for a folder's package in sys.modules.
    spec = PathFinder.find_spec(name.rpartition(".")[2], list(folders))
    if spec:
        spec.name = name
    return spec


def _is_users_file(file: Path) -> bool:
    """Say whether a file lies outside the installed packages, or was installed from a folder."""
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(file.parts)
    return file.is_file() and (not is_installed or file in _installed_from_folders(*sys.path))


@cache
def _installed_from_folders(*search_path: str) -> set[Path]:
    """Return the files of the packages that were installed from a folder of this machine."""
    files = set()
    for package in distributions(path=list(search_path)):
        origin = json.loads(package.read_text("direct_url.json") or "{}")
        if "dir_info" in origin and Path(url2pathname(urlparse(origin["url"]).path)).is_dir():
            files |= {Path(str(file.locate())) for file in package.files or ()}
    return files


def _file_digest(name: str, file: Path) -> str:
    """Hash a module's file, or return "" if it is empty.

    A file that has changed while its module stayed loaded is refused, since the old code's result
    would be stored under the new code's id.
    """
    content = file.read_bytes().replace(b"\r\n", b"\n")
    text = hashlib.sha256(content).hexdigest() if content.strip() else ""
    if spec := getattr(sys.modules.get(name), "__spec__", None):
        if name not in _first_seen or _first_seen[name][0] is not spec:
            _first_seen[name] = spec, text
        if _first_seen[name][1] != text:
            raise FlDpError(
                f"{file} has changed since this session imported it. Restart Python, or call "
                f"importlib.reload on {name} and then on the modules that import it."
            )
    return text
