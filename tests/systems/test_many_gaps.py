"""Check texts with many gaps, from their tokens to their answers and losses."""

from dataclasses import replace
from random import Random

import pytest
import torch
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st

from recam.core.agreement import SHORT
from recam.core.formats import Recipe, ScoreSettings, SystemSpec
from recam.core.records import GAP, Rejection
from recam.core.text import as_seen
from recam.inference.fast import answer_fast, margin, try_all_steps
from recam.models.examples import MultiGapExample
from recam.models.tokenize.many_gaps import fill_gaps
from recam.models.tokenize.tokens import PlainTokenizer
from recam.systems.chain import Scorer
from recam.training.loop import StageTraining
from recam.training.optimizer import DistributedContext
from recam.training.splits import split
from tests import tiny
from tests.helpers import COLOURS, FP32, as_it_is, downloaded, load_stage, option_scores, questions

TEXT = f"The ferry was {GAP} , and the sea was {GAP}. The {GAP} sky stayed."
OPTIONS = [["red", "green"], ["blue", "quixotic", "black"], ["white", "red"]]
ROW = {"article": "", "question": TEXT, "options": OPTIONS, "label": [1, 0, 0]}
TOKENIZER = PlainTokenizer(tiny.byte_tokenizer())


def system_of(name, folder):
    return SystemSpec(name=name, stages=[load_stage(name, folder).processor.spec], summarizer=None)


def passes_of(stage, rows, monkeypatch):
    passes, scores = [], stage.runner.scores
    monkeypatch.setattr(stage.runner, "scores", lambda inputs, top: passes.extend(inputs) or scores(inputs, top))
    stage.answer(stage.read(rows))
    return passes


@pytest.mark.parametrize("model", ["roberta", "bert"])
def test_scores_equal_transformers_with_all_gaps_masked(request, model):
    stage = load_stage("mlm", folder := request.getfixturevalue(model))
    tokenizer, masked_lm = hf.AutoTokenizer.from_pretrained(folder), hf.AutoModelForMaskedLM.from_pretrained(folder)

    def tokens(text):
        return tokenizer(text, add_special_tokens=False).input_ids

    def expected(gap, option):
        ids, places = [*stage.model.tokenizer.opening], []
        for number, text in enumerate(["The ferry was", ", and the sea was", ". The"]):
            ids += tokens(text)
            masks = 1
            if number == gap:
                masks = len(tokens(f" {option}"))
                places += range(len(ids), len(ids) + masks)
            ids += [tokenizer.mask_token_id] * masks
        logits = masked_lm(torch.tensor([[*ids, *tokens(" sky stayed."), *stage.model.tokenizer.closing]])).logits
        return logits[0].log_softmax(-1)[places, tokens(f" {option}")].mean().item()

    assert len(tokens(" quixotic")) > 1
    wanted = [[expected(gap, option) for option in options] for gap, options in enumerate(OPTIONS)]
    torch.testing.assert_close(option_scores(stage, stage.read(questions([ROW]))), wanted, atol=1e-4, rtol=0)


@pytest.mark.parametrize("passage", ["", "Rain fell all day. " * 60])
def test_gaps_share_their_passes_also_where_options_have_several_tokens(roberta, monkeypatch, passage):
    row = ROW | {"article": passage, "options": [["red", "xylophone"], *OPTIONS[1:]]}
    assert len(passes_of(load_stage("mlm", roberta), questions([row]), monkeypatch)) == 2


def test_an_answer_does_not_depend_on_which_gaps_are_asked_with_it(roberta):
    long = {"question": " ".join([TEXT] * 12), "options": OPTIONS * 11 + [["Red", "Green"]] * 3, "label": None}
    gaps, scorer, system = questions([ROW | long]), Scorer(as_it_is, FP32), system_of("mlm", roberta)
    together = [answer.probabilities for answer in scorer.answer(system, gaps)]
    alone = [scorer.answer(system, [gap])[0].probabilities for gap in gaps]
    torch.testing.assert_close(together, alone, atol=1e-5, rtol=0)
    assert list(map(len, together)) == [len(gap.options) for gap in gaps]


@given(st.lists(st.tuples(st.integers(0, 40), st.integers(1, 3)), min_size=1, max_size=12), st.integers(16, 80))
def test_each_gap_of_a_long_text_has_its_own_neighbours_and_margins_in_its_window(layout, room):
    words = [[COLOURS[(gap + nth) % 5] for nth in range(count)] for gap, (count, _) in enumerate(layout)]
    text = "red " + " ".join(word for before in words for word in (*before, GAP))
    options = [["red", " ".join(["blue"] * width)] for _, width in layout]
    for gap, filled in enumerate(fill_gaps(TOKENIZER, text.split(GAP), options, room)):
        assert [len(option.gap) for option in filled] == [1, layout[gap][1]]
        for option in filled:
            assert len(option) <= option.longest_pass <= room
            seen = min(len(words[gap]), room // 4)
            assert [TOKENIZER.word(token) for token in option.before[::-1][:seen]] == words[gap][::-1][:seen]
            following = words[gap + 1][: room // 4] if gap + 1 < len(words) else []
            assert [TOKENIZER.word(token) for token in option.after[: len(following)]] == following


@pytest.mark.parametrize("after", ["50s", "s", "%", "\u0301", " @place\u00adholder"])
def test_no_text_after_a_gap_is_lost_or_taken_for_a_gap(roberta, after):
    stage = load_stage("mlm", roberta)
    row = ROW | {"question": f"In {GAP}{after} we {GAP}", "options": [["red", "green"]] * 2, "label": None}
    red = stage.read(questions([row]))[0].options[0]
    assert "".join(stage.model.tokenizer.pieces(red.after)) == f"{as_seen(after)} we<mask>"


def test_a_token_that_would_join_a_gap_and_the_digits_after_it_is_not_lost():
    tokenizer = PlainTokenizer(hf.AutoTokenizer.from_pretrained(downloaded("FacebookAI/roberta-base")))
    [[first], _] = fill_gaps(tokenizer, ["In the ", "50s we ", ""], [["19"], ["won"]], 100)
    assert "".join(tokenizer.pieces(first.after)) == "50s we<mask>"


def test_the_smallest_token_limit_still_gives_answers(roberta):
    stage = load_stage("mlm", roberta, max_tokens=1)
    assert all(answer.is_finite for answer in stage.answer(stage.read(questions([ROW]))))


def test_a_gap_that_the_model_cannot_read_is_rejected_alone(bert):
    row = ROW | {"options": [["red", "green"], ["blue", "\u4e16"], ["white", "red"]]}
    outcomes = Scorer(as_it_is, FP32).answer(system_of("mlm", bert), questions([row]))
    assert [isinstance(outcome, Rejection) for outcome in outcomes] == [False, True, False]
    assert outcomes[1].gap_number == 1


def test_a_system_that_takes_one_gap_says_so(electra):
    single = questions()[0]
    *gaps, other = Scorer(as_it_is, FP32).answer(system_of("electra", electra), [*questions([ROW]), single])
    assert {gap.reason for gap in gaps} == {"electra takes one gap in a row; mlm, top5 and top5-cosine take many"}
    assert other.prediction is not None


@pytest.mark.parametrize("recipe", [Recipe(), Recipe(loss="options", label_smoothing=0.1, hard_negatives=1)])
def test_a_rows_loss_is_the_mean_of_its_gaps_in_shared_passes(roberta, recipe):
    stage = load_stage("mlm", roberta, recipe=recipe)
    examples = [stage.examples(encoding, None)[0] for encoding in stage.read(questions([ROW]))]
    together = MultiGapExample.of(examples)
    assert len(together.inputs) == (2 if recipe.loss == "options" else 1)
    by_gap = [next(stage.trainable.losses([example])) for example in examples]
    torch.testing.assert_close(sum(stage.trainable.losses([together, examples[0]])), sum(by_gap) / 3 + by_gap[0])


@pytest.mark.slow
def test_training_learns_another_answer_for_each_gap(roberta):
    def rows(count, seed):
        random = Random(seed)
        texts = (
            f"The ferry {random.random():.3f} is {GAP}, the sea is {GAP} and the sky was {GAP}." for _ in range(count)
        )
        labels = ["green", "blue", "white"]
        return questions([{"question": text, "options": [COLOURS] * 3, "label": labels} for text in texts])

    recipe = Recipe(epochs=10, learning_rate=3e-3, batch_size=8, dropout=False, holdout=0.1, evaluations_per_epoch=0.2)
    splits = split(rows(80, 0), rows(10, 1), recipe)
    assert {gap.text for gap in splits.held_out}.isdisjoint(gap.text for gap in splits.train)
    training = StageTraining(load_stage("mlm", roberta, recipe=recipe), splits, recipe, DistributedContext())
    first, *_, last = training.run()
    assert training.steps == 10 * 72 // 8
    assert first.evaluation.dev < 0.6 and last.evaluation.dev > 0.9


def test_with_fast_a_row_climbs_whole_and_counts_once_in_a_sample(roberta):
    scorer = Scorer(as_it_is, FP32)
    settings = ScoreSettings(systems={"*": system_of("mlm", roberta)}, subtask=None, precision="fp32")
    gaps = questions([ROW, ROW | {"question": f"Later {TEXT}"}])
    margins = list(map(margin, answer_fast(settings, gaps, scorer, {SHORT: 0})))
    least = [min(margins[:3]), min(margins[3:])]
    steps = [answer.decided_by for answer in answer_fast(settings, gaps, scorer, {SHORT: max(least)})]
    assert steps == [step for lowest in least for step in ["mlm:short" if lowest == max(least) else "mlm"] * 3]
    assert [trial.readings[SHORT].margin for trial in try_all_steps(settings, gaps, scorer)] == least


def test_only_a_gaps_sentence_is_shown():
    first, second, third = (gap.shown_text for gap in questions([ROW]))
    assert (first, second) == (
        f"The ferry was {GAP} , and the sea was ___.",
        f"The ferry was ___ , and the sea was {GAP}.",
    )
    assert third == f"The {GAP} sky stayed."
    assert len(replace(questions([ROW])[0], text="word " * 9000 + TEXT).shown_text) < 300
