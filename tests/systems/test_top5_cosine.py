import os
import sys
from unittest import mock

import pytest

from recam.core.errors import UsageError
from recam.core.formats import Recipe
from recam.core.records import GAP, Question
from recam.models.inputs import Output
from tests.helpers import load_stage


def answer(stage, options, top_words, scores=None):
    [encoding], processor = stage.read([Question("", f"It is {GAP}.", options)]), stage.processor
    processor.option_scores = lambda *_: scores or [0.0] * len(options)
    words = dict(enumerate(top_words, start=100))  # past the special tokens
    with mock.patch.object(processor.tokenizer, "word", words.__getitem__):
        answer = processor.answer(encoding, [Output([], [list(words)])])
    return None if answer.prediction is None else options[answer.prediction], answer.decided_by


@pytest.mark.skipif("RECAM_VECTORS" not in os.environ, reason="RECAM_VECTORS does not name en_core_web_md")
def test_real_vectors_find_the_option_nearest_to_any_of_the_five_words(roberta):
    stage, top_words = load_stage("top5-cosine", roberta, vectors=os.environ["RECAM_VECTORS"]), ("of", "huge", "<s>")
    assert answer(stage, ("legal", "enormous", "annual"), top_words, [0, -5, 0]) == ("enormous", "cosine")
    assert answer(stage, ("enormous", "Huge"), top_words) == ("Huge", "top5")


def test_between_words_without_vectors_the_masked_lm_decides(roberta, vectors):
    stage = load_stage("top5-cosine", roberta, vectors=str(vectors))
    assert answer(stage, ("qqq", "zzz", "xxx"), ("ferry",), [-2, -1, -3]) == ("zzz", "cosine")


def test_training_needs_no_spacy_and_scoring_says_how_to_get_it(roberta, monkeypatch):
    monkeypatch.setitem(sys.modules, "spacy", None)
    assert answer(load_stage("top5-cosine", roberta, recipe=Recipe()), ("red", "blue"), ("ferry",)) == (None, None)
    with pytest.raises(UsageError, match="pip install spacy"):
        answer(load_stage("top5-cosine", roberta), ("red", "blue"), ("ferry",))
