"""Finding the row that kills its process. A dead worker can tell nothing, so each says beforehand what it is doing."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import ray

from recam.errors import RecamError, first_line
from recam.records import Answer, Question, Rejection

# One crash proves nothing, since a lost node looks the same. This holds for a slice, and then for a row by itself.
CRASHES = 2
_HOPELESS = 24  # lone attempts with no answer among them: then the fault is not in the rows

Outcome = Answer | Rejection
Attempt = tuple[str, int | None]  # a slice, and a row of it or None for all


@dataclass(frozen=True)
class News:
    crashed: frozenset[str]  # slices
    has_suspects: bool
    rows_tried_alone: int  # it stops growing when that leads nowhere
    last_error: str | None


class Witness:
    """A Ray actor beside the driver. An attempt that began and never ended has crashed."""

    def __init__(self) -> None:
        self._unended: Counter[Attempt] = Counter()
        self._errors: dict[Attempt, str] = {}
        self._outcomes: defaultdict[str, dict[int, Outcome]] = defaultdict(dict)
        self._rows_tried_alone = self._since_answer = 0

    def begin(self, attempt: Attempt) -> tuple[int, str | None]:
        """How often it has crashed before, and with what error, if it raised one."""
        self._unended[attempt] += 1
        if attempt[1] is not None:
            self._since_answer += 1
            self._rows_tried_alone += self._since_answer <= _HOPELESS
        return self._unended[attempt] - 1, self._errors.get(attempt)

    def fail(self, attempt: Attempt, error: str) -> None:
        self._errors[attempt] = error

    def end(self, attempt: Attempt, outcome: Outcome | None = None) -> None:
        name, row = attempt
        del self._unended[attempt]
        if row is None:
            self._outcomes.pop(name, None)
        elif outcome:
            self._outcomes[name][row] = outcome
        if isinstance(outcome, Answer):
            self._since_answer = 0

    def outcomes(self, name: str) -> dict[int, Outcome]:
        return self._outcomes[name]

    def news(self) -> News:
        last_error = next(reversed(self._errors.values()), None)
        crashed = frozenset(name for name, _ in self._unended)
        has_suspects = any(count >= CRASHES for count in self._unended.values())
        return News(crashed, has_suspects, self._rows_tried_alone, last_error)


def answer_witnessed(
    witness: Any,
    names: Sequence[str],
    questions: Sequence[Question],
    answer: Callable[[Sequence[Question]], list[Outcome]],
    prove_health: Callable[[], None],
) -> list[Outcome]:
    """The slices' rows at once, or row by row for a lone slice that has been crashing.

    A crash counts against all the slices. `prove_health` must crash if any row would.
    """
    attempts: list[Attempt] = [(name, None) for name in names]
    with _attempting(witness, attempts) as [(crashes, _), *others]:
        if others or crashes < CRASHES:
            outcomes = answer(questions)
        else:
            prove_health()
            known = ray.get(witness.outcomes.remote(names[0]))
            outcomes = [known.get(one.row) or _answer_alone(witness, names[0], one, answer) for one in questions]
    ray.get([witness.end.remote(attempt) for attempt in attempts])
    return outcomes


def _answer_alone(
    witness: Any, name: str, question: Question, answer: Callable[[Sequence[Question]], list[Outcome]]
) -> Outcome:
    with _attempting(witness, [(name, question.row)]) as [(crashes, error)]:
        if crashes < CRASHES:
            [outcome] = answer([question])
        else:
            cause = f" ({error})" if error else ""
            outcome = question.rejected(
                f"it crashed its worker {crashes} times when scored alone{cause}; --retry-rejected tries it again"
            )
    ray.get(witness.end.remote((name, question.row), outcome))
    return outcome


@contextmanager
def _attempting(witness: Any, attempts: Sequence[Attempt]) -> Iterator[list[tuple[int, str | None]]]:
    """An unexpected error counts as a crash. The process may be spoilt, as after a CUDA fault, so the slices end."""
    earlier = ray.get([witness.begin.remote(attempt) for attempt in attempts])
    try:
        yield earlier
    except RecamError:  # no row's doing
        ray.get([witness.end.remote(attempt) for attempt in attempts])
        raise
    except BaseException as error:  # a panic in a Rust library is no Exception
        message = f"{type(error).__name__}: {first_line(error)}"
        ray.get([witness.fail.remote(attempt, message) for attempt in attempts])
        if isinstance(error, Exception):
            raise
        raise RuntimeError(message) from error
