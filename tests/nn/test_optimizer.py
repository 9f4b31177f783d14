from random import Random

import pytest
import torch
from transformers import AutoModelForMaskedLM

from recam.nn.optimizer import SharedOptimizer, Team
from recam.settings import Recipe
from tests.helpers import load_stage, questions


@pytest.mark.parametrize("architecture", ["roberta", "bert"])
@pytest.mark.parametrize("budget", [1, 10_000])
def test_a_step_has_the_gradients_of_transformers_own_loss(request, architecture, budget):
    folder = request.getfixturevalue(architecture)
    stage = load_stage("mlm", folder, recipe=Recipe())
    stage.encoder.token_budget = budget
    batch = [stage.examples(reading, Random(0))[0] for reading in stage.read(questions()[:5])]
    loss = SharedOptimizer(stage.encoder, 1e-3, Team()).step(batch)

    model, losses = AutoModelForMaskedLM.from_pretrained(folder), []
    for example in batch:
        labels = torch.full((1, len(example.input.ids)), -100)
        labels[0, list(example.input.wanted)] = torch.tensor(example.targets)
        losses.append(model(torch.tensor([example.input.ids]), labels=labels).loss)
    expected = torch.stack(losses).mean()
    expected.backward()
    assert loss == pytest.approx(expected.item(), abs=1e-4)
    gradients = {name: weight.grad for name, weight in stage.encoder.trained_weights().items()}
    reference = {name: weight.grad for name, weight in model.named_parameters()}
    torch.testing.assert_close(gradients, reference, atol=1e-4, rtol=1e-4)
