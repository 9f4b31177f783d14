"""A summarizer's prompt, and what a run of summaries reports."""

import json
from contextlib import nullcontext

import pytest
import transformers as hf
from rouge_score.rouge_scorer import RougeScorer

from recam.core.records import Summary
from recam.core.text import UNKNOWN_LETTER
from recam.models.summarize.summarizer import Summarizer
from recam.models.summarize.summary_model import SummaryModel
from recam.storage import files
from tests.helpers import FP32, colour_rows, downloaded, read_json, read_predictions, recam, write_rows
from tests.tiny import SAMPLE

TYPED = r"Summarize this article in one sentence.\n\n{passage}\n\nSummary:"
PROMPT = TYPED.replace(r"\n", "\n")
PASSAGES = [row["article"] for row in SAMPLE[:3]]


@pytest.mark.long
def test_real_flan_t5_with_a_prompt_equals_generate():
    folder = downloaded("google/flan-t5-small")
    model, tokenizer = hf.AutoModelForSeq2SeqLM.from_pretrained(folder), hf.AutoTokenizer.from_pretrained(folder)
    asked = (tokenizer(PROMPT.replace("{passage}", passage), return_tensors="pt") for passage in PASSAGES)
    expected = [
        tokenizer.decode(model.generate(**inputs, max_new_tokens=64)[0], skip_special_tokens=True) for inputs in asked
    ]
    assert [
        summary.text for summary in Summarizer(lambda: nullcontext(folder), FP32, prompt=PROMPT)(PASSAGES)
    ] == expected


def test_a_long_passage_is_cut_so_that_the_prompts_end_survives(t5):
    model, inputs = SummaryModel(t5, FP32, prompt="Tell: {passage} In short:"), []
    model.search = lambda asked: inputs.extend(asked) or [[1]] * len(asked)
    assert [summary.truncated for summary in model.summarize(["the " * 900, "the end"])] == [True, False]
    tokenizer = hf.AutoTokenizer.from_pretrained(t5)
    long, short = map(tokenizer.decode, inputs)
    assert len(inputs[0]) == tokenizer.model_max_length and short == "Tell: the end In short:</s>"
    assert long.startswith("Tell: the the") and long.endswith("the the In short:</s>")


@pytest.mark.parametrize("prompt", ["Summarize:", "{passage} and {passage}"])
def test_a_prompt_must_hold_the_passage_once(tmp_path, prompt):
    finished = recam("summarize", tmp_path, "--output", tmp_path / "out", "--prompt", prompt)
    assert finished.code == 2 and "holds {passage} once" in finished.err


@pytest.mark.usefixtures("local_ray", "worker_in_process")
def test_another_prompt_is_other_settings_and_shares_no_cached_summary(pegasus, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [{"article": passage} for passage in PASSAGES])
    command = ("summarize", rows, "--summarizer", pegasus, "--output", tmp_path / "out")
    assert recam(*command).code == 0
    plain = [row["summary"] for row in read_predictions(tmp_path / "out")]
    refused = recam(*command, "--prompt", TYPED)
    assert refused.code == 2 and "prompt" in refused.err
    assert recam(*command, "--prompt", TYPED, "--overwrite").code == 0
    expected = [summary.text for summary in Summarizer(lambda: nullcontext(pegasus), FP32, prompt=PROMPT)(PASSAGES)]
    assert [row["summary"] for row in read_predictions(tmp_path / "out")] == expected != plain


@pytest.mark.usefixtures("local_ray", "worker_in_process")
def test_trained_systems_and_summarizers_remember_their_prompt(roberta, t5, gpt2, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", colour_rows(6))

    def train(system, *flags):
        finished = recam("train", system, "--train", rows, "--holdout", 0, "--output", tmp_path / system, *flags)
        assert finished.code == 0, finished.err
        return tmp_path / system

    def prompts(system):
        assert recam("score", rows, "--system", system, "--output", f"{system}-out").code == 0
        [stored] = read_json(f"{system}-out/run.json")["settings"]["systems"].values()
        return stored["stages"][0]["model"].get("prompt"), (stored["summarizer"] or {}).get("prompt")

    summarizer = train("summarizer", "--model", t5, "--prompt", TYPED)
    reader = train("mlm", "--model", roberta, "--context", "summary", "--summarizer", summarizer)
    assert prompts(reader) == (None, PROMPT)
    assert prompts(train("likelihood", "--model", gpt2, "--prompt", "{passage} So:")) == ("{passage} So:", None)
    assert read_json(reader / "system.json")["format_version"] == 2  # an earlier release would leave the prompt out


@pytest.mark.usefixtures("local_ray", "worker_in_process")
def test_the_report_shows_summaries_and_their_rouge_and_lost_letters_are_counted(pegasus, tmp_path, monkeypatch):
    made = {"one": "<b>Rivers</b> rose overnight", "two": f"Mu{UNKNOWN_LETTER}oz opened a bridge", "three": "Rain"}
    references = {"one": "The river is rising.", "two": "A new bridge opened.", "three": None}
    monkeypatch.setattr(SummaryModel, "summarize", lambda _, texts: [Summary(made[text], False) for text in texts])
    rows = write_rows(tmp_path / "rows.jsonl", [{"article": text, "gold": references[text]} for text in made])
    command = ("summarize", rows, "--summarizer", pegasus, "--output", tmp_path / "out")
    assert f"1 new summary has {UNKNOWN_LETTER} in place of letters" in recam(*command).err
    assert "ROUGE" not in files.read(f"{tmp_path}/out/report.html").decode()

    finished, scorer = recam(*command, "--column", "summary=gold"), RougeScorer(["rouge1", "rougeL"], use_stemmer=True)
    each = [scorer.score(references[text], made[text]) for text in ("one", "two")]
    metrics, page = read_json(tmp_path / "out/metrics.json"), files.read(f"{tmp_path}/out/report.html").decode()
    assert metrics["rows"]["reused"] == 3 and metrics["rouge"]["rows"] == 2
    for name in ("rouge1", "rougeL"):
        assert metrics["rouge"][name] == pytest.approx(sum(row[name].fmeasure for row in each) / 2, abs=1e-4) != 0
    sentence = f"Against 2 references, ROUGE-1 is {100 * metrics['rouge']['rouge1']:.2f}"
    assert sentence in finished.out and sentence in page
    assert "&lt;b&gt;Rivers&lt;/b&gt; rose overnight" in page
    assert "is rising" not in page + json.dumps(read_predictions(tmp_path / "out"))
