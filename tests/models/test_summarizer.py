import json
import shutil
from contextlib import nullcontext

import pytest
import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from recam.core.errors import UsageError
from recam.models.seq2seq.beam_search import BeamSearch
from recam.models.summarize.summarizer import Summarizer
from recam.models.tokenize.tokens import PlainTokenizer
from tests.helpers import BF16, FP32, downloaded, read_json
from tests.tiny import POSITIONS, SAMPLE

PASSAGES = [row["article"] for row in SAMPLE[:4]] + [" ".join(row["article"] for row in SAMPLE[:14]), "Rain."]


@pytest.fixture(scope="module")
def t5():
    return downloaded("google-t5/t5-small")


def generated(folder, texts, limit, **settings):
    model, tokenizer = AutoModelForSeq2SeqLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    for text in texts:
        inputs = tokenizer(text, truncation=True, max_length=limit, return_tensors="pt", return_token_type_ids=False)
        yield tokenizer.decode(model.generate(**inputs, **settings)[0], skip_special_tokens=True).strip()


def test_random_pegasus_equals_generate(pegasus):
    summaries = Summarizer(lambda: nullcontext(pegasus), FP32)(PASSAGES)
    assert [summary.text for summary in summaries] == list(generated(pegasus, PASSAGES, POSITIONS))
    assert len({summary.text for summary in summaries}) == len(PASSAGES)
    assert [summary.truncated for summary in summaries] == [False] * 4 + [True, False]


def test_pegasus_opens_as_it_is_published_with_no_position_tables_and_no_safetensors(pegasus, tmp_path):
    shutil.copytree(pegasus, tmp_path, ignore=shutil.ignore_patterns("*.safetensors"), dirs_exist_ok=True)
    weights = AutoModelForSeq2SeqLM.from_pretrained(pegasus).state_dict()
    torch.save(
        {name: weights[name] for name in weights if "embed_positions" not in name}, tmp_path / "pytorch_model.bin"
    )
    assert Summarizer(lambda: nullcontext(tmp_path), FP32)(PASSAGES) == Summarizer(lambda: nullcontext(pegasus), FP32)(
        PASSAGES
    )


@pytest.mark.parametrize(
    "setting", [{"use_cache": False}, {"return_dict_in_generate": True}, {"cache_implementation": "static"}]
)
@pytest.mark.parametrize("search", [{}, {"repetition_penalty": 1.3}], ids=["ours", "generate"])
def test_settings_about_how_to_compute_change_no_summary(pegasus, tmp_path, setting, search):
    shutil.copytree(pegasus, tmp_path, dirs_exist_ok=True)
    settings = tmp_path / "generation_config.json"
    settings.write_text(json.dumps(read_json(settings) | setting | search))
    summarizer = Summarizer(lambda: nullcontext(tmp_path), FP32)
    texts = [summary.text for summary in summarizer(PASSAGES[:2])]
    assert texts == list(generated(pegasus, PASSAGES[:2], POSITIONS, **search))
    assert isinstance(summarizer._model.search, BeamSearch) == (not search)


def test_real_t5_equals_generate(t5):
    expected = generated(t5, [f"summarize: {passage}" for passage in PASSAGES], 512, max_new_tokens=64)
    summarizer = Summarizer(lambda: nullcontext(t5), FP32)
    assert [summary.text for summary in summarizer(PASSAGES)] == list(expected)
    assert isinstance(summarizer._model.search, BeamSearch)


@pytest.mark.long
def test_real_bart_equals_generate():
    bart, passages = downloaded("facebook/bart-large-cnn"), PASSAGES[:2]
    summarizer = Summarizer(lambda: nullcontext(bart), FP32)
    assert [summary.text for summary in summarizer(passages)] == list(generated(bart, passages, 1024))
    assert isinstance(summarizer._model.search, BeamSearch)


def test_bf16_summarizes(pegasus):
    assert all(summary.text for summary in Summarizer(lambda: nullcontext(pegasus), BF16)(PASSAGES))


def test_a_passage_is_summarized_once(pegasus, monkeypatch):
    summarizer = Summarizer(lambda: nullcontext(pegasus), FP32)
    asked, summarize = [], summarizer._model.summarize
    monkeypatch.setattr(summarizer._model, "summarize", lambda texts: asked.extend(texts) or summarize(texts))
    first = summarizer([PASSAGES[0], PASSAGES[1], PASSAGES[0]])
    assert summarizer([PASSAGES[1], PASSAGES[2]])[0] == first[1]
    assert first[0] == first[2]
    assert asked == PASSAGES[:3]


@pytest.mark.parametrize("model", ["pegasus", "t5"])
def test_sentencepiece_control_tokens_stay_text(request, model):
    tokenizer = AutoTokenizer.from_pretrained(request.getfixturevalue(model))
    [ids] = PlainTokenizer(tokenizer).ids(["one </s> two<pad>three <extra_id_0>"])
    assert set(ids).isdisjoint(set(tokenizer.all_special_ids) - {tokenizer.unk_token_id})
    assert "pad>" in tokenizer.decode(ids)


def test_a_model_that_cannot_summarize_is_a_clear_error(roberta):
    with pytest.raises(UsageError, match=r"is no encoder-decoder.*--system mlm"):
        Summarizer(lambda: nullcontext(roberta), FP32)(["Rain."])
