"""Keeping a GPU busy with rows that are in memory: one group is tokenized or decoded while another has the GPU."""

import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from recam.core.records import Outcome, Question, by_row
from recam.models.runtime import Runtime
from recam.systems import GPU_GROUP_ROWS

# In seconds. Each kernel's launch gives up the interpreter, and would wait 5 ms for a thread that is tokenizing.
GPU_SWITCH_INTERVAL = 1e-4
_FIRST_GROUP_ROWS = 128


def overlapped(
    answer: Callable[[Sequence[Question]], list[Outcome]], questions: Sequence[Question], runtime: Runtime
) -> list[Outcome]:
    """Return what `answer` gives for the questions. On a GPU, it is asked for two groups of them at a time."""
    if runtime.on_cpu or len(questions) <= _FIRST_GROUP_ROWS:
        return answer(questions)
    usual_interval = sys.getswitchinterval()
    sys.setswitchinterval(GPU_SWITCH_INTERVAL)
    try:
        with ThreadPoolExecutor(2) as pool:
            return [outcome for outcomes in pool.map(answer, _growing_groups(questions)) for outcome in outcomes]
    finally:
        sys.setswitchinterval(usual_interval)


def _growing_groups(questions: Sequence[Question]) -> Iterator[list[Question]]:
    """Yield groups of whole rows. The first is small, since the GPU idles until it is tokenized."""
    group: list[Question] = []
    rows, most_rows = 0, _FIRST_GROUP_ROWS
    for gaps in by_row(questions):
        if rows == most_rows:
            yield group
            group, rows, most_rows = [], 0, min(2 * most_rows, GPU_GROUP_ROWS)
        group += gaps
        rows += 1
    yield group
