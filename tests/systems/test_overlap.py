from dataclasses import replace
from threading import Barrier
from unittest import mock

import pytest
import torch

from recam.core.formats import SystemSpec
from recam.models.device_lock import DeviceLock
from recam.systems import chain
from recam.systems.overlap import overlapped
from tests.helpers import FP32, as_it_is, load_stage, questions

ROWS = [replace(questions()[0], row=number) for number in range(6)]


def test_one_group_is_worked_on_only_while_the_other_waits_for_the_gpu():
    lock, both_wait, working, others_at_work = DeviceLock(), Barrier(2, timeout=60), set(), []

    def work(group):
        working.add(group[0].row)
        torch.ones(500, 500).matmul(torch.ones(500, 500))  # which gives up the interpreter
        others_at_work.append(len(working) - 1)
        working.remove(group[0].row)

    def answer(group):
        work(group)
        with lock:
            waits = [both_wait.wait]
            lock.wait_for(mock.Mock(synchronize=lambda: waits and waits.pop()()))
        work(group)
        return group

    assert overlapped(answer, ROWS, 3, lock) == ROWS and others_at_work == [0] * 4


def test_a_fault_of_the_gpu_reaches_the_caller_and_leaves_the_lock_free():
    lock, event = DeviceLock(), mock.Mock(**{"synchronize.side_effect": RuntimeError("CUDA error")})
    with pytest.raises(RuntimeError, match="CUDA error"):
        overlapped(lambda _: lock.wait_for(event), ROWS, 3, lock)
    assert overlapped(list, ROWS, 3, lock) == ROWS


def test_the_gaps_of_a_row_stay_together():
    gaps, answer = [replace(row, gap_number=gap) for row in ROWS for gap in range(3)], mock.Mock(side_effect=list)
    assert overlapped(answer, gaps, 4, DeviceLock()) == gaps
    assert sorted(len(call.args[0]) for call in answer.call_args_list) == [6, 12]


def test_on_a_gpu_many_rows_go_in_groups_and_come_back_in_order(roberta, monkeypatch):
    system = SystemSpec(name="mlm", stages=[load_stage("mlm", roberta).processor.spec], summarizer=None)
    scorer, rows = chain.Scorer(as_it_is, FP32), questions()[:12]
    expected, [pipeline] = scorer.answer(system, rows), scorer._stages.values()
    monkeypatch.setattr(chain, "QUEUED_ROWS", 5)
    monkeypatch.setattr(scorer, "runtime", mock.Mock(on_cpu=False, model_lock=FP32.model_lock))
    with mock.patch.object(pipeline, "read", wraps=pipeline.read) as read:
        answers = scorer.answer(system, rows)
    assert sorted(len(call.args[0]) for call in read.call_args_list) == [2, 5, 5]
    for answer, in_one_group in zip(answers, expected, strict=True):
        assert answer.probabilities == pytest.approx(in_one_group.probabilities, abs=1e-5)
