from itertools import chain
from unittest import mock

import pytest

from recam.engine import cluster, score_actor, score_pool, train


@pytest.fixture(scope="module")
def local_ray():
    with cluster.connected(verbose=False):
        yield


@pytest.fixture
def worker_in_process(monkeypatch):
    """Saves the start of Ray Data's and Ray Train's processes, in a test that is not about them."""

    def score(groups, briefing, placement, witness, at_once):
        return chain.from_iterable(map(score_pool.ScoreActor(briefing, placement, witness)._try, groups))

    monkeypatch.setattr(score_pool, "_run", score)
    monkeypatch.setattr(score_actor, "Watchdog", mock.MagicMock())  # it would end this process
    monkeypatch.setattr(train, "run_on_workers", lambda loop, assignment, *_: loop(assignment))
