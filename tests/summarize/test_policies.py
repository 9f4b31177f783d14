import pytest

from recam.records import Summary
from recam.settings import Context
from recam.summarize.policies import ContextText, choose_contexts

PASSAGES = ["a b", "c d e f g h i", ""]


@pytest.mark.parametrize(
    ("policy", "texts", "summarized"),
    [
        ("passage", PASSAGES, []),
        ("none", ["", "", ""], []),
        ("summary", ["A B", "C D E F G H I", ""], PASSAGES[:2]),
        ("summary3", ["A B", "C D E F G H I", ""], ["a", "b", "c d", "e f", "g h i"]),
        ("fit", ["a b", "C D E F G H I", ""], PASSAGES[1:2]),
    ],
)
def test_each_policy_summarizes_only_what_it_reads(policy, texts, summarized):
    asked = []

    def shout(passages):
        asked.extend(passages)
        return [Summary(passage.upper(), False) for passage in passages]

    contexts = choose_contexts(Context(policy), PASSAGES, lambda index: len(PASSAGES[index]) < 5, shout)
    assert contexts == [ContextText(text, is_summary=text.isupper()) for text in texts]
    assert asked == summarized


def test_a_passage_that_the_summarizer_cut_is_flagged():
    [context] = choose_contexts(Context.SUMMARY, ["long"], lambda _: False, lambda _: [Summary("short", True)])
    assert context.truncated
