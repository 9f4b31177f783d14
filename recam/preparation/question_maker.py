"""Cloze questions from passages: an abstract word as the gap, and the masked LM's likeliest others as wrong options."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from random import Random

from torch import Tensor
from torch.nn import functional

from recam.core.records import GAP, Passage, Question, Rejection
from recam.models.inputs import Input
from recam.preparation.sentences import is_content_word, possible_gaps, sentence_and_rest, stem, stems, why_no_gap
from recam.systems.pipeline import Pipeline

WRONG_OPTIONS = 4
_CANDIDATES = 100
_STEM_LETTERS = 4
_SYNONYM_COSINE = 0.3  # between two words' embeddings
# The line between these two groups' embeddings tells how abstract a word is.
_ABSTRACT = """idea reason purpose effect quality chance doubt truth risk value ability hope lack role nature progress
    decision failure concern benefit influence consider improve involve allow achieve avoid depend suggest affected
    recognised significant possible serious effective unusual likely essential"""
_CONCRETE = """table horse apple truck shirt river knife window bread finger garden bottle woman doctor bridge kitchen
    train stone street building player walked eaten kicked washed painted drove wooden yellow frozen"""


@dataclass(frozen=True)
class _Gap:
    question: Question  # with the right word as its only option
    token: int
    masked: Input
    taken: frozenset[str]  # the stems of the passage and the question


class QuestionMaker:
    """The question is the passage's summary, or else its first sentence, which is then taken out of it.

    No option occurs in the passage, so that looking one up there tells nothing.
    """

    def __init__(self, stage: Pipeline, per_passage: int, seed: int) -> None:
        """`stage` is a masked LM that reads no context. So its words suit the question, and the passage must decide."""
        self._runner, self._processor, self._per_passage, self._seed = stage.runner, stage.processor, per_passage, seed
        self._tokenizer = stage.model.tokenizer
        table = stage.model.embeddings.weight.detach().float().cpu()
        self._directions = functional.normalize(table - table.mean(0), dim=1)
        abstract, concrete = (self._centre(words.split()) for words in (_ABSTRACT, _CONCRETE))
        self._is_abstract = ((self._directions - (abstract + concrete) / 2) @ (abstract - concrete) > 0).tolist()

    def make(self, passages: Sequence[Passage]) -> list[Question | Rejection]:
        """In order: each passage's questions, or the reason why it gives none."""
        by_passage = [self._gaps(passage) for passage in passages]
        outputs = iter(self._runner.scores([gap.masked for gaps in by_passage for gap in gaps], _CANDIDATES))
        made: list[Question | Rejection] = []
        for passage, gaps in zip(passages, by_passage, strict=True):
            completed = (self._with_options(gap, next(outputs).top[0]) for gap in gaps)
            reason = "the model has too few wrong options for it" if gaps else why_no_gap(passage)
            made += [question for question in completed if question] or [passage.rejected(reason)]
        return made

    def _centre(self, words: Sequence[str]) -> Tensor:
        return self._directions[[int(ids[0]) for ids in self._tokenizer.ids([f" {word}" for word in words])]].mean(0)

    def _gaps(self, passage: Passage) -> list[_Gap]:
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
            # One token, as the wrong options are, or its length would give it away.
            if len(filled.gap) == 1 and self._is_abstract[filled.gap[0]]:
                masked = self._processor.cloze.encode(filled.with_gap([self._tokenizer.mask_id]))
                gaps.append(_Gap(question, filled.gap[0], masked, frozenset(stems(f"{sentence} {rest}"))))
            if len(gaps) == self._per_passage:
                break
        return gaps

    def _with_options(self, gap: _Gap, candidates: list[int]) -> Question | None:
        [right] = options = list(gap.question.options)
        for word in self._wrong_words(gap, candidates):
            if all(word[:_STEM_LETTERS] != other[:_STEM_LETTERS] for other in options):
                options.append(word)
            if len(options) > WRONG_OPTIONS:
                Random(f"{self._seed} {gap.question.text}").shuffle(options)
                return replace(gap.question, options=tuple(options), label=options.index(right))
        return None

    def _wrong_words(self, gap: _Gap, candidates: list[int]) -> Iterator[str]:
        nearness = (self._directions[candidates] @ self._directions[gap.token]).tolist()
        for token, cosine in zip(candidates, nearness, strict=True):
            word = self._tokenizer.word(token)
            is_word = is_content_word(word) and self._tokenizer.ids([f" {word}"])[0].tolist() == [token]
            if is_word and stem(word) not in gap.taken and cosine < _SYNONYM_COSINE:
                yield word
