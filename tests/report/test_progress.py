import logging
import sys
from io import StringIO

import pytest

from recam.report import progress


class Terminal(StringIO):
    def isatty(self):
        return True


@pytest.fixture
def run(monkeypatch):
    """Return a function that shows ten more rows every ten seconds, and returns the lines that were logged."""
    lines, clock = [], [0]
    monkeypatch.setattr(progress.time, "monotonic", lambda: clock[0])
    monkeypatch.setattr(progress.log, "info", lambda _, text: lines.append(text))
    monkeypatch.setattr(progress.log, "isEnabledFor", lambda level: level >= logging.INFO)

    def run():
        with progress.ProgressMeter("rows") as meter:
            for done in range(0, 80, 10):
                clock[0] = done
                meter.show(done, 1000)
        return lines

    return run


def test_without_a_terminal_it_is_a_short_line_now_and_then(run, capsys):
    assert run() == ["30 of 1,000 rows, 1.0 a second, 0:16:10 left", "60 of 1,000 rows, 1.0 a second, 0:15:40 left"]
    assert capsys.readouterr() == ("", "")


def test_the_rate_may_leave_out_the_start(monkeypatch):
    monkeypatch.setattr(progress.time, "monotonic", lambda: 100)
    meter = progress.ProgressMeter("rows")
    meter.restart(seconds_ago=2)
    meter.show(20, 200)
    assert meter._bar.tasks[0].description == "20 of 200 rows, 10.0 a second, 0:00:18 left"


def test_on_a_terminal_it_is_one_bar(run, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    assert run() == []
    assert "70 of 1,000 rows, 1.0 a second, 0:15:30 left" in terminal.getvalue()
    assert terminal.getvalue().count("\n") <= 1
