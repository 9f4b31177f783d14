from random import Random
from unittest import mock

import pytest
import torch
from transformers import AutoModelForMaskedLM, get_linear_schedule_with_warmup

from recam.core.formats import Recipe
from recam.training.optimizer import DistributedContext, SharedOptimizer, rate_at
from tests.helpers import load_stage, questions


@pytest.mark.parametrize("architecture", ["roberta", "bert"])
@pytest.mark.parametrize("budget", [1, 10_000])
def test_a_step_has_the_gradients_of_transformers_own_loss(request, architecture, budget):
    folder = request.getfixturevalue(architecture)
    stage = load_stage("mlm", folder, recipe=Recipe())
    stage.trainable.token_budget = budget
    batch = [stage.examples(encoding, Random(0))[0] for encoding in stage.read(questions()[:5])]
    loss = SharedOptimizer(stage.trainable, Recipe(learning_rate=1e-3), DistributedContext()).step(batch)

    model, losses = AutoModelForMaskedLM.from_pretrained(folder), []
    for example in batch:
        labels = torch.full((1, len(example.input.ids)), -100)
        labels[0, list(example.input.wanted)] = torch.tensor(example.targets)
        losses.append(model(torch.tensor([example.input.ids.tolist()]), labels=labels).loss)
    expected = torch.stack(losses).mean()
    expected.backward()
    assert loss == pytest.approx(expected.item(), abs=1e-4)
    gradients = {name: weight.grad for name, weight in stage.trainable.trained_weights().items()}
    reference = {name: weight.grad for name, weight in model.named_parameters()}
    torch.testing.assert_close(gradients, reference, atol=1e-4, rtol=1e-4)


def test_a_step_that_runs_out_of_memory_starts_again_in_smaller_passes(roberta, monkeypatch):
    def step(most_rows):
        stage, sizes = load_stage("mlm", roberta, recipe=Recipe()), []
        logits = stage.model.layers.logits

        def in_little_memory(batch):
            sizes.append(len(batch.inputs))
            return logits(batch) if len(batch.inputs) <= most_rows else torch.empty(1 << 58)

        monkeypatch.setattr(stage.model.layers, "logits", in_little_memory)
        batch = [stage.examples(encoding, Random(0))[0] for encoding in stage.read(questions()[:8])]
        loss = SharedOptimizer(stage.trainable, Recipe(learning_rate=1e-3), DistributedContext()).step(batch)
        return sizes, (loss, [weight.grad for weight in stage.trainable.trained_weights().values()])

    (whole, expected), (parts, actual) = step(8), step(3)
    assert whole == [8] and parts[0] == 8 and parts[-1] <= 3
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    with pytest.raises(RuntimeError, match="allocate memory"):
        step(0)


def test_a_weight_of_an_unknown_name_is_never_dropped_in_silence(roberta, tmp_path):
    with pytest.raises(KeyError, match="renamed"):
        load_stage("mlm", roberta, recipe=Recipe()).trainable.save({"renamed": torch.zeros(1)}, tmp_path)


def test_the_rate_rises_and_falls_as_transformers_does_but_wastes_no_step():
    recipe = Recipe(learning_rate=2, warmup=0.2, schedule="linear")
    [factor] = get_linear_schedule_with_warmup(torch.optim.SGD([torch.zeros(1)]), 4, 20).lr_lambdas
    expected = [2 * factor(step) for step in (1, 2, 3, 4, *range(4, 20))]
    assert [rate_at(recipe, step, 20) for step in range(1, 21)] == pytest.approx(expected)
    assert {rate_at(Recipe(), step, 20) for step in range(1, 21)} == {1e-5}
    assert rate_at(Recipe(warmup=1, schedule="linear"), 1, 1) == 1e-5


def test_a_gradient_is_clipped_and_only_matrices_decay(roberta):
    def step(**settings):
        stage = load_stage("mlm", roberta, recipe=Recipe())
        batch = [stage.examples(encoding, Random(0))[0] for encoding in stage.read(questions()[:5])]
        SharedOptimizer(stage.trainable, Recipe(learning_rate=0.1, **settings), DistributedContext()).step(batch)
        return list(stage.trainable.trained_weights().values())

    def length(weights):
        return torch.cat([weight.grad.flatten() for weight in weights]).norm().item()

    plain, start = step(), load_stage("mlm", roberta, recipe=Recipe()).trainable.trained_weights().values()
    assert length(plain) > 0.1 and length(step(clip_norm=0.01)) == pytest.approx(0.01, rel=1e-3)
    for before, after, decayed in zip(start, plain, step(weight_decay=0.5), strict=True):
        torch.testing.assert_close(after - decayed, 0.05 * before * (before.ndim > 1), atol=1e-6, rtol=0)


@pytest.mark.parametrize(("rows", "budget"), [(4, 10_000), (4, 1), (0, 10_000)], ids=["one pass", "many", "no share"])
def test_each_gradient_is_sent_once_when_it_is_complete_and_most_before_the_pass_ends(
    roberta, monkeypatch, rows, budget
):
    def gradients(dist):
        stage = load_stage("mlm", roberta, recipe=Recipe())
        stage.trainable.token_budget = budget
        examples = [stage.examples(encoding, Random(0))[0] for encoding in stage.read(questions()[:4])]
        monkeypatch.setattr(dist, "share", lambda batch: batch[:rows])
        weights = list(stage.trainable.trained_weights().values())
        weights[0].register_post_accumulate_grad_hook(lambda _: events.append("embeddings"))
        loss = SharedOptimizer(stage.trainable, Recipe(learning_rate=0), dist).step(examples)
        return torch.cat([torch.tensor([loss]), *(weight.grad.flatten() for weight in weights)])

    def as_if_the_other_worker_had_the_same(tensor):
        events.append("sent")
        sent = tensor.clone()
        return mock.Mock(wait=lambda: tensor.copy_(2 * sent))

    events, (alone, shared) = [], (DistributedContext(), DistributedContext())
    monkeypatch.setattr("recam.training.gradients.BUCKET_NUMBERS", 2000)
    shared.size, shared.start_sum = 2, as_if_the_other_worker_had_the_same
    torch.testing.assert_close(2 * gradients(alone), gradients(shared))
    assert events.count("sent") == 16 and (not rows or events[-4:] == ["sent", "embeddings", "sent", "sent"])
