from pathlib import Path

import pytest
from matplotlib.figure import Figure


@pytest.fixture
def unrendered(monkeypatch):
    """Figures are built but their files stay empty, since rendering one takes a second."""
    monkeypatch.setattr(Figure, "savefig", lambda figure, file, **_: Path(file).touch())
