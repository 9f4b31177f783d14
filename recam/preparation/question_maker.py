"""Cloze questions from passages, with the masked LM's likeliest other words as the wrong options."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from random import Random

from torch.nn import functional

from recam.core.records import GAP, Passage, Question, Rejection
from recam.models.inputs import Input
from recam.systems.pipeline import Pipeline

WRONG_OPTIONS = 4
_CANDIDATES = 100
_STEM_LETTERS = 4
_SYNONYM_COSINE = 0.3  # between two words' embeddings
_NO_ABBREVIATION = r"(?<!\b[A-Z])(?<!\b(?:Mr|Ms|Dr|St|No))(?<!\bMrs)(?<!\bProf)"
# From 8 to 60 words, so that a dateline alone is no question.
_LEAD = re.compile(rf"""((?:\S++\s++){{7,59}}?\S*{_NO_ABBREVIATION}[.!?]["'\u201d\u2019)]*+)\s++(?=[^\sa-z])""")
_WORD = re.compile(r"(?<![\w'\u2019@-])[a-z]{4,}(?![\w'\u2019-])")
_FUNCTION_WORDS = frozenset(
    """about above according across after again against along also although among another around because been before
    behind being below between both could does doing down during each either even ever every from have having here into
    itself just last many might more most much must near neither next once only onto other over said same says several
    should since some still such than that their them themselves then there these they this those though three through
    towards under until upon very were what when where whether which while whom whose will with within without would
    your four five seven eight nine first second third""".split()  # noqa: SIM905
)


@dataclass(frozen=True)
class _Gap:
    question: Question  # with the right word as its only option
    token: int
    masked: Input
    taken: frozenset[str]  # the words of the passage and the question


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

    def make(self, passages: Sequence[Passage]) -> list[Question | Rejection]:
        """In order: each passage's questions, or the reason why it gives none."""
        by_passage = [self._gaps(passage) for passage in passages]
        outputs = iter(self._runner.scores([gap.masked for gaps in by_passage for gap in gaps], _CANDIDATES))
        made: list[Question | Rejection] = []
        for passage, gaps in zip(passages, by_passage, strict=True):
            completed = (self._with_options(gap, next(outputs).top[0]) for gap in gaps)
            reason = "the model has too few wrong options for it" if gaps else _why_no_gap(passage)
            made += [question for question in completed if question] or [passage.rejected(reason)]
        return made

    def _gaps(self, passage: Passage) -> list[_Gap]:
        sentence, rest = _question_and_rest(passage)
        in_rest, in_sentence = set(_words(rest)), Counter(_words(sentence))
        words = [
            match
            for match in _WORD.finditer(sentence if GAP not in sentence else "")
            if match[0] not in _FUNCTION_WORDS and match[0] not in in_rest and in_sentence[match[0]] == 1
        ]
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
            if len(filled.gap) == 1:  # as the wrong options are, or its length would give it away
                masked = self._processor.cloze.encode(filled.with_gap([self._tokenizer.mask_id]))
                gaps.append(_Gap(question, filled.gap[0], masked, frozenset(in_rest.union(in_sentence))))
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
            is_word = _WORD.fullmatch(word) and self._tokenizer.ids([f" {word}"])[0].tolist() == [token]
            if is_word and word not in _FUNCTION_WORDS and word not in gap.taken and cosine < _SYNONYM_COSINE:
                yield word


def _question_and_rest(passage: Passage) -> tuple[str, str]:
    """Without a summary the two add up to the passage, which is how training tells a row that came from --dev."""
    if passage.summary:
        return passage.summary, passage.text
    lead = _LEAD.match(passage.text)
    return (lead[1], passage.text[lead.end() :]) if lead else ("", "")


def _why_no_gap(passage: Passage) -> str:
    if not _question_and_rest(passage)[0]:
        return "it has no summary, and no first sentence of up to 60 words with more text after it"
    return f"its {'summary' if passage.summary else 'first sentence'} is too long or has no word that suits a gap"


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", text.casefold())
