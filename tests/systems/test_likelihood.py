"""Check `likelihood` against Transformers' own forward pass, one option at a time."""

from dataclasses import replace

import pytest
import torch
import transformers as hf

from recam.core.errors import UsageError
from recam.core.formats import StageSpec
from recam.core.records import GAP
from recam.systems.chain import load_pipeline
from recam.systems.likelihood import DEFAULT_PROMPT
from tests.helpers import FP32, downloaded, first_words, load_stage, model_ref, questions

ROWS = [replace(row, passage=" ".join(row.passage.split()[: 4 + 9 * nth])) for nth, row in enumerate(questions()[:3])]


def stage_of(folder, prompt=None):
    spec = StageSpec(name="likelihood", model=model_ref(folder).prompted(prompt), context="passage", max_tokens=None)
    return load_pipeline(spec, folder, FP32, first_words)


@torch.no_grad()
def transformers_probabilities(folder, prompt, rows):
    tokenizer, has_encoder = (
        hf.AutoTokenizer.from_pretrained(folder),
        hf.AutoConfig.from_pretrained(folder).is_encoder_decoder,
    )
    model = (hf.AutoModelForSeq2SeqLM if has_encoder else hf.AutoModelForCausalLM).from_pretrained(folder)

    def log_likelihood(asked, filled):
        if has_encoder:
            labels = tokenizer(filled, return_tensors="pt").input_ids
            return -model(tokenizer(asked, return_tensors="pt").input_ids, labels=labels).loss * labels.numel()
        ids = torch.tensor([[tokenizer.bos_token_id, *tokenizer(f"{asked} {filled}").input_ids]])
        return -model(ids, labels=ids).loss * (ids.numel() - 1)

    by_row = (
        [log_likelihood(prompt.replace("{passage}", row.passage), row.text.replace(GAP, word)) for word in row.options]
        for row in rows
    )
    return [tuple(torch.stack(scores).softmax(0).tolist()) for scores in by_row]


@pytest.mark.parametrize("model", ["gpt2", "t5"])
def test_it_equals_transformers(request, model):
    folder, prompt = request.getfixturevalue(model), "Article: {passage} In short:"
    stage = stage_of(folder, prompt)
    ours = [answer.probabilities for answer in stage.answer(stage.read(ROWS))]
    torch.testing.assert_close(ours, transformers_probabilities(folder, prompt, ROWS), atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", ["openai-community/gpt2", "google/flan-t5-small"])
def test_real_models_equal_transformers(name):
    stage = stage_of(folder := downloaded(name))
    ours = [answer.probabilities for answer in stage.answer(stage.read(ROWS[:2]))]
    torch.testing.assert_close(ours, transformers_probabilities(folder, DEFAULT_PROMPT, ROWS[:2]), atol=1e-3, rtol=0)


@pytest.mark.parametrize("model", ["gpt2", "t5"])
def test_the_passage_is_read_once_for_all_options(request, model):
    stage, shapes = stage_of(request.getfixturevalue(model)), []
    [encoding] = stage.read(ROWS[2:])
    table = stage.model.embeddings.weight

    def watch(module, arguments, _):
        if getattr(module, "weight", None) is table and isinstance(module, torch.nn.Embedding):
            shapes.append(tuple(arguments[0].shape))

    with torch.nn.modules.module.register_module_forward_hook(watch):
        stage.answer([encoding])
    (passages, passage_tokens), (options, option_tokens) = shapes
    assert (passages, options) == (1, 5) and passage_tokens > len(encoding.context)
    assert option_tokens <= max(map(len, encoding.options)) + 1


def test_a_long_passage_is_cut_before_the_prompts_end_and_an_empty_one_is_answered(gpt2):
    stage = stage_of(gpt2, "{passage} In short:")
    long, empty = stage.read([replace(ROWS[0], passage=text) for text in ("rain " * 2000, "")])
    assert "".join(stage.model.tokenizer.pieces(stage.processor.inputs(long)[0].ids.tolist())).endswith(" In short:")
    assert [(answer.truncated, answer.is_finite) for answer in stage.answer([long, empty])] == [
        (True, True),
        (False, True),
    ]
    bare = stage_of(gpt2, "{passage} ")
    assert bare.answer(bare.read([empty.question]))[0].is_finite
    with pytest.raises(UsageError, match="leaves none for the passage"):
        stage_of(gpt2, "rain " * 2000 + "{passage}")


@pytest.mark.parametrize(
    ("system", "model", "advice"),
    [
        ("mlm", "gpt2", "--system likelihood takes"),
        ("mlm", "t5", "--system likelihood and --summarizer take"),
        ("mlm", "electra", "--system electra takes"),
        ("likelihood", "roberta", "--system mlm"),
        ("electra", "bert", "--system mlm"),
        ("t5", "gpt2", "--system likelihood takes"),
    ],
)
def test_a_model_that_does_not_fit_is_told_which_system_takes_it(request, system, model, advice):
    with pytest.raises(UsageError, match=advice):
        load_stage(system, request.getfixturevalue(model))
