import json
from dataclasses import replace
from random import Random
from statistics import fmean

import pytest

from recam.core.records import GAP, Question
from recam.inference.salience import salient_words
from tests.helpers import FP32, downloaded, load_stage, option_scores, questions, recam, write_rows

# The example of Shukla et al.'s figure 1, in our own words.
NETBALL = (
    "Superleague leaders Manchester Thunder beat Surrey Storm, and have still won every game this season.",
    f"Hertfordshire Mavericks {GAP} only their second Superleague loss of the season, going down 55-54 to Team Bath.",
)


def test_the_netball_example():
    options = [part for word in ("enjoyed", "suffered", "announced", "avoided") for part in ("--option", word)]
    texts = ("--passage", NETBALL[0], "--question", NETBALL[1])
    explanation = recam(
        "explain", *texts, *options, "--system", "top5", "--context", "passage", "--preset", "small", "--json"
    ).json
    assert (explanation["prediction"], explanation["top_words"][0]) == (1, "suffered")
    assert "".join(word["text"] for word in explanation["words"]) == " ".join(NETBALL).replace(GAP, "_____")
    ranked = [word["text"].strip() for word in sorted(explanation["words"], key=lambda word: -word["salience"])]
    assert "loss" in ranked[:3]


@pytest.mark.slow
def test_hiding_the_most_salient_words_hurts_more_than_hiding_random_ones():
    folder = downloaded("FacebookAI/roberta-base")
    stage, random = load_stage("mlm", folder, runtime=replace(FP32, differentiable=True)), Random(0)

    def score(row, words, hidden):
        text = "".join(" ..." if index in hidden else word.text for index, word in enumerate(words))
        [scores] = option_scores(stage, stage.read([Question("", text.replace("_____", GAP), row.options)]))
        return scores[row.label]

    salient, others = [], []
    for row in questions()[:10]:
        words = salient_words(stage, stage.read([row])[0], row.label)
        ranked = sorted(
            (index for index, word in enumerate(words) if word.salience), key=lambda index: -words[index].salience
        )
        whole = score(row, words, [])
        salient.append(whole - score(row, words, ranked[:5]))
        others.append(whole - score(row, words, random.sample(ranked, 5)))
    assert fmean(salient) > max(1, 2 * fmean(others))


@pytest.fixture
def hostile(tmp_path):
    text = "<script>alert(1)</script> [/b] £5 \x1b[2J"
    row = {"article": text, "question": f"<img src=x> {GAP}", "options": ["<b>red", "[red]\x1b[1m"], "label": 1}
    return write_rows(tmp_path / "rows.jsonl", [{"broken": True}, row])


def test_users_text_stays_text_in_the_terminal_and_the_page(roberta, hostile, tmp_path):
    command = ("explain", hostile, "--row", 1, "--model", roberta)
    out = recam(*command, "--html", tmp_path / "page.html").out
    assert "<script>alert(1)</script> [/b] £5 \\x1b[2J" in out and "[red]\\x1b[1m" in out and "\x1b" not in out
    assert all(part in out for part in ("Probability", "right", "top five words", "Mattered most"))
    page = (tmp_path / "page.html").read_text()
    assert "&lt;img src=x&gt;" in page and "&lt;b&gt;red" in page and ">script</span>" in page
    assert not any(tag in page for tag in ("<script", "<img", "<b>"))
    assert f"System: mlm ({roberta}" in page
    assert sum(json.loads(recam(*command, "--json").out)["probabilities"]) == pytest.approx(1)
