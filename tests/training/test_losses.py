"""Test label smoothing, hard negatives and further pretraining."""

import copy
import math
from dataclasses import replace
from random import Random

import pytest
import torch
from transformers import AutoModelForMaskedLM, AutoTokenizer

from recam.core.errors import UsageError
from recam.core.formats import Recipe
from recam.models.examples import Choice
from recam.training.loop import StageTraining
from recam.training.optimizer import DistributedContext, SharedOptimizer
from recam.training.splits import Splits
from tests.helpers import colour_rows, load_stage, questions


def plain_loss(model, tokenizer, choice, recipe):
    def word(token):
        return tokenizer.decode([token], skip_special_tokens=True).strip().casefold()

    def log_scores(option):
        return model(torch.tensor([option.input.ids.tolist()])).logits[0, list(option.input.wanted)].log_softmax(-1)

    scores = [log_scores(option)[range(len(option.targets)), option.targets].mean() for option in choice.options]
    at_gap = log_scores(min(choice.options, key=lambda option: len(option.targets)))[0]
    taken = {"", *(word(option.targets[0]) for option in choice.options)}
    others = [token for token in at_gap.argsort(descending=True).tolist() if word(token) not in taken]
    losses = -torch.stack([*scores, *at_gap[others[: recipe.hard_negatives]]]).log_softmax(0)[: len(scores)]
    return (1 - recipe.label_smoothing) * losses[choice.right] + recipe.label_smoothing * losses.mean()


@pytest.mark.parametrize("architecture", ["roberta", "bert"])
@pytest.mark.parametrize(("smoothing", "negatives"), [(0.2, 0), (0, 1), (0.1, 3), (0, 100_000)])
def test_a_batch_has_the_loss_of_each_row_alone_whatever_its_options(request, architecture, smoothing, negatives):
    folder = request.getfixturevalue(architecture)
    model, tokenizer = AutoModelForMaskedLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    negatives = min(negatives, model.config.vocab_size)  # with all of them, each token that is wrongly let in shows
    recipe = Recipe(loss="options", label_smoothing=smoothing, hard_negatives=negatives)
    stage, rows = load_stage("mlm", folder, recipe=recipe), questions()[:4]
    rows[1] = replace(rows[1], options=(rows[1].options[0], "red green blue"), label=1)
    batch = [stage.examples(encoding, Random(0))[0] for encoding in stage.read(rows)]
    loss = SharedOptimizer(stage.trainable, recipe, DistributedContext()).step(batch)

    expected = torch.stack([plain_loss(model, tokenizer, choice, recipe) for choice in batch]).mean()
    expected.backward()
    assert loss == pytest.approx(expected.item(), abs=1e-4)
    gradients = {name: weight.grad for name, weight in stage.trainable.trained_weights().items()}
    reference = {name: weight.grad for name, weight in model.named_parameters()}
    torch.testing.assert_close(gradients, reference, atol=1e-4, rtol=1e-4)


def test_pretraining_masks_a_share_of_the_text_with_its_right_word(roberta):
    stage = load_stage("mlm", roberta, recipe=Recipe())
    [encoding], tokenizer = stage.read(questions()[:1]), stage.processor.tokenizer
    whole = stage.processor.cloze.encode(encoding.options[encoding.label], encoding.context).ids.tolist()
    ever_masked = set()
    for seed in range(80):
        [example] = stage.pretraining_examples(encoding, Random(seed))
        places, ids = example.input.wanted, example.input.ids.tolist()
        assert len(places) == math.ceil(0.15 * (len(whole) - 2))
        assert ids == [tokenizer.mask_id if place in places else token for place, token in enumerate(whole)]
        assert list(example.targets) == [whole[place] for place in places]
        ever_masked |= set(places)
    assert ever_masked == set(range(1, len(whole) - 1))


def test_pretraining_comes_first_and_resumes_exactly(roberta, monkeypatch):
    def note_kind_and_step(optimizer, batch):
        kinds.append(type(batch[0]))
        return take_step(optimizer, batch)

    recipe = Recipe(loss="options", pretraining_epochs=2, learning_rate=3e-3, batch_size=4)
    splits, take_step, kinds = Splits(questions(colour_rows(8)), [], []), SharedOptimizer.step, []
    monkeypatch.setattr(SharedOptimizer, "step", note_kind_and_step)
    unbroken, resumed = (
        StageTraining(load_stage("mlm", roberta, recipe=recipe), splits, recipe, DistributedContext()) for _ in range(2)
    )
    states = [copy.deepcopy(unbroken.state()) for _ in unbroken.run()]
    assert [kind is Choice for kind in kinds] == [False] * 4 + [True] * 2
    resumed.restore(states[3])
    assert [step.step for step in resumed.run()] == [4, 5, 6]
    torch.testing.assert_close(resumed.state()["weights"], states[-1]["weights"], atol=1e-6, rtol=0)


def test_no_limit_ends_a_run_before_the_questions(roberta):
    def training(**limits):
        # At this rate no evaluation beats the first.
        recipe = Recipe(pretraining_epochs=2, learning_rate=0, batch_size=4, **limits)
        splits = Splits(questions(colour_rows(8)), questions()[:2], [])
        return StageTraining(load_stage("mlm", roberta, recipe=recipe), splits, recipe, DistributedContext())

    assert [step.step for step in training(patience=1).run()] == [0, 1, 2, 3, 4, 5]
    with pytest.raises(UsageError, match="Pretraining takes 4 steps"):
        training(max_steps=4).prepare()


def test_the_masks_of_pretraining_count_towards_the_memory(roberta):
    stage = load_stage("mlm", roberta, recipe=Recipe())
    encodings = stage.read(questions()[:1] * 2)
    examples = [stage.pretraining_examples(encoding, Random(0))[0] for encoding in encodings]
    stage.trainable.token_budget = 2 * len(examples[0].input.ids)
    assert len(list(stage.trainable.losses(examples))) == 2
