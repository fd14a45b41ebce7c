import pytest

from tests.exporting.folders import ROWS, score_here


@pytest.fixture
def score():
    """Runs out/score.py in this process, with rows.csv at hand."""
    ROWS.to_csv("rows.csv", index=False)
    return lambda *arguments: score_here("out", *arguments)
