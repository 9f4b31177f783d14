from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from recam.systems.processor import MAX_WINDOWS
from tests.helpers import load_stage, questions

ROWS = questions()
LONG = replace(ROWS[0], passage=" ".join(row.passage for row in ROWS[:5]))


@pytest.fixture(scope="module")
def stage(roberta):
    return load_stage("mlm", roberta, context="windows")


@given(length=st.integers(0, 200), room=st.integers(0, 50), most=st.integers(1, 8))
def test_windows_are_full_in_order_and_leave_nothing_out_unless_they_say_so(stage, length, room, most):
    windows, is_whole = stage.processor.cloze.windows(np.arange(length), room, most)
    assert 1 <= len(windows) <= most and {len(window) for window in windows} == {min(length, room)}
    read = list(dict.fromkeys(token for window in windows for token in window))
    assert read == list(range(min(length, room * most))) and is_whole == (len(read) == length)


def test_windows_that_end_at_sentences_leave_nothing_out(roberta):
    cloze = load_stage("top5", roberta).processor.cloze
    [context], [[line_break]] = cloze.context_ids([LONG.passage]), cloze.context_ids(["\n"])
    (*closed, last), is_whole = cloze.windows(context, 60, MAX_WINDOWS)
    read = [token for window in closed for token in window if token != line_break]
    assert is_whole and line_break in (window[-1] for window in closed)
    assert read == list(context[: len(read)]) and list(last) == list(context[-60:]) and len(read) >= len(context) - 60


def test_the_answer_is_the_geometric_mean_of_the_windows_and_is_not_flagged_as_cut(stage):
    short, long = stage.read([replace(ROWS[0], passage="Brief."), LONG])
    alone, pooled = stage.decide([short, long])
    windows = [replace(window, later_windows=()) for window in long.by_window()]
    by_window = torch.tensor([answer.probabilities for answer in stage.answer(windows)])
    expected = by_window.log().mean(0).softmax(0)
    assert len(by_window) > 2 and not pooled.truncated
    assert pooled.probabilities == pytest.approx(expected.tolist(), abs=1e-5) and pooled.prediction == expected.argmax()
    assert alone.probabilities == pytest.approx(stage.answer([short])[0].probabilities, abs=1e-5)


def test_a_passage_past_the_last_window_is_flagged(stage):
    [encoding] = stage.read([replace(LONG, passage=LONG.passage * 100)])
    assert encoding.truncated and len(encoding.by_window()) == MAX_WINDOWS


@pytest.mark.parametrize(("reread_below", "truncated"), [(0, True), (1, False)])
def test_only_a_reread_goes_past_the_first_window(roberta, stage, reread_below, truncated):
    skimming = load_stage("mlm", roberta, context="windows", reread_below=reread_below)
    [answer], encodings = skimming.decide(skimming.read([LONG])), stage.read([LONG])
    [expected] = stage.answer([replace(encodings[0], later_windows=())] if truncated else encodings)
    assert answer.truncated == truncated and answer.probabilities == pytest.approx(expected.probabilities, abs=1e-5)
