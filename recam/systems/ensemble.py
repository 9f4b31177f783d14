"""`ensemble` combines other systems' probabilities with learnt weights. With one member, that calibrates it."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import nn
from torch.nn import functional

from recam.core.formats import Blend, Ensemble, SystemSpec
from recam.core.ladder import Step, climb
from recam.core.records import Answer, Outcome, Question, Rejection
from recam.core.text import as_seen
from recam.systems import ENSEMBLE
from recam.systems.probabilities import among_options, floored_log, likeliest

# Where each weight is expected to lie, and how far from there. That keeps few rows from giving extreme ones.
_MEMBER_SPREAD = 1.0
_IN_PASSAGE_MEAN, _IN_PASSAGE_SPREAD = 0.0, 3.0
_RARITY_MEAN, _RARITY_SPREAD = 0.5, 0.15  # a masked LM favours common words, more than a summary's writer does
_RAREST_ZIPF = 2  # once in ten million words

Ask = Callable[[SystemSpec, Sequence[Question]], list[Outcome]]
_Asked = tuple[Question, Outcome]  # a question with the first member's outcome


def answer_together(ensemble: Ensemble, questions: Sequence[Question], ask: Ask) -> list[Outcome]:
    """Answer questions with an ensemble's first member, and blend in the later members where the first is unsure.

    If any member that is asked rejects a question, that rejection is the outcome.
    """
    first, *later = ensemble.members

    def alone(rows: list[_Asked]) -> list[Outcome]:
        return [
            blended(ensemble.first_alone, question, [outcome], outcome.decided_by or first.name)
            if isinstance(outcome, Answer)
            else outcome
            for question, outcome in rows
        ]

    def is_sure(_row: _Asked, outcome: Outcome) -> bool:
        if isinstance(outcome, Rejection):
            return True
        # A threshold of 1 always asks the later members, even where a confidence has rounded to 1.
        asks_later = ensemble.ask_below == 1 or outcome.confidence < ensemble.ask_below
        return not asks_later

    def together(rows: list[_Asked]) -> list[Outcome]:
        by_member = [ask(member, [question for question, _ in rows]) for member in later]
        return [
            _blend_or_rejection(ensemble.together, question, outcome, others)
            for (question, outcome), *others in zip(rows, *by_member, strict=True)
        ]

    asked = list(zip(questions, ask(first, questions), strict=True))
    return climb(asked, Step(alone, is_sure), Step(together)) if later else alone(asked)


def _blend_or_rejection(blend: Blend, question: Question, first: Outcome, later: Sequence[Outcome]) -> Outcome:
    """Combine all ensemble members' answers to a question into one, or return the first rejection among them.

    The combined answer's `work` counts only the computation of the members after the first.
    """
    answers = []
    for outcome in (first, *later):
        if isinstance(outcome, Rejection):
            return outcome
        answers.append(outcome)
    return replace(blended(blend, question, answers, ENSEMBLE), work=sum(answer.work for answer in answers[1:]))


def blended(blend: Blend, question: Question, answers: Sequence[Answer], decided_by: str) -> Answer:
    """Combine the answers of an ensemble's members to a question into one, by a weighted sum for each option.

    The sum covers each member's log-probability, whether the passage holds the option, and the option's rarity. A
    softmax turns the sums into probabilities.
    """
    weights = (*blend.weights, blend.in_passage, blend.rarity)
    scores = [
        sum(weight * value for weight, value in zip(weights, evidence, strict=True))
        for evidence in _evidence(question, answers, bool(blend.in_passage), bool(blend.rarity))
    ]
    probabilities = among_options(scores)
    return replace(
        answers[0],
        prediction=likeliest(probabilities),
        probabilities=probabilities,
        decided_by=decided_by,
        truncated=any(answer.truncated for answer in answers),
        summary=next((answer.summary for answer in answers if answer.summary is not None), None),
        top_words=next((answer.top_words for answer in answers if answer.top_words), ()),
    )


def learn_blend(
    questions: Sequence[Question],
    by_member: Sequence[Sequence[Answer]],
    in_passage: bool,
    rarity: bool = False,
    temperature: float = 1,
) -> Blend:
    """Fit an ensemble's weights so that the labels are likeliest, and return them divided by `temperature`.

    The loss is convex, so the weights are unique.
    """
    rows = [
        torch.tensor(_evidence(question, answers, in_passage, rarity), dtype=torch.float64)
        for question, *answers in zip(questions, *by_member, strict=True)
    ]
    evidence = nn.utils.rnn.pad_sequence(rows, batch_first=True)  # [rows, options, members + 2]
    absent = torch.arange(evidence.shape[1]) >= torch.tensor([len(row) for row in rows])[:, None]
    labels, members = torch.tensor([question.label for question in questions]), len(by_member)
    neutral = evidence.new_tensor([1 / members] * members + [_IN_PASSAGE_MEAN, _RARITY_MEAN if rarity else 0.0])
    spread = evidence.new_tensor([_MEMBER_SPREAD] * members + [_IN_PASSAGE_SPREAD, _RARITY_SPREAD])
    weights = neutral.clone().requires_grad_()
    optimizer = torch.optim.LBFGS([weights], max_iter=200, line_search_fn="strong_wolfe")

    def loss() -> torch.Tensor:
        optimizer.zero_grad()
        scores = (evidence @ weights).masked_fill(absent, -torch.inf)
        total = (
            functional.cross_entropy(scores, labels, reduction="sum")
            + ((weights - neutral) / spread).square().sum() / 2
        )
        total.backward()
        return total

    optimizer.step(loss)
    *member_weights, passage_weight, rarity_weight = (round(weight / temperature, 4) for weight in weights.tolist())
    return Blend(weights=tuple(member_weights), in_passage=passage_weight, rarity=rarity_weight)


def _evidence(
    question: Question, answers: Sequence[Answer], with_passage: bool, with_rarity: bool
) -> list[list[float]]:
    """Return each option's features: each member's log-probability, whether the passage holds it, and its rarity."""
    passage = _words(question.passage) if with_passage else ""
    return [
        [
            *(floored_log(answer.probabilities[index]) for answer in answers),
            float(_words(option) in passage),
            _rarity(option) if with_rarity else 0,
        ]
        for index, option in enumerate(question.options)
    ]


def _rarity(option: str) -> float:
    """Return how rare an option is: minus the logarithm of its frequency in English, up to a constant."""
    from wordfreq import zipf_frequency  # slow to import, and most ensembles do without

    return -math.log(10) * zipf_frequency(as_seen(option), "en", minimum=_RAREST_ZIPF)


def _words(text: str) -> str:
    """Return a text's words in lower case with a space round each, so that `in` matches whole words only."""
    return " ".join(["", *re.findall(r"\w+|\S", as_seen(text).casefold()), ""])
