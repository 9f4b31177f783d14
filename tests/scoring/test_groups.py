from types import SimpleNamespace
from unittest import mock

import pytest
import ray.train
from hypothesis import given
from hypothesis import strategies as st

from recam.cluster.placement import Placement
from recam.core.errors import RecamError
from recam.core.formats import Recipe
from recam.core.options import ExecutionOptions
from recam.scoring import pool, rounds
from recam.scoring.crash_tracker import CrashReport
from recam.scoring.pool import grouped
from recam.scoring.slice_tasks import SliceTask
from recam.scoring.worker import ScoringConfig
from recam.training import job
from recam.training.config import FineTuneOptions


def tasks(sizes, row_bytes=2000):
    return [
        SliceTask(SimpleNamespace(rows=rows, size=rows * row_bytes), str(number)) for number, rows in enumerate(sizes)
    ]


def rows(groups):
    return [sum(task.part.rows for task in group) for group in groups]


def test_a_gpu_gets_many_small_slices_at_once_and_a_cpu_only_tiny_ones():
    many = tasks([32] * 640)
    assert rows(grouped(many, Placement(2, 8, True), ())) == [2048] * 10
    assert rows(grouped(many, Placement(2, 8, False), ())) == [32] * 640
    assert rows(grouped(tasks([1] * 640), Placement(2, 8, False), ())) == [16] * 40
    assert rows(grouped(tasks([32] * 640, row_bytes=1 << 18), Placement(2, 8, True), ())) == [64] * 320
    assert len(grouped(many[:64], Placement(8, 8, True), ())) >= 8


@given(
    st.lists(st.sampled_from([0, 5, 32, 512, 4096]), max_size=30), st.sets(st.integers(0, 30).map(str)), st.booleans()
)
def test_every_slice_is_in_one_group_and_alone_if_it_was_in_a_crash(sizes, crashed, use_gpu):
    groups = grouped(tasks(sizes), Placement(1, 8, use_gpu), crashed)
    assert [task for group in groups for task in group] == tasks(sizes)
    assert all(len(group) == 1 for group in groups if crashed & {task.destination for task in group})
    assert all(size <= 2048 or len(group) == 1 for size, group in zip(rows(groups), groups, strict=True))


def test_gpu_workers_that_keep_failing_are_tried_without_the_tuned_path_before_the_job_fails(monkeypatch):
    tried, report = [], CrashReport(frozenset(), False, 0, "SIGSEGV")
    monkeypatch.setattr(rounds, "ray", mock.Mock(get=lambda _: report))
    monkeypatch.setattr(rounds, "monitored", mock.MagicMock())
    monkeypatch.setattr(rounds.connection, "on_driver_node", dict)
    monkeypatch.setattr(rounds, "on_actors", lambda _, given, *__, **___: tried.append(given[1].fallback) or [])
    monkeypatch.setattr(pool._SliceRounds, "_close_finished", lambda _: None)
    config = ScoringConfig(None, ExecutionOptions(), [], None)
    slices = pool._SliceRounds(None, config, tasks([32]), mock.Mock(), mock.Mock())
    with pytest.raises(RecamError, match="Workers keep failing"):
        slices.run(Placement(1, 8, True))
    assert tried == [None] * 4 + ["workers on the tuned path kept failing: SIGSEGV"] * 4


@pytest.mark.parametrize(("use_gpu", "tuned"), [(True, [True] * 4 + [False]), (False, [True] * 4)])
def test_so_are_training_workers(monkeypatch, use_gpu, tuned, tmp_path):
    monkeypatch.setattr(job, "place", lambda *_: Placement(1, 8, use_gpu))
    fit = mock.Mock(side_effect=ray.train.WorkerGroupError("SIGSEGV", {}))
    with pytest.raises(RecamError, match=f"Training failed {len(tuned)} times"):
        job._with_restarts(
            fit, FineTuneOptions(system="mlm", train=[], output="", recipe=Recipe()), mock.Mock(), str(tmp_path)
        )
    assert [not call.args[0].fallback for call in fit.call_args_list] == tuned
