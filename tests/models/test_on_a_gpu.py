"""Check every system on a real GPU against the CPU."""

from random import Random

import pytest
import torch

from recam.core.formats import Recipe
from recam.models import fine_tuning
from recam.models.runtime import Runtime
from recam.models.summarize.summary_model import SummaryModel
from recam.systems import STAGES
from recam.training.optimizer import DistributedContext, SharedOptimizer
from tests.helpers import FP32, load_stage, option_scores, questions, training_steps

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

ROWS = questions()[:12]
FIXTURES = {"model": "roberta", "language_model": "gpt2", "summarizer": "t5"}
STAGES_AND_MODELS = [
    *((name, FIXTURES.get(kind.model, kind.model)) for name, kind in STAGES.items() if name != "top5-cosine"),
    ("mlm", "bert"),
    ("likelihood", "t5"),
]


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("bf16", 0.15)])
def test_scores_equal_the_cpus(roberta, precision, tolerance):
    runtime = Runtime.choose(True, precision)
    tuned, plain = load_stage("mlm", roberta, runtime=runtime), load_stage("mlm", roberta, runtime=FP32)
    assert tuned.model.layers.runtime.triton == runtime.has_triton and not runtime.fallbacks
    torch.testing.assert_close(
        *(option_scores(stage, stage.read(ROWS)) for stage in (tuned, plain)), atol=tolerance, rtol=0
    )


@pytest.mark.parametrize(("name", "model"), STAGES_AND_MODELS)
def test_each_stage_has_the_cpus_loss_and_learns(request, name, model):
    folder = request.getfixturevalue(model)
    recipe, losses = Recipe(**{**STAGES[name].recipe, "learning_rate": 1e-3}), []
    for runtime in (FP32, Runtime.choose(True, "auto")):
        torch.manual_seed(0)
        stage = load_stage(name, folder, runtime=runtime, recipe=recipe)
        encodings = stage.prepare(stage.read(ROWS))
        examples = [example for encoding in encodings for example in stage.examples(encoding, Random(0))]
        optimizer = SharedOptimizer(stage.trainable, recipe, DistributedContext())
        losses.append([optimizer.step(examples) for _ in range(1 if runtime is FP32 else 8)])
    [expected], on_gpu = losses
    assert on_gpu[0] == pytest.approx(expected, rel=0.03) and on_gpu[-1] < on_gpu[0] and not runtime.fallbacks
    assert all(0 <= row.accuracy <= 1 and row.loss < 1e3 for row in stage.metrics(encodings))


@pytest.mark.parametrize("settings", [{}, {"loss": "options", "hard_negatives": 1, "top_layers": 1}], ids=str)
def test_gradients_point_the_way_of_the_cpus(roberta, settings):
    recipe = Recipe(learning_rate=0, **settings)
    tuned, plain = (
        load_stage("mlm", roberta, runtime=runtime, recipe=recipe) for runtime in (Runtime.choose(True, "auto"), FP32)
    )
    assert tuned.model.uses_our_layers
    for (loss, gradient), (expected_loss, expected) in zip(
        *(training_steps(stage, ROWS) for stage in (tuned, plain)), strict=True
    ):
        assert loss == pytest.approx(expected_loss, abs=0.1) and torch.cosine_similarity(gradient, expected, 0) > 0.99


def test_a_replayed_step_drops_out_what_the_step_itself_would(roberta, monkeypatch):
    """A resumed run has recorded fewer graphs than an unbroken one, and must end alike."""
    results = []
    for share in (1, 0):
        monkeypatch.setattr(fine_tuning, "_GRAPHED_SHARE", share)
        stage = load_stage("mlm", roberta, runtime=Runtime.choose(True, "auto"), recipe=Recipe(learning_rate=0))
        stage.trainable.set_dropout(True)
        results.append(training_steps(stage, ROWS))
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-2)
    losses = [loss for loss, _ in results[0]]
    assert len(set(losses)) == len(losses)


@pytest.mark.parametrize("model", ["pegasus", "t5"])
def test_summaries_equal_the_cpus_in_fp32_and_pass_their_check_in_bf16(request, model):
    folder, passages = request.getfixturevalue(model), [row.passage for row in ROWS]
    exact, usual = Runtime.choose(True, "fp32"), Runtime.choose(True, "auto")
    assert SummaryModel(folder, exact).summarize(passages) == SummaryModel(folder, FP32).summarize(passages)
    assert len(SummaryModel(folder, usual).summarize(passages)) == len(passages)
    assert not exact.fallbacks + usual.fallbacks
