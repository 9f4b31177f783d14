"""Learn the thresholds that keep the agreement which --fast promises, and audit them on a sample.

A row stops at the first step whose margin reaches that step's threshold. A margin is the chosen option's
log-probability minus that of the likeliest other option.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from recam.core.formats import Audit, FastDocument, FastStatus, Thresholds
from recam.core.metrics import accuracy_of
from recam.core.significance import ALPHA, binomial_at_most

# The short step reads the start of a passage. The int8 step reads what the exact pass reads.
SHORT, INT8 = "short", "int8"
SHORT_TOKENS = 64
_INT8_COST = 0.5  # of a token, as a share of its cost in the usual precision
# The possible thresholds, from strict to loose. They are fixed before any row is seen.
_MARGINS = tuple(round(16 * 0.9**nth, 3) for nth in range(48))
_LEAST_INT8_MARGIN = 0.35  # rounding to int8 seldom overturns more
# Sample sizes are multiples of the fewest rows that could show the promise, which are 99 for 97%.
_LEARNING_MULTIPLES, _AUDIT_MULTIPLES = (3, 20), (1, 10)
_ROWS_PER_SAMPLE_ROW = 3  # at least, since a sample row is read by every step
_USABLE_SHARE = 0.5  # of a sample's rows must give a trial; the others were rejected or lost
_LEARNING_SHARE, AUDIT_SHARE = 0.1, 0.01


class Reading(NamedTuple):
    """A `Reading` is the result of one step of --fast on one row."""

    margin: float
    agrees: bool  # with the exact pass
    work: int


class Climb(NamedTuple):
    """A `Climb` is the result of taking one row through the steps of --fast, under given thresholds."""

    agrees: bool
    work: int  # in tokens times layers
    cost: float  # the work, with a discount for what ran in int8


class Trial(NamedTuple):
    """A `Trial` holds the results of every step of --fast, and of the exact pass, on one sampled row.

    If it has the int8 step, its short step ran in int8 too.
    """

    readings: Mapping[str, Reading]  # by step, in the order of climbing
    exact_work: int

    def climbed(self, thresholds: Thresholds) -> Climb:
        """Simulate --fast on one sampled row with these confidence thresholds, from its recorded passes.

        Return whether the answer would agree with that of the exact pass, and the work and cost that it would take.
        """
        work = 0
        price = _INT8_COST if INT8 in self.readings else 1
        for step, reading in self.readings.items():
            if step in thresholds:
                work += reading.work
                if reading.margin >= thresholds[step]:
                    return Climb(reading.agrees, work, price * work)
        return Climb(True, work + self.exact_work, price * work + self.exact_work)

    @property
    def work(self) -> int:
        return self.exact_work + sum(reading.work for reading in self.readings.values())


# A sampler takes sample sizes. For each it returns the trials of that many random rows, which no earlier sample had.
Sampler = Callable[[Sequence[int]], Sequence[Sequence[Trial]]]


def fewest_rows(agreement: float) -> int:
    """Return the fewest sampled rows that can show, at 95% confidence, that --fast keeps the share `agreement`.

    That is the share of its answers that equal the exact pass's. So small a sample shows it only if all its rows agree.
    """
    return math.ceil(math.log(ALPHA) / math.log(agreement))


def fewest_corpus_rows(agreement: float) -> int:
    """Return the fewest rows that a corpus needs for --fast to learn its confidence thresholds from it."""
    return _ROWS_PER_SAMPLE_ROW * _LEARNING_MULTIPLES[0] * fewest_rows(agreement)


def most_learning_rows(agreement: float) -> int:
    return _LEARNING_MULTIPLES[1] * fewest_rows(agreement)


def learning_rows(rows: int, agreement: float) -> int:
    """Return how many of a corpus's rows --fast samples to learn its confidence thresholds.

    Return 0 if the corpus has too few rows for that to pay.
    """
    return _sample_size(rows, _LEARNING_SHARE, _LEARNING_MULTIPLES, agreement)


def learn_thresholds(trials: Sequence[Trial], agreement: float) -> Thresholds:
    """Choose the cheapest confidence thresholds at which --fast may answer from a cheap pass, and return them.

    At 95% confidence, the share `agreement` of its answers must equal the exact pass's. The thresholds are empty if
    none saves work. This is Learn-then-Test (Angelopoulos et al., 2021). Candidates are tested in a fixed order until
    one fails, so the confidence holds for all that passed together, and any of those may be chosen.
    """
    best: Thresholds = {}
    least_cost: float = sum(trial.exact_work for trial in trials)
    for thresholds in _candidates(with_int8=any(INT8 in trial.readings for trial in trials)):
        climbs = [trial.climbed(thresholds) for trial in trials]
        disagreements = sum(not climb.agrees for climb in climbs)
        if binomial_at_most(disagreements, len(trials), 1 - agreement) > ALPHA:
            break
        if (cost := sum(climb.cost for climb in climbs)) < least_cost:
            best, least_cost = thresholds, cost
    return best


def audit(trials: Sequence[Trial], thresholds: Thresholds) -> Audit:
    """Measure how often --fast with `thresholds` gives the exact pass's answer, and what share of work it takes.

    `trials` holds one or more sampled rows that the thresholds were not learnt from.
    """
    climbs = [trial.climbed(thresholds) for trial in trials]
    agreed = sum(climb.agrees for climb in climbs)
    exact_work = max(1, sum(trial.exact_work for trial in trials))
    share = accuracy_of(agreed, len(trials))
    return Audit(
        rows=len(trials),
        agreed=agreed,
        agreement=share["accuracy"],
        ci95=share["ci95"],
        work=round(sum(climb.work for climb in climbs) / exact_work, 4),
        cost=round(sum(climb.cost for climb in climbs) / exact_work, 4),
    )


def is_refuted(found: Audit, agreement: float) -> bool:
    """Return whether a sample shows, at 95% confidence, that --fast matches the exact answers too seldom.

    `agreement` is the share of matching answers that was promised.
    """
    return binomial_at_most(found.agreed, found.rows, agreement) <= ALPHA


def plan_run(agreement: float, rows: int, earlier: FastDocument | None, sample: Sampler) -> FastDocument:
    """Decide from sampled rows which confidence thresholds a run with --fast uses, and return that plan.

    It keeps the earlier thresholds, learns new ones, or falls back to the exact pass. Thresholds are used only after an
    audit on these rows, so a row is never scored under a promise of agreement that is refuted.
    """
    to_learn = learning_rows(rows, agreement)
    to_audit = _sample_size(rows, AUDIT_SHARE, _AUDIT_MULTIPLES, agreement)
    sampled: list[Trial] = []
    refuted: Audit | None = None

    def plan(status: FastStatus, thresholds: Thresholds, learnt_on: int, found: Audit | None = None) -> FastDocument:
        """Build the record of which thresholds a run with --fast uses, with their audit and the expected work.

        The work is a share of the exact pass's, and includes that of the rows sampled so far.
        """
        exact_work = rows * sum(trial.exact_work for trial in sampled) / max(1, len(sampled))
        sampling = sum(trial.work for trial in sampled) / max(1, exact_work)
        return FastDocument(
            promised=agreement,
            status=status,
            thresholds=thresholds,
            learnt_on=learnt_on,
            rows=rows,
            sampled=len(sampled),
            audit=found,
            refuted=refuted,
            work=round((found.work if found else 1) + sampling, 4),
        )

    def plan_exact_run(status: FastStatus) -> FastDocument:
        # The earlier thresholds stay for the next run to audit, since this run's rows may be an exception.
        return plan(status, earlier.thresholds, earlier.learnt_on) if earlier else plan(status, {}, 0)

    # Learning again is worth its cost if the sample can be twice as large, since that allows looser thresholds.
    if earlier and earlier.thresholds and to_audit and to_learn < 2 * earlier.learnt_on:
        [trials] = sample([to_audit])
        sampled += trials
        if len(trials) < _USABLE_SHARE * to_audit:
            return plan_exact_run("too_few_rows")
        if not is_refuted(found := audit(trials, earlier.thresholds), agreement):
            return plan("kept", earlier.thresholds, earlier.learnt_on, found)
        refuted = found
    if not to_learn:
        return plan_exact_run("too_few_rows")

    learning, trials = sample([to_learn, to_audit])
    sampled += [*learning, *trials]
    if len(learning) < _USABLE_SHARE * to_learn or len(trials) < _USABLE_SHARE * to_audit:
        return plan_exact_run("too_few_rows")
    if not (thresholds := learn_thresholds(learning, agreement)):
        return plan_exact_run("no_saving")
    if is_refuted(found := audit(trials, thresholds), agreement):
        refuted = found
        return plan_exact_run("no_saving")
    return plan("learnt", thresholds, len(learning), found)


def _sample_size(rows: int, share: float, multiples: tuple[int, int], agreement: float) -> int:
    """Return the size of a sample: `share` of the rows, but between two multiples of `fewest_rows`.

    Return 0 if even the smallest sample would cost more than it can save.
    """
    least, most = (multiple * fewest_rows(agreement) for multiple in multiples)
    return min(max(round(share * rows), least), most) if rows >= _ROWS_PER_SAMPLE_ROW * least else 0


def _candidates(with_int8: bool) -> Iterator[Thresholds]:
    """Yield the candidate confidence thresholds for the cheap passes of --fast, from strict to loose.

    Those of the int8 pass come first, since it saves work even where the pass over a shortened passage cannot.
    """
    int8: Thresholds = {}
    if with_int8:
        yield from ({INT8: margin} for margin in _MARGINS if margin > _LEAST_INT8_MARGIN)
        int8 = {INT8: _LEAST_INT8_MARGIN}
        yield int8
    yield from ({SHORT: margin, **int8} for margin in _MARGINS)
