"""Keep a GPU busy, by tokenizing or decoding one group of rows while the GPU computes another."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager

from recam.core.records import Outcome, Question, by_row, chunks

# CUDA queues about a thousand kernels. A group that launches more would hold the lock while it waits for room.
QUEUED_ROWS = 512


def overlapped(
    answer: Callable[[list[Question]], list[Outcome]],
    questions: Sequence[Question],
    group_rows: int,
    turn: AbstractContextManager[None],
) -> list[Outcome]:
    """Call `answer` on groups of whole rows from two threads, and return the outcomes in the questions' order.

    Each thread holds `turn` for its group. With a `DeviceLock`, one runs only while the other waits for the GPU. Were
    both to run Python at once, each launch of a kernel would wait for the interpreter, and the GPU would idle.
    """

    def in_turn(group: list[Question]) -> list[Outcome]:
        with turn:
            return answer(group)

    groups = [[gap for gaps in rows for gap in gaps] for rows in chunks(by_row(questions), group_rows)]
    with ThreadPoolExecutor(2) as pool:
        return [outcome for outcomes in pool.map(in_turn, groups) for outcome in outcomes]
