"""Check our scores against a plain Transformers forward pass, one row at a time."""

from dataclasses import replace
from random import Random

import pytest
import torch
from transformers import AutoModelForMaskedLM, AutoModelForSequenceClassification, AutoTokenizer, ElectraForPreTraining

from recam.core.errors import UsageError
from recam.core.formats import Recipe
from recam.core.records import GAP, Question
from recam.models.batch import pack
from recam.models.runtime import Runtime
from tests.counts import Counts
from tests.helpers import BF16, FP32, downloaded, load_stage, option_scores, questions
from tests.tiny import POSITIONS

ROWS = questions()[:12]
MASKED_LMS = ["roberta", "bert", "modernbert"]  # RoBERTa takes the packed path, and the others the padded one


def running_text(question, word, question_first):
    filled = question.text.replace(GAP, word)
    return f"{filled} {question.passage}" if question_first else f"{question.passage} {filled}"


@torch.no_grad()
def plain_scores(folder, rows, question_first):
    model, tokenizer = AutoModelForMaskedLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    for question in rows:
        offset = running_text(question, GAP, question_first).index(GAP)
        scores = []
        for option in question.options:
            text = running_text(question, option, question_first)
            ids = torch.tensor(tokenizer(text).input_ids)
            gap = slice(*(len(tokenizer(text[:end].rstrip()).input_ids) - 1 for end in (offset, offset + len(option))))
            masked = ids.clone()
            masked[gap] = tokenizer.mask_token_id
            log_probabilities = model(masked[None]).logits[0, gap].log_softmax(-1)
            scores.append(log_probabilities.gather(1, ids[gap, None]).mean().item())
        yield scores


def short(rows):
    return [replace(row, passage=" ".join(row.passage.split()[: 8 + row.row])) for row in rows]


@pytest.mark.parametrize("architecture", MASKED_LMS)
@pytest.mark.parametrize("name", ["mlm", "top5"])
def test_option_scores_equal_a_plain_forward_pass_in_any_batch(request, architecture, name):
    folder, rows = request.getfixturevalue(architecture), short(ROWS)
    stage = load_stage(name, folder)
    encodings = stage.read(rows)
    assert {len(option.gap) for encoding in encodings for option in encoding.options} >= {1, 4}
    expected = list(plain_scores(folder, rows, stage.processor.question_first))
    for budget in (1, 200, 10_000):
        stage.runner.batcher.token_budget = budget
        actual = option_scores(stage, encodings)
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def test_real_roberta_equals_a_plain_forward_pass():
    folder = downloaded("FacebookAI/roberta-base")
    rows = [
        ROWS[0],
        Question("It rained all day.", f"{GAP} weather spoilt the fair .", ("Wet", "Unseasonable", "dry")),
        Question("She asked to be left alone.", f'She wants "{GAP}" , please', ("privacy", "solitariness")),
    ]
    stage = load_stage("mlm", folder)
    scores = option_scores(stage, stage.read(rows))
    torch.testing.assert_close(scores, list(plain_scores(folder, rows, True)), atol=1e-4, rtol=0)
    assert "safety" in stage.answer(stage.read(rows[:1]))[0].top_words


@pytest.mark.parametrize("architecture", MASKED_LMS)
def test_top_words_are_the_models_five_likeliest(request, architecture):
    folder, row = request.getfixturevalue(architecture), short(ROWS)[0]
    model, tokenizer = AutoModelForMaskedLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    ids = tokenizer(running_text(row, GAP, False).replace(f" {GAP}", tokenizer.mask_token)).input_ids
    top = model(torch.tensor([ids])).logits[0, ids.index(tokenizer.mask_token_id)].topk(5).indices
    stage = load_stage("top5", folder)
    assert stage.answer(stage.read([row]))[0].top_words == tuple(tokenizer.decode([token]).strip() for token in top)


@pytest.mark.parametrize("architecture", MASKED_LMS)
def test_classifier_equals_a_plain_forward_pass(request, architecture, tmp_path):
    untrained = load_stage("classifier", request.getfixturevalue(architecture), recipe=Recipe())
    untrained.trainable.save(untrained.trainable.trained_weights(), tmp_path)
    model, tokenizer = (
        AutoModelForSequenceClassification.from_pretrained(tmp_path),
        AutoTokenizer.from_pretrained(tmp_path),
    )
    stage, rows = load_stage("classifier", tmp_path), short(ROWS)
    for row, answer in zip(rows, stage.answer(stage.read(rows)), strict=True):
        texts = [running_text(row, option, False) for option in row.options]
        logits = torch.cat([model(torch.tensor([tokenizer(text).input_ids])).logits for text in texts])
        assert answer.probabilities == pytest.approx((logits[:, 1] - logits[:, 0]).softmax(0).tolist(), abs=1e-4)
        assert answer.prediction == logits.softmax(-1)[:, 1].argmax()


@pytest.mark.parametrize("architecture", MASKED_LMS)
def test_each_loss_of_mlm_is_that_of_the_plain_scores(request, architecture):
    folder, rows = request.getfixturevalue(architecture), short(ROWS)
    scores, labels = torch.tensor(list(plain_scores(folder, rows, True))), torch.tensor([row.label for row in rows])
    for loss, log_probabilities in {"vocabulary": scores, "options": scores.log_softmax(1)}.items():
        stage = load_stage("mlm", folder, recipe=Recipe(loss=loss))
        examples = [example for encoding in stage.read(rows) for example in stage.examples(encoding, Random(0))]
        expected = -log_probabilities[range(len(rows)), labels].sum()
        assert sum(stage.trainable.losses(examples)).item() == pytest.approx(expected.item(), abs=1e-3)


def test_options_of_one_length_share_a_pass_in_training(roberta):
    stage = load_stage("mlm", roberta, recipe=Recipe(loss="options"))
    [choice] = stage.examples(stage.read([replace(ROWS[0], options=("red", "green", "blue"), label=0)])[0], Random(0))
    assert (len(choice.options), len(choice.inputs)) == (3, 1)


@torch.no_grad()
def test_electra_equals_a_plain_forward_pass(electra):
    model, tokenizer = ElectraForPreTraining.from_pretrained(electra), AutoTokenizer.from_pretrained(electra)
    stage, rows = load_stage("electra", electra), short(ROWS)
    for row, answer in zip(rows, stage.answer(stage.read(rows)), strict=True):
        start, replaced = len(tokenizer(row.text.partition(GAP)[0]).input_ids) - 1, []
        for option in row.options:
            logits = model(torch.tensor([tokenizer(running_text(row, option, True)).input_ids])).logits[0]
            replaced.append(logits[start : start + len(tokenizer.tokenize(option))].mean())
        assert answer.probabilities == pytest.approx((-torch.stack(replaced)).softmax(0).tolist(), abs=1e-4)


def test_electra_refuses_another_kind_of_model(roberta):
    with pytest.raises(UsageError, match="is no ELECTRA"):
        load_stage("electra", roberta)


@pytest.mark.parametrize("architecture", MASKED_LMS)
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_bf16_stays_near_fp32_and_keeps_its_head_in_fp32(request, architecture, device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    folder = request.getfixturevalue(architecture)
    exact = load_stage("mlm", folder)
    fast = load_stage("mlm", folder, runtime=BF16 if device == "cpu" else Runtime.choose(True, "bf16"))
    encodings = exact.read(ROWS)
    scores = [option_scores(stage, encodings) for stage in (exact, fast)]
    assert scores[0] != scores[1]
    torch.testing.assert_close(*scores, atol=0.15, rtol=0)
    logits = fast.model.layers.logits(pack(fast.processor.inputs(encodings[0]), fast.model.runtime))
    assert not torch.equal(logits, logits.bfloat16().float())


@pytest.mark.parametrize("architecture", MASKED_LMS)
def test_the_classifiers_head_is_in_fp32_too(request, architecture):
    stage = load_stage("classifier", request.getfixturevalue(architecture), runtime=BF16, recipe=Recipe())
    logits = stage.model.layers.logits(pack(stage.processor.inputs(stage.read(ROWS)[0]), BF16))
    assert not torch.equal(logits, logits.bfloat16().float())


@pytest.mark.parametrize("architecture", MASKED_LMS)
def test_the_head_sees_only_the_gaps(request, architecture):
    stage = load_stage("mlm", request.getfixturevalue(architecture), recipe=Recipe())
    encodings = stage.read([replace(row, options=("red", "green")) for row in ROWS])
    with Counts() as counts:
        inputs = [sequence for encoding in encodings for sequence in stage.processor.inputs(encoding)]
        stage.model.layers.logits(pack(inputs, FP32))
    assert [rows for rows, columns in counts.products if columns == stage.model.config.vocab_size] == [len(ROWS)]


@pytest.mark.parametrize("name", ["mlm", "top5"])
@pytest.mark.parametrize("max_tokens", [5, 40, None, 10_000])
def test_only_the_passage_is_cut_and_it_is_flagged(roberta, name, max_tokens):
    stage = load_stage(name, roberta, max_tokens=max_tokens)
    long, empty = stage.read([replace(ROWS[0], passage=ROWS[0].passage * 20), replace(ROWS[0], passage="")])
    assert long.truncated and not empty.truncated
    decode = AutoTokenizer.from_pretrained(roberta).decode
    inputs = [stage.processor.cloze.encode(option, long.context) for option in long.options]
    for option, encoded in zip(ROWS[0].options, inputs, strict=True):
        assert ROWS[0].text.replace(GAP, option) in decode(encoded.ids)
        assert decode(encoded.ids[encoded.wanted.start : encoded.wanted.stop]) == f" {option}"
    limit = max(min(max_tokens or POSITIONS, POSITIONS), stage.processor.cloze.length(long.options))
    longest = max(len(encoded.ids) for encoded in inputs)
    if stage.processor.question_first:
        assert longest == limit
    else:  # the passage is cut at a sentence's end
        assert limit / 2 < longest <= limit
    assert len(stage.answer([long, empty])) == 2


@pytest.mark.parametrize("architecture", MASKED_LMS)
def test_control_tokens_and_gaps_in_text_stay_text(request, architecture):
    folder = request.getfixturevalue(architecture)
    tokenizer, stage = AutoTokenizer.from_pretrained(folder), load_stage("mlm", folder)
    tricky = "<mask> </s> <pad> [MASK] [SEP]"
    [encoding] = stage.read([Question(f"{tricky} {GAP}", f"{tricky} {GAP}.", ("red", tokenizer.mask_token))])
    for option in encoding.options:
        ids = stage.processor.cloze.encode(option, encoding.context).ids
        assert set(ids[1:-1]).isdisjoint(tokenizer.all_special_ids)
    assert tokenizer.decode(encoding.context).replace(" ", "").lower() == (tricky + GAP).replace(" ", "").lower()


@pytest.mark.parametrize("spaces", [" \t ", " \xa0"])
def test_extra_spaces_in_a_question_change_nothing(roberta, spaces):
    stage = load_stage("mlm", roberta)
    clean, spaced = stage.read([ROWS[0], replace(ROWS[0], text=ROWS[0].text.replace(" ", spaces))])
    assert clean.options == spaced.options


@pytest.mark.parametrize("space", ["\xa0", "\u202f", "\u2009", "\u3000"])
def test_a_no_break_or_other_typeset_space_reads_as_a_space(roberta, space):
    stage, row = load_stage("mlm", roberta), replace(ROWS[0], options=("set up", "end"))
    passage, text, *options = (part.replace(" ", space) for part in (row.passage, row.text, *row.options))
    clean, typeset = stage.read([row, replace(row, passage=passage, text=text, options=tuple(options))])
    assert (clean.options, list(clean.context)) == (typeset.options, list(typeset.context))


def test_a_question_that_the_model_cannot_read_is_refused(bert):
    stage = load_stage("mlm", bert)
    rows = [ROWS[0], replace(ROWS[0], text="ferry " * POSITIONS + GAP), replace(ROWS[0], options=("red", "\x07"))]
    usable, long, blank = map(stage.processor.refusal, stage.processor.fill(rows))
    assert usable is None and f"the model takes {POSITIONS}" in long and "holds nothing" in blank


@pytest.mark.parametrize(
    ("top_words", "expected"),
    [(["a", "blue", "red"], 1), (["a", "b", "c", "d", "e"], None), (["green"], 3), (["RED"], 0), (["gree"], None)],
)
def test_top5_takes_the_first_word_that_is_an_option(roberta, top_words, expected):
    options, probabilities = ("red", "blue", "green", "Green"), (0.6, 0.1, 0.1, 0.2)
    assert load_stage("top5", roberta).processor.choose(options, probabilities, top_words) == expected


@pytest.mark.parametrize(("sentence", "ending"), [("The ferry costs 2.5 pounds. ", "pounds.\n"), ("ferry ", "ferry")])
def test_a_passage_before_the_question_is_cut_at_a_sentences_end_if_it_has_one(roberta, sentence, ending):
    tokenizer, question = AutoTokenizer.from_pretrained(roberta), replace(ROWS[0], passage=sentence * 200)
    stage = load_stage("top5", roberta)
    [encoding] = stage.read([question])
    assert encoding.truncated
    whole, room = stage.processor.cloze.context_ids([question.passage])[0], stage.processor.cloze.room(encoding.options)
    assert room // 2 < len(encoding.context) <= room
    for fewer in range(room - 20, room + 1):
        [context], _ = stage.processor.cloze.windows(whole, fewer, 1)
        assert len(context) <= fewer and tokenizer.decode(context).endswith(ending)
