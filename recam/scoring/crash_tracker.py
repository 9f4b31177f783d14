"""The crash tracker finds what kills workers. A dead one can tell nothing, so each says beforehand what it does."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import ray

from recam.core.errors import RecamError, first_line
from recam.core.records import Answer, Outcome, Question, by_row

# One crash proves nothing, since a lost node looks the same. This holds for a slice, and then for a row by itself.
CRASHES = 2
_HOPELESS = 24  # lone attempts with no answer among them: then the fault is not in the rows


class Attempt(NamedTuple):
    task: str  # its name, which for a slice is its destination
    step: str  # such as reading, writing, or the scoring of a part of a slice
    row: int | None = None  # None: all


@dataclass(frozen=True)
class CrashReport:
    crashed: frozenset[str]  # the tasks' names
    has_suspects: bool
    rows_tried_alone: int  # it stops growing when that leads nowhere
    last_error: str | None


class CrashTracker:
    """This Ray actor beside the driver counts crashes: an attempt that began and never ended has crashed."""

    def __init__(self) -> None:
        self._unended: Counter[Attempt] = Counter()
        self._errors: dict[Attempt, str] = {}
        self._outcomes: defaultdict[Attempt, dict[int, list[Outcome]]] = defaultdict(dict)
        self._rows_tried_alone = self._since_answer = 0

    def begin(self, attempts: Sequence[Attempt]) -> tuple[int, str | None]:
        """Record that a worker is starting these pieces of work, which count as crashed unless their end is reported.

        It returns how often the first of them has crashed before, and its last error.
        """
        self._unended.update(attempts)
        if attempts[0].row is not None:
            self._since_answer += 1
            if self._since_answer <= _HOPELESS:
                self._rows_tried_alone += 1
        return self._unended[attempts[0]] - 1, self._errors.get(attempts[0])

    def fail(self, attempts: Sequence[Attempt], error: str) -> None:
        self._errors.update(dict.fromkeys(attempts, error))

    def end(self, attempts: Sequence[Attempt], outcomes: Sequence[Outcome] = ()) -> None:
        """Record that a worker finished these pieces of work without crashing, and clear their counts of crashes.

        Work on a single row comes with an outcome for each of its gaps, which is kept for a retry of the rows around
        it.
        """
        for attempt in attempts:
            del self._unended[attempt]
            if attempt.row is None:
                self._outcomes.pop(attempt, None)
            elif outcomes:
                self._outcomes[attempt._replace(row=None)][attempt.row] = list(outcomes)
        if any(isinstance(outcome, Answer) for outcome in outcomes):
            self._since_answer = 0

    def outcomes(self, attempt: Attempt) -> dict[int, list[Outcome]]:
        return self._outcomes[attempt]

    def report(self) -> CrashReport:
        last_error = next(reversed(self._errors.values()), None)
        crashed = frozenset(attempt.task for attempt in self._unended)
        has_suspects = any(count >= CRASHES for count in self._unended.values())
        return CrashReport(crashed, has_suspects, self._rows_tried_alone, last_error)


@contextmanager
def tracked(tracker: Any, attempts: Sequence[Attempt]) -> Iterator[bool]:
    """Report the block's start and end to the actor that counts worker crashes, for work that cannot be divided.

    It yields True if this work, tried alone, keeps killing workers.
    """
    with _attempting(tracker, attempts) as (crashes, _):
        yield len(attempts) == 1 and crashes > CRASHES
    ray.get(tracker.end.remote(attempts))


def answer_tracked(
    tracker: Any,
    attempts: Sequence[Attempt],
    questions: Sequence[Question],
    answer: Callable[[Sequence[Question]], list[Outcome]],
    prove_health: Callable[[], None],
) -> list[Outcome]:
    """Answer the questions in some slices of input files while worker crashes are counted, and return the outcomes.

    They are answered at once, or row by row if they are of a lone slice that has been crashing. A crash counts against
    all the slices. `prove_health` must crash if any row would.
    """
    with _attempting(tracker, attempts) as (crashes, _):
        if len(attempts) > 1 or crashes < CRASHES:
            outcomes = answer(questions)
        else:
            prove_health()
            known = ray.get(tracker.outcomes.remote(attempts[0]))
            outcomes = []
            for gaps in by_row(questions):
                outcomes += known.get(gaps[0].row) or _answer_alone(tracker, attempts[0], gaps, answer)
    ray.get(tracker.end.remote(attempts))
    return outcomes


def _answer_alone(
    tracker: Any, whole: Attempt, gaps: Sequence[Question], answer: Callable[[Sequence[Question]], list[Outcome]]
) -> list[Outcome]:
    attempts = [whole._replace(row=gaps[0].row)]
    with _attempting(tracker, attempts) as (crashes, error):
        if crashes < CRASHES:
            outcomes = answer(gaps)
        else:
            cause = f" ({error})" if error else ""
            reason = f"it crashed its worker {crashes} times when scored alone{cause}; --retry-rejected tries it again"
            outcomes = [gap.rejected(reason) for gap in gaps]
    ray.get(tracker.end.remote(attempts, outcomes))
    return outcomes


@contextmanager
def _attempting(tracker: Any, attempts: Sequence[Attempt]) -> Iterator[tuple[int, str | None]]:
    """Tell the actor that counts worker crashes that some work begins, and yield its earlier crashes and last error.

    An unexpected error in the block counts as a crash, since the process may be spoilt, as after a CUDA fault.
    """
    earlier = ray.get(tracker.begin.remote(attempts))
    try:
        yield earlier
    except RecamError:  # no row's doing
        ray.get(tracker.end.remote(attempts))
        raise
    except BaseException as error:  # a panic in a Rust library is no Exception
        message = f"{type(error).__name__}: {first_line(error)}"
        ray.get(tracker.fail.remote(attempts, message))
        if isinstance(error, Exception):
            raise
        raise RuntimeError(message) from error
