from dataclasses import replace

import pytest
import torch

from recam.core.formats import Recipe
from recam.models.int8 import Int8Linear, has_fast_int8
from tests.helpers import BF16, FP32, downloaded, first_words, load_stage, option_scores, questions

pytestmark = pytest.mark.skipif(not has_fast_int8(), reason="this CPU has no fast int8")
ROWS = questions()[:16]


def scores(stage, int8, rows=ROWS):
    stage = stage.with_spec(stage.processor.spec, first_words, int8)
    found = torch.tensor(option_scores(stage, stage.read(rows)))
    return found - found.mean(1, keepdim=True)


@pytest.mark.parametrize("base", [FP32, BF16], ids=["fp32", "bf16"])
def test_scores_are_near_the_usual_ones_and_those_stay_as_they_are(roberta, base):
    stage = load_stage("mlm", roberta, runtime=base.for_fast())
    exact = scores(stage, False)
    assert exact.equal(scores(load_stage("mlm", roberta, runtime=base), False))
    assert 0 < (scores(stage, True) - exact).std() < 0.15 * exact.std()


@pytest.mark.slow
def test_real_weights_with_their_outliers_keep_their_scores():
    stage = load_stage("mlm", downloaded("FacebookAI/roberta-base"), max_tokens=64, runtime=FP32.for_fast())
    unseen = questions()[-12:]
    assert (scores(stage, True, unseen) - scores(stage, False, unseen)).std() < 0.3


def test_a_rows_scores_depend_neither_on_its_batch_nor_on_the_threads_that_loaded_the_model(roberta):
    usual = torch.get_num_threads()
    torch.set_num_threads(usual + 1)
    try:
        other = load_stage("mlm", roberta, runtime=FP32.for_fast())
    finally:
        torch.set_num_threads(usual)
    together = scores(load_stage("mlm", roberta, runtime=FP32.for_fast()), True)
    torch.testing.assert_close(torch.cat([scores(other, True, [row]) for row in ROWS]), together, atol=1e-4, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_input_far_beyond_the_sample_is_clipped_and_keeps_its_sign(dtype):
    layer = torch.nn.Linear(4, 4, dtype=torch.float32)
    layer.weight.data, layer.bias.data = torch.eye(4), torch.zeros(4)
    quantized = Int8Linear(dtype, layer)
    quantized(torch.tensor([[-1.0] * 4, [1.0] * 4], dtype=dtype))
    assert quantized(torch.tensor([[0.5, 20, 1e6, -20]], dtype=dtype))[0].tolist() == pytest.approx(
        [0.5, 1, 1, -1], abs=0.02
    )


def test_only_our_own_layers_on_a_cpu_have_int8(roberta, bert):
    assert load_stage("mlm", bert, runtime=FP32.for_fast()).model.int8_layers is None
    assert load_stage("mlp", roberta, runtime=FP32.for_fast(), recipe=Recipe()).model.int8_layers is None
    assert not replace(FP32, device=torch.device("meta")).for_fast().int8
