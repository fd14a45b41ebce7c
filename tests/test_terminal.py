import io
import sys

from fl_dp.terminal import clock, warn
from tests.processes import wait_until


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_a_long_step_shows_a_clock_that_a_message_replaces(monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    with clock("Reading", after=0):
        wait_until(terminal.getvalue)
    warn("odd")
    assert terminal.getvalue().startswith("\x1b[KReading: ")
    assert terminal.getvalue().endswith(" s\r\x1b[KWarning: odd\n")


def test_a_quick_step_shows_nothing(monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    with clock("Reading", after=600):
        pass
    assert not terminal.getvalue()
