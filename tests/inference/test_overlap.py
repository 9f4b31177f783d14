import sys
from dataclasses import replace
from threading import Barrier
from unittest import mock

import pytest

from recam.core.formats import RowFormat
from recam.core.options import LoadOptions
from recam.core.records import Answer
from recam.inference.choose import choose_settings
from recam.inference.overlap import GPU_SWITCH_INTERVAL, overlapped
from recam.inference.predict import RowPredictor
from tests.helpers import FP32, questions

ROW, GPU = questions()[0], mock.Mock(on_cpu=False)


def numbered(count):
    return [replace(ROW, row=number) for number in range(count)]


def group_sizes(rows, runtime):
    answer = mock.Mock(side_effect=list)
    assert overlapped(answer, rows, runtime) == rows
    return sorted(len(call.args[0]) for call in answer.call_args_list)


def test_a_gpu_gets_growing_groups_and_a_cpu_gets_all_rows_at_once():
    assert group_sizes(numbered(6100), GPU) == [84, 128, 256, 512, 1024, 2048, 2048]
    assert group_sizes(numbered(6100), FP32) == [6100]
    assert group_sizes([], GPU) == [0]


def test_the_gaps_of_a_row_stay_together():
    assert group_sizes([replace(row, gap_number=gap) for row in numbered(130) for gap in range(3)], GPU) == [6, 384]


def test_the_callers_switch_interval_comes_back_also_after_an_error():
    def fail(_):
        raise ValueError(sys.getswitchinterval())

    usual = sys.getswitchinterval()
    with pytest.raises(ValueError) as error:
        overlapped(fail, numbered(200), GPU)
    assert (error.value.args[0], sys.getswitchinterval()) == pytest.approx((GPU_SWITCH_INTERVAL, usual), abs=2e-6)


def test_a_predictor_on_a_gpu_has_two_groups_at_work(roberta):
    both = Barrier(2, timeout=60)

    def answer(system, rows):
        both.wait()
        return [Answer(0, (1.0,), str(row.row), False) for row in rows]

    scorer = mock.Mock(answer=answer, runtime=GPU)
    predictor = RowPredictor(choose_settings(LoadOptions(model=str(roberta))), scorer, RowFormat())
    assert [int(answer.decided_by) for answer in predictor.answer(numbered(300))] == list(range(300))
