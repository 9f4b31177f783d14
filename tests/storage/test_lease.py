import itertools
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from recam.cluster.job_context import open_job
from recam.core.errors import UsageError
from recam.storage import files, lease
from recam.storage.lease import Lease, LeaseLost, leased
from tests.s3_server import error


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.05)


def test_a_newcomer_is_refused_while_it_is_renewed_and_welcome_afterwards(folder):
    with leased(folder) as held:
        with pytest.raises(UsageError, match="is in use by process"), leased(folder):
            pass
        held.token.confirm()
    assert not files.stat(f"{folder}/lease.json")
    with leased(folder) as second:
        second.token.confirm()


def test_one_of_many_newcomers_takes_over_a_lease_that_is_not_renewed(folder, monkeypatch):
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 0.5)
    stalled, start = Lease(folder), threading.Barrier(4)
    stalled.acquire()

    def contend(newcomer):
        start.wait()
        try:
            newcomer.acquire()
        except UsageError:
            return None
        return newcomer

    with monkeypatch.context() as patch, ThreadPoolExecutor(4) as pool:
        # All have seen the stale lease before any writes.
        write, writing = files.write_if, threading.Barrier(4)
        patch.setattr(files, "write_if", lambda *arguments: (writing.wait(10), write(*arguments))[1])
        [winner] = filter(None, pool.map(contend, [Lease(folder) for _ in range(4)]))
    with pytest.raises(LeaseLost):
        stalled.require()
    stalled.release()
    winner.token.confirm()


@pytest.mark.parametrize("ctrl_c", [signal.default_int_handler, signal.SIG_IGN], ids=["foreground", "background"])
def test_a_run_that_loses_it_is_stopped_and_leaves_the_new_holder_alone(folder, ctrl_c, request):
    request.addfinalizer(partial(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, ctrl_c)))
    with pytest.raises(LeaseLost, match="taken over"), open_job(folder) as context:
        held = context.lock()
        while not files.write_if(held.token.uri, b'{"run": "other"}', files.read_versioned(held.token.uri)[1]):
            pass
        for _ in range(600):
            time.sleep(0.05)
    assert files.read(held.token.uri) == b'{"run": "other"}'
    assert signal.getsignal(signal.SIGINT) is ctrl_c


def test_a_write_whose_answer_is_lost_does_not_lose_it(moto, bucket):
    writes = itertools.count()

    def lose_every_other_answer(request, answer):
        response = answer()
        return error(503, "SlowDown") if request.method == "PUT" and next(writes) in (0, 3) else response

    with moto.intercepting(lose_every_other_answer):
        held = Lease(bucket)
        held.acquire()
        held.renew()
    assert next(writes) == 6 and held.token.confirm()
