import threading
from contextlib import suppress

import pytest

from recam.cluster import supervision
from recam.core.errors import DeadlineError
from recam.core.options import ExecutionOptions


def test_a_deadline_wakes_a_blocking_call_even_if_its_first_interruption_is_lost(monkeypatch):
    monkeypatch.setattr(supervision, "_REPEAT_SECONDS", 0.5)
    with pytest.raises(DeadlineError, match="--deadline"), supervision.supervised(ExecutionOptions(deadline=0.2)):
        with suppress(KeyboardInterrupt):
            threading.Event().wait()
        threading.Event().wait()


def test_publishing_is_finished_but_not_that_of_a_step():
    with supervision.supervised(ExecutionOptions()) as job:
        job.let_finish()
        job.stop(DeadlineError("late"))
    assert not job.error
    with pytest.raises(DeadlineError, match="late"), supervision.supervised(ExecutionOptions()) as job:
        with supervision.supervised(ExecutionOptions()) as step:
            step.let_finish()
        job.stop(DeadlineError("late"))
        threading.Event().wait()
