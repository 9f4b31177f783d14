"""Test the promise of --fast, on made-up margins whose true agreement is known."""

import math
from random import Random

import pytest

from recam.core.agreement import (
    INT8,
    SHORT,
    Reading,
    Trial,
    audit,
    fewest_rows,
    learn_thresholds,
    plan_run,
)
from recam.core.ladder import Step, climb
from recam.core.records import Answer
from recam.core.significance import binomial_at_most


def corpus(noise, seed=0, with_int8=True):
    """Return a sampler of trials whose steps see the exact pass's margin through noise."""
    random = Random(seed)

    def trial():
        exact = random.expovariate(1 / 5)
        seen = {SHORT: (exact + random.gauss(0, noise), 64)}
        if with_int8:
            seen[INT8] = exact + random.gauss(0, 0.15), 400
        return Trial({step: Reading(abs(margin), margin > 0, work) for step, (margin, work) in seen.items()}, 400)

    return lambda sizes: [[trial() for _ in range(size)] for size in sizes]


NEWS, BURIED = 2, 30


def test_the_binomial_tail_and_the_fewest_rows_are_exact():
    assert binomial_at_most(2, 10, 0.3) == pytest.approx(
        sum(math.comb(10, n) * 0.3**n * 0.7 ** (10 - n) for n in range(3))
    )
    perfect = Trial({SHORT: Reading(20, True, 1)}, 10)
    assert (
        fewest_rows(0.97) == 99
        and learn_thresholds([perfect] * 99, 0.97)
        and not learn_thresholds([perfect] * 98, 0.97)
    )


@pytest.mark.parametrize("with_int8", [True, False])
def test_the_promise_is_broken_in_at_most_one_of_twenty_samples(with_int8):
    [population] = corpus(NEWS, -1, with_int8)([20_000])
    learnt = [learn_thresholds(corpus(NEWS, seed, with_int8)([297])[0], 0.97) for seed in range(60)]
    audits = {key: audit(population, dict(key)) for key in {tuple(thresholds.items()) for thresholds in learnt}}
    found = [audits[tuple(thresholds.items())] for thresholds in learnt]
    assert sum(result.agreement < 0.97 for result in found) <= 3
    assert max(result.cost for result in found) < 0.7


def test_where_the_short_step_is_a_guess_it_is_left_out():
    assert learn_thresholds(corpus(BURIED)([500])[0], 0.97).keys() == {INT8}
    assert learn_thresholds(corpus(BURIED, with_int8=False)([500])[0], 0.97) == {}


def test_thresholds_are_kept_until_an_audit_refutes_them_or_a_larger_sample_is_at_hand():
    first = plan_run(0.97, 5000, None, corpus(NEWS))
    assert (first.status, first.learnt_on, first.sampled, first.audit.rows) == ("learnt", 500, 599, 99)
    assert first.audit.work < first.work < 1

    second = plan_run(0.97, 5000, first, corpus(NEWS, 1))
    assert (second.status, second.thresholds, second.sampled) == ("kept", first.thresholds, 99)
    larger = plan_run(0.97, 10**7, first, corpus(NEWS, 1))
    assert (larger.status, larger.learnt_on, larger.audit.rows) == ("learnt", 1980, 990)

    changed = plan_run(0.97, 5000, first, corpus(BURIED, 1))
    assert (changed.status, changed.thresholds.keys()) == ("learnt", {INT8})
    assert changed.refuted.ci95[1] < 0.97 <= changed.audit.agreement


def test_without_an_audit_that_passes_every_row_is_read_exactly():
    first = plan_run(0.97, 5000, None, corpus(NEWS))
    few = plan_run(0.97, 296, first, None)
    assert (few.status, few.audit, few.thresholds, few.work) == ("too_few_rows", None, first.thresholds, 1)
    assert plan_run(0.97, 890, None, None).status == "too_few_rows"
    assert plan_run(0.97, 5000, first, lambda sizes: corpus(NEWS)([3])).audit is None

    refuted = plan_run(0.97, 500, first, corpus(BURIED))
    assert (refuted.status, refuted.audit, refuted.thresholds) == ("too_few_rows", None, first.thresholds)
    assert plan_run(0.97, 500, refuted, corpus(NEWS, 2)).status == "kept"
    unlucky = plan_run(0.97, 5000, None, lambda sizes: corpus(NEWS)(sizes[:1]) + corpus(BURIED)(sizes[1:]))
    assert (unlucky.status, unlucky.audit, unlucky.thresholds) == ("no_saving", None, {})


def test_a_row_stops_at_the_first_sure_step_and_bears_the_work_below_it():
    def step(name, sure_from):
        return Step(
            lambda rows: [Answer(row, (), name, False, work=1) for row in rows], lambda row, _: row >= sure_from
        )

    answers = climb([1, 3, 2], step("a", 3), step("b", 2), step("c", 9))
    assert [(answer.prediction, answer.decided_by, answer.work) for answer in answers] == [
        (1, "c", 3),
        (3, "a", 1),
        (2, "b", 2),
    ]
    assert len(climb([3], step("a", 3), Step(None))) == 1
