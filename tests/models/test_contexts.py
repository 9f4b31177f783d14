import pytest

from recam.core.records import GAP, Question, Summary
from tests.helpers import load_stage

PASSAGES = ["a b", "c d e f g h i j k l m n", ""]
QUESTIONS = [Question(passage, GAP, ("red", "blue")) for passage in PASSAGES]


@pytest.mark.parametrize(
    ("policy", "texts", "summarized"),
    [
        ("passage", PASSAGES, []),
        ("none", ["", "", ""], []),
        ("summary", ["A B", "C D E F G H I J K L M N", ""], PASSAGES[:2]),
        ("summary3", ["A B", "C D E F G H I J K L M N", ""], ["a", "b", "c d e f", "g h i j", "k l m n"]),
        ("fit", ["a b", "C D E F G H I J K L M N", ""], PASSAGES[1:2]),
    ],
)
def test_each_policy_summarizes_only_what_it_reads(bert, policy, texts, summarized):
    asked = []

    def shout(passages):
        asked.extend(passages)
        return [Summary(passage.upper(), False) for passage in passages]

    stage = load_stage("mlm", bert, policy, max_tokens=10)
    stage._summarize = shout
    encodings = stage.read(QUESTIONS)
    assert [encoding.summary for encoding in encodings] == [text if text.isupper() else None for text in texts]
    contexts = [list(encoding.context) for encoding in encodings]
    assert contexts == [list(ids[:7]) for ids in stage.model.tokenizer.ids(texts)]
    assert asked == summarized


@pytest.mark.parametrize("truncated", [True, False])
def test_a_passage_that_the_summarizer_cut_is_flagged(bert, truncated):
    stage = load_stage("mlm", bert, "fit", max_tokens=10)
    stage._summarize = lambda _: [Summary("a", truncated)]
    assert stage.read(QUESTIONS[1:2])[0].truncated == truncated
