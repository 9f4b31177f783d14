from itertools import chain
from unittest import mock

import pytest

from recam.cluster import connection
from recam.scoring import pool, worker
from recam.training import job


@pytest.fixture(scope="module")
def local_ray():
    with connection.connected(verbose=False):
        yield


@pytest.fixture
def worker_in_process(monkeypatch):
    """Saves the start of Ray Data's and Ray Train's processes, in a test that is not about them."""

    def score(groups, config, placement, tracker, at_once):
        return chain.from_iterable(map(pool.ScoringWorker(config, placement, tracker)._try, groups))

    monkeypatch.setattr(pool, "_run", score)
    monkeypatch.setattr(worker, "Watchdog", mock.MagicMock())  # it would end this process
    monkeypatch.setattr(job, "run_on_workers", lambda loop, config, *_: loop(config))
