from unittest import mock

import pytest

from recam.core.errors import RecamError
from recam.storage import hub_requests
from recam.storage.hub_requests import ask_hub


def answered(status):
    """Return an error as the hub's client raises it, with the HTTP response in its cause."""
    error, cause = OSError("not in the cache"), OSError(f"HTTP {status}")
    cause.response, error.__cause__ = mock.Mock(status_code=status), cause
    return error


@pytest.fixture(autouse=True)
def _clock(monkeypatch):
    slept = []
    monkeypatch.setattr(hub_requests, "time", mock.Mock(monotonic=lambda: sum(slept), sleep=slept.append))
    monkeypatch.setattr(hub_requests.constants, "HF_HUB_OFFLINE", False)


def test_a_worker_outlasts_a_hub_that_is_busy_or_away():
    request = mock.Mock(side_effect=[answered(503), answered(429), ConnectionError(), *[answered(502)] * 3, "weights"])
    assert ask_hub("a/b", request, patience=1800) == "weights"


@pytest.mark.parametrize(
    ("error", "patience", "tries", "exit_code"),
    [(answered(503), 20, 5, 1), (answered(429), 0, 1, 1), (answered(401), 20, 1, 2), (ConnectionError(), 0, 1, 2)],
)
def test_only_a_mistake_is_blamed_on_the_name(error, patience, tries, exit_code):
    with pytest.raises(RecamError) as failure:
        ask_hub("a/b", request := mock.Mock(side_effect=error), patience)
    assert (request.call_count, failure.value.exit_code) == (tries, exit_code)
    assert ("HF_TOKEN" in str(failure.value)) == (exit_code == 2)
