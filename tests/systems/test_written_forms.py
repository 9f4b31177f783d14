"""Check that text and models as people have them give the answers of clean ones, or a message naming the cause."""

import shutil
from contextlib import nullcontext
from dataclasses import replace

import pytest
import transformers as hf

import recam
from recam.core.errors import UsageError
from recam.core.formats import Recipe, SystemSpec
from recam.core.records import GAP, Question
from recam.core.text import UNKNOWN_LETTER, as_seen
from recam.models.summarize.summarizer import Summarizer
from recam.storage import weights
from recam.systems.chain import Scorer
from recam.training.loop import StageTraining
from recam.training.optimizer import DistributedContext
from recam.training.splits import split
from tests.helpers import FP32, as_it_is, colour_rows, downloaded, load_stage, questions

CLEAN = Question("The café by the field has a long delay.", f"A fine {GAP} at the café.", ("café", "delay", "flood"))
FORMS = {
    "combining accent": ("é", "e\u0301"),
    "soft hyphen": ("del", "de\u00adl"),
    "zero-width space": ("lay", "lay\u200b"),
    "ligatures": ("fl", "\ufb02"),
    "joiner between letters": ("fi", "f\u200ci"),
    "mark of direction": ("caf", "\u200ecaf"),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("name", "model"), [("mlm", "roberta"), ("top5", "roberta"), ("likelihood", "gpt2")])
def test_a_form_that_a_reader_cannot_see_changes_no_answer(request, name, model, form):
    stage = load_stage(name, request.getfixturevalue(model))
    passage, text, *options = (part.replace(*FORMS[form]) for part in (CLEAN.passage, CLEAN.text, *CLEAN.options))
    written = Question(passage, text, tuple(options))
    assert written != CLEAN and GAP in written.text
    assert stage.answer(stage.read([written])) == stage.answer(stage.read([CLEAN]))


@pytest.mark.parametrize("word", ["\u0645\u06cc\u200c\u062e\u0648\u0627\u0647\u0645", "\U0001f469\u200d\U0001f52c"])
def test_joiners_that_spell_a_word_stay(word):
    assert as_seen(f"a {word} b") == f"a {word} b"


def test_capitals_are_a_style_in_mid_sentence_unless_the_options_are_names():
    downloaded("FacebookAI/roberta-base")
    river, trip = "The river rose by two metres overnight.", "We flew to France and climbed the Eiffel Tower."
    rows = [
        (river, f"The town was hit by a {GAP}.", ["Drought", "Flood", "Strike"]),
        (river, f"The town was hit by a {GAP}.", ["DROUGHT", "FLOOD", "STRIKE"]),
        (river, f"The town was hit by a {GAP}.", ["drought", "\ufb02ood", "strike"]),
        (trip, f"We spent the week in {GAP}.", ["Turkey", "Paris", "China"]),
        (river, f"{GAP} covered the streets.", ["Sand", "Water", "Music"]),
    ]
    asked = [dict(zip(("article", "question", "options"), row, strict=True)) for row in rows]
    answers = [prediction.answer for prediction in recam.load(preset="small").predict(asked)]
    assert answers == ["Flood", "FLOOD", "\ufb02ood", "Paris", "Water"]


def test_capitals_at_a_sentences_start_are_read_as_they_are(roberta):
    stage = load_stage("mlm", roberta)
    system = SystemSpec(name="mlm", stages=[stage.processor.spec], summarizer=None)
    rows = [replace(CLEAN, text=f"{start}{GAP} came.", options=("Red", "Green")) for start in ("", 'Rain. "', "The ")]
    answers = zip(Scorer(as_it_is, FP32).answer(system, rows), stage.answer(stage.read(rows)), strict=True)
    same = [answer.probabilities == pytest.approx(plain.probabilities, abs=1e-5) for answer, plain in answers]
    assert same == [True, True, False]


def test_training_reports_the_accuracy_that_scoring_gives_on_options_with_capitals(roberta):
    written = [row | {"options": [option.title() for option in row["options"]]} for row in colour_rows(30)]
    rows, recipe = questions(written), Recipe(holdout=0)
    stage = load_stage("mlm", roberta, recipe=recipe)
    system = SystemSpec(name="mlm", stages=[stage.processor.spec], summarizer=None)
    rows = [
        replace(row, label=answer.prediction)
        for row, answer in zip(rows, Scorer(as_it_is, FP32).answer(system, rows), strict=True)
    ]
    assert [answer.prediction for answer in stage.answer(stage.read(rows))] != [row.label for row in rows]
    assert next(StageTraining(stage, split(rows, rows, recipe), recipe, DistributedContext()).run()).evaluation.dev == 1


def test_letters_that_a_summarizer_lacks_are_marked():
    folder = downloaded("google-t5/t5-small")
    passage = "Mayor Muñoz opened the new bridge on Monday. Muñoz said that the bridge had cost less than planned."
    [summary] = Summarizer(lambda: nullcontext(folder), FP32)([passage])
    assert f"Mu{UNKNOWN_LETTER}oz" in summary.text


@pytest.mark.parametrize("has_model", [True, False])
def test_an_adapter_is_refused_with_the_advice_to_merge_it(roberta, tmp_path, has_model):
    if has_model:
        shutil.copytree(roberta, tmp_path, dirs_exist_ok=True)
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    with pytest.raises(UsageError, match="merge_and_unload"):
        weights.pin(str(tmp_path))


def test_a_tokenizer_with_more_tokens_than_the_model_is_refused_as_it_loads(roberta, tmp_path):
    shutil.copytree(roberta, tmp_path, dirs_exist_ok=True)
    tokenizer = hf.AutoTokenizer.from_pretrained(roberta)
    tokenizer.add_tokens(["zyzzyva"])
    tokenizer.save_pretrained(tmp_path)
    with pytest.raises(UsageError, match=f"has {len(tokenizer):,} tokens, and its model knows {len(tokenizer) - 1:,}"):
        load_stage("mlm", tmp_path)


def test_a_hub_model_that_does_not_fit_is_named_without_its_place_in_the_cache():
    downloaded("openai-community/gpt2")
    with pytest.raises(UsageError, match=r"^openai-community/gpt2 is no masked language model.*--system likelihood"):
        recam.load(model="openai-community/gpt2")
