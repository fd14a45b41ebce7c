import linecache
import sys
import types
from dataclasses import dataclass, field

import pytest

from fl_dp.identity import own_code, value_key

CELL = """
from dataclasses import dataclass
@dataclass(frozen=True)
class Part:
    size: int = 1
    power = 2
    @property
    def share(self):
        return 0.5
    @staticmethod
    def root(x):
        return x ** 0.5
"""


@pytest.fixture
def defined(monkeypatch):
    """Runs code as a notebook does, which keeps each cell's lines; or as a bare prompt does."""
    main = types.ModuleType("__main__")
    monkeypatch.setitem(sys.modules, "__main__", main)

    def define(text, keeps_lines=True):
        name = f"<cell {hash(text)} {keeps_lines}>"
        if keeps_lines:
            monkeypatch.setitem(linecache.cache, name, (0, None, text.splitlines(True), name))
        exec(compile(text, name, "exec"), vars(main))
        return own_code([main.Part])

    return define


@pytest.mark.parametrize(
    "change", [("return 0.5", "return 0.6"), ("** 0.5", "** 0.3"), ("power = 2", "power = 3")]
)
def test_a_notebooks_class_is_known_by_its_own_source(defined, change):
    assert defined(CELL) == defined(f"sweep = 1\n{CELL}") != defined(CELL.replace(*change))


def test_a_class_without_source_is_known_by_its_revision_or_else_never_again(defined):
    with pytest.warns(UserWarning, match="Part has no source"):
        assert defined(CELL, False) != defined(CELL, False)
    assert defined(f"{CELL}    revision = 2", False) == defined(f"{CELL}    revision = 2", False)


@dataclass(frozen=True)
class Secretive:
    sizes: list = field(repr=False, compare=False)


def test_parts_are_told_apart_by_their_values_whatever_they_print():
    assert value_key(Secretive([1])) == value_key(Secretive([1])) != value_key(Secretive([2]))
