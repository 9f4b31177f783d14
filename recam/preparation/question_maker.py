"""This module makes cloze questions from passages.

The gap is an abstract word, and the wrong options suit the question alone.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import islice
from random import Random

from torch import Tensor
from torch.nn import functional
from wordfreq import zipf_frequency

from recam.core.records import GAP, Passage, Question, Rejection
from recam.models.inputs import Input, Output
from recam.models.tokenize.filled import FilledQuestion
from recam.preparation.sentences import (
    inflection,
    is_content_word,
    possible_gaps,
    sentence_and_rest,
    stem,
    stems,
    why_no_gap,
)
from recam.systems.pipeline import Pipeline

WRONG_OPTIONS = 4
_CANDIDATES = 2000
_PASSAGE_TOKENS = 256  # a summary is mostly of the start
_RULED_OUT = -10.0  # a word's log-probability, given the passage
_RIVALS = 3  # the likeliest words given the passage, which may fit as well as the right one
_COMMON_ZIPF = 4  # once in 100,000 words; among rarer ones, few suit the sentence
_STEM_LETTERS = 4
_SYNONYM_COSINE = 0.2  # between two words' embeddings
# The line between these two groups' embeddings tells how abstract a word is.
_ABSTRACT = """idea reason purpose effect quality chance doubt truth risk value ability hope lack role nature progress
    decision failure concern benefit influence consider improve involve allow achieve avoid depend suggest affected
    recognised significant possible serious effective unusual likely essential"""
_CONCRETE = """table horse apple truck shirt river knife window bread finger garden bottle woman doctor bridge kitchen
    train stone street building player walked eaten kicked washed painted drove wooden yellow frozen"""


@dataclass(frozen=True)
class _Gap:
    """A `_Gap` is a word that was taken out of a sentence, in a question that still lacks its wrong options."""

    question: Question  # with the right word as its only option
    token: int
    masked: FilledQuestion
    taken: frozenset[str]  # the stems of the passage and the question


class QuestionMaker:
    """A `QuestionMaker` makes cloze questions from passages, with a masked language model.

    The question is the passage's summary, or else its first sentence, which is then taken out of it. The model
    proposes wrong options from the question alone, and keeps those that the passage rules out. No option occurs in
    the passage, so that looking one up there tells nothing.
    """

    def __init__(self, stage: Pipeline, per_passage: int, seed: int) -> None:
        self._runner, self._processor, self._per_passage, self._seed = stage.runner, stage.processor, per_passage, seed
        self._tokenizer = stage.model.tokenizer
        table = stage.model.embeddings.weight.detach().float().cpu()
        self._directions = functional.normalize(table - table.mean(0), dim=1)
        abstract, concrete = (self._centre(words.split()) for words in (_ABSTRACT, _CONCRETE))
        self._is_abstract = ((self._directions - (abstract + concrete) / 2) @ (abstract - concrete) > 0).tolist()
        self._option_word = cache(self._word_if_usable)

    def make(self, passages: Sequence[Passage]) -> list[Question | Rejection]:
        """Generate fill-in-the-gap questions from passages with a masked language model, and return them in order.

        A passage that gives no question gives a rejection that says why.
        """
        by_passage = [self._gaps(passage) for passage in passages]
        all_gaps = [gap for gaps in by_passage for gap in gaps]
        proposed = self._runner.scores([self._processor.cloze.encode(gap.masked) for gap in all_gaps], _CANDIDATES)
        inputs = [self._with_passage(gap, output.top[0]) for gap, output in zip(all_gaps, proposed, strict=True)]
        questions = map(self._with_options, all_gaps, inputs, self._runner.scores(inputs, _RIVALS))
        made: list[Question | Rejection] = []
        for passage, gaps in zip(passages, by_passage, strict=True):
            reason = "the model has too few wrong options for it" if gaps else why_no_gap(passage)
            complete = [question for question in islice(questions, len(gaps)) if question]
            made += complete or [passage.rejected(reason)]
        return made

    def _centre(self, words: Sequence[str]) -> Tensor:
        """Return the mean of the words' normalized embeddings."""
        return self._directions[[int(ids[0]) for ids in self._tokenizer.ids([f" {word}" for word in words])]].mean(0)

    def _gaps(self, passage: Passage) -> list[_Gap]:
        """Choose up to `per_passage` words to blank out of a passage's summary or first sentence.

        Return an unfinished question for each, which still lacks its wrong options. The seed decides the order in which
        words are tried.
        """
        sentence, rest = sentence_and_rest(passage)
        words = possible_gaps(sentence, rest)
        Random(f"{self._seed} {sentence}").shuffle(words)
        gaps: list[_Gap] = []
        for match in words:
            text = sentence[: match.start()] + GAP + sentence[match.end() :]
            name = f"generated-{passage.id}-{len(gaps)}"
            question = Question(rest, text, (match[0],), 0, passage.subtask, passage.source, passage.row, name)
            [options] = self._processor.fill([question])
            if not options:
                break
            [filled] = options
            if self._tokenizer.unknown_id in filled.gap:
                continue
            if self._processor.refusal([filled]):
                break
            if len(filled.gap) == 1 and self._option_word(filled.gap[0]):
                masked = filled.with_gap([self._tokenizer.mask_id])
                gaps.append(_Gap(question, filled.gap[0], masked, frozenset(stems(f"{sentence} {rest}"))))
            if len(gaps) == self._per_passage:
                break
        return gaps

    def _word_if_usable(self, token: int) -> str:
        """Return a token's word if it may be an option, and else an empty string.

        Right and wrong options alike are abstract, common and one token long, so that none of that gives the answer
        away.
        """
        word = self._tokenizer.word(token)
        is_usable = self._is_abstract[token] and is_content_word(word) and zipf_frequency(word, "en") >= _COMMON_ZIPF
        return word if is_usable and self._tokenizer.ids([f" {word}"])[0].tolist() == [token] else ""

    def _with_passage(self, gap: _Gap, proposed: list[int]) -> Input:
        """Build the model input that scores candidate wrong options for a masked word, given the passage.

        The candidates are the `proposed` tokens that are usable as options, have the right word's grammatical ending,
        and do not occur in the text.
        """
        cloze, ending = self._processor.cloze, inflection(gap.question.options[0])
        words = ((token, word) for token in proposed if (word := self._option_word(token)))
        picks = [(0, token) for token, word in words if inflection(word) == ending and stem(word) not in gap.taken]
        [passage] = cloze.context_ids([gap.question.passage])
        return cloze.encode(gap.masked, passage[: min(_PASSAGE_TOKENS, cloze.room([gap.masked]))], picks)

    def _with_options(self, gap: _Gap, model_input: Input, output: Output) -> Question | None:
        """Complete a generated question with wrong options that the model rules out, and return it with them shuffled.

        Near synonyms of the words that fit are passed over. Return None if too few words qualify.
        """
        fitting = self._directions[[gap.token, *output.top[0]]]
        [right] = gap.question.options
        options = [right]
        for (_, token), score in zip(model_input.picks, output.scores, strict=True):
            word = self._option_word(token)
            is_wrong = score < _RULED_OUT and (fitting @ self._directions[token]).max() < _SYNONYM_COSINE
            if is_wrong and all(word[:_STEM_LETTERS] != other[:_STEM_LETTERS] for other in options):
                options.append(word)
            if len(options) > WRONG_OPTIONS:
                Random(f"{self._seed} {gap.question.text}").shuffle(options)
                return replace(gap.question, options=tuple(options), label=options.index(right))
        return None
