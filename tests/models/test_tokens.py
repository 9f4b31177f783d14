"""Check that tokenizing word by word gives the tokens of the whole text."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from recam.core.records import GAP, Question
from recam.models.tokenize import word_cache
from recam.models.tokenize.cloze import Cloze
from recam.models.tokenize.tokens import PlainTokenizer
from tests.helpers import downloaded

BITS = [
    *" " * 8,
    *"\n\t\r\x1c\x00\x85\xa0\u200b\u0301\ufeff\u180e'\".,-£中😀",
    "'s",
    "the",
    "ferry",
    "12",
    "<mask>",
    "[SEP]",
]
TEXTS = st.lists(st.sampled_from(BITS) | st.characters(codec="utf-8"), max_size=14).map("".join)


@pytest.fixture(scope="module", params=["real", "prefixed", "bert"])
def tokenizers(request, bert):
    folder = bert if request.param == "bert" else downloaded("FacebookAI/roberta-base")
    stored = AutoTokenizer.from_pretrained(
        folder, **({"add_prefix_space": True} if request.param == "prefixed" else {})
    )
    by_word, whole = PlainTokenizer(stored), PlainTokenizer(stored)
    assert by_word.splits_at_spaces
    whole.splits_at_spaces, whole._tokenize = False, whole._whole
    return by_word, whole


@settings(max_examples=150)
@given(st.lists(TEXTS, max_size=4))
def test_a_text_has_the_same_tokens(tokenizers, texts):
    by_word, whole = ([ids.tolist() for ids in tokenizer.ids(texts)] for tokenizer in tokenizers)
    assert by_word == whole


@settings(max_examples=150)
@given(TEXTS, TEXTS, st.lists(TEXTS.map(str.strip).filter(bool), min_size=2, max_size=3), st.booleans())
def test_a_filled_question_has_the_same_tokens_and_gap(tokenizers, before, after, options, question_first):
    question = Question("Rain.", before + GAP + after, tuple(options))
    by_word, whole = (Cloze(tokenizer, 512, None, question_first).fill([question], True) for tokenizer in tokenizers)
    assert by_word == whole


def test_other_tokenizers_get_the_whole_text(roberta, pegasus):
    with_phrase = AutoTokenizer.from_pretrained(roberta)
    with_phrase.add_tokens(["New York"])
    assert len(PlainTokenizer(with_phrase).ids(["New York"])[0]) == 1
    assert not PlainTokenizer(AutoTokenizer.from_pretrained(pegasus)).splits_at_spaces


def test_a_word_is_tokenized_once_until_too_many_are_known(tokenizers, monkeypatch):
    asked = []
    cache = word_cache.WordCache(lambda words: asked.extend(words) or tokenizers[1].ids(words))
    cache(["the ferry the ferry", "the end"])
    cache(["the ferry end"])
    assert sorted(asked) == [" end", " ferry", " the", "the"]
    monkeypatch.setattr(word_cache, "_REMEMBERED_CHARACTERS", 20)
    assert cache(["a long ferry"])[0].tolist() == tokenizers[1].ids(["a long ferry"])[0].tolist()
    assert not cache._known


@settings(max_examples=150)
@given(st.lists(TEXTS, max_size=12).map(" ".join), st.integers(1, 12))
def test_the_start_of_a_text_has_the_whole_texts_first_tokens(tokenizers, text, most):
    by_word, whole = tokenizers
    assert by_word.ids([text], most)[0].tolist() == whole.ids([text])[0][:most].tolist()


def test_little_more_is_tokenized_than_is_read(tokenizers, monkeypatch):
    by_word, asked = tokenizers[0], []
    monkeypatch.setattr(by_word, "_tokenize", lambda texts: asked.extend(texts) or by_word._whole(texts))
    assert len(by_word.ids(["the end of the day " * 1000], 64)[0]) == 64
    assert sum(map(len, asked)) < 6 * 64
