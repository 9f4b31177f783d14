"""Check our kernels against torch. Without a GPU they run in Triton's interpreter, which has no bf16."""

from dataclasses import replace
from itertools import accumulate, pairwise

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from recam.core.formats import Recipe
from recam.models.batching import on_one_thread
from tests.helpers import FP32, colour_rows, load_stage, option_scores, questions, training_steps
from tests.models.test_beam_search import generated, ours, passages, random_model

kernels = pytest.importorskip("recam.models.kernels")
ON_GPU = torch.cuda.is_available()
DEVICE, DTYPE, TOLERANCE = ("cuda", torch.bfloat16, 3e-2) if ON_GPU else ("cpu", torch.float32, 1e-5)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def noise(*shape):
    return torch.randn(shape, device=DEVICE).to(DTYPE)


def assert_near(actual, expected):
    torch.testing.assert_close(actual.double(), expected, atol=TOLERANCE, rtol=TOLERANCE)


def attention(query, key, value, bias):
    return scaled_dot_product_attention(query.double(), key.double(), value.double(), bias.double())


@pytest.mark.parametrize(("width", "keeps_sum"), [(1024, False), (24, True)])
def test_the_sum_is_normalized_and_the_stream_goes_on(width, keeps_sum):
    norm, hidden, branch = torch.nn.LayerNorm(width, device=DEVICE), 5 + noise(2, 3, width).float(), noise(2, 3, width)
    norm.weight.data, norm.bias.data = noise(2, width).float()
    total = hidden + branch
    expected = norm(total).double()
    assert_near(kernels.add_norm(hidden, branch, norm, keeps_sum), expected)
    torch.testing.assert_close(hidden, total if keeps_sum else expected.float(), atol=1e-4, rtol=0)


@pytest.mark.parametrize(("tokens", "width"), [(19, 1024), (1, 24)])
def test_the_sums_gradients_are_torchs(tokens, width):
    norm, hidden, branch = torch.nn.LayerNorm(width, device=DEVICE), noise(tokens, width).float(), noise(tokens, width)
    norm.weight.data, norm.bias.data = noise(2, width).float()
    inputs, upstream = [hidden.requires_grad_(), branch.requires_grad_(), *norm.parameters()], noise(2, tokens, width)
    normed = norm(hidden + branch)
    expected, actual = (
        [*results, *torch.autograd.grad(results, inputs, (upstream[0].float(), upstream[1]))]
        for results in ((normed, normed.to(DTYPE, copy=True)), kernels.add_norm_with_gradients(hidden, branch, norm))
    )
    torch.testing.assert_close(actual, expected, atol=TOLERANCE, rtol=TOLERANCE)


@pytest.mark.filterwarnings("ignore:All-NaN slice")
@pytest.mark.parametrize(("head_width", "has_bias"), [(64, False), (12, True), (128, True)])
def test_packed_sequences_attend_within_themselves(head_width, has_bias):
    bounds = list(accumulate([130, 1, 0, 64, 5], initial=0))
    qkv, bias = noise(bounds[-1], 3, 2, head_width), noise(2, 130, 130)
    if not has_bias:
        bias.zero_()
    qkv[130] = torch.nan  # which must stay in its own sequence
    sent = torch.tensor(bounds, dtype=torch.int32, device=DEVICE)
    attended = kernels.attend_packed(*qkv.unbind(1), sent, 130, bias if has_bias else None)
    for start, stop in pairwise(bounds):
        if stop - start > 1:
            expected = attention(*qkv[start:stop].permute(1, 2, 0, 3), bias[:, : stop - start, : stop - start])
            assert_near(attended[start:stop], expected.transpose(0, 1))


@pytest.mark.parametrize("queries", [1, 8, 20])
def test_only_the_used_part_of_a_cache_is_read(queries):
    used, (key, value), query = [100, 1, 70], noise(2, 3, 2, 100, 16), noise(3, queries, 2, 16).transpose(1, 2)
    bias = noise(3, 1, queries, 100)
    bias[0, ..., :64] = -torch.inf
    for cache in (key, value):
        cache[2, :, 70:] = torch.nan
    attended = kernels.attend_cached(query, key, value, bias, torch.tensor(used, device=DEVICE))
    for row, count in enumerate(used):
        expected = attention(query[row], key[row, :, :count], value[row, :, :count], bias[row, ..., :count])
        assert_near(attended[row], expected)


@pytest.fixture
def with_kernels():
    """Yield a CPU's runtime with our kernels, on one thread, since the interpreter has one state for all."""
    if ON_GPU:
        pytest.skip("Triton's interpreter is off")
    with on_one_thread():
        yield replace(FP32, triton=True)


def test_roberta_gives_the_scores_that_torchs_kernels_give(roberta, with_kernels):
    stages = [load_stage("mlm", roberta, max_tokens=48, runtime=runtime) for runtime in (with_kernels, FP32)]
    actual, expected = (option_scores(stage, stage.read(questions(colour_rows(1)))) for stage in stages)
    assert actual != expected
    torch.testing.assert_close(actual, expected, atol=0.02, rtol=0)  # the residual stream is in fp16


@pytest.mark.parametrize("top_layers", [None, 1])
def test_roberta_has_the_gradients_that_torchs_kernels_give(roberta, with_kernels, top_layers):
    recipe = Recipe(learning_rate=0, top_layers=top_layers)
    stages = [
        load_stage("mlm", roberta, max_tokens=24, runtime=runtime, recipe=recipe) for runtime in (with_kernels, FP32)
    ]
    torch.testing.assert_close(
        *(training_steps(stage, questions(colour_rows(1))) for stage in stages), atol=1e-4, rtol=1e-3
    )


@pytest.mark.slow
@pytest.mark.parametrize("family", ["pegasus", "bart", "flan-t5"])
def test_the_beam_search_gives_generates_tokens(family, with_kernels):
    model, batch, search = random_model(family), passages(2), {"num_beams": 2, "max_length": 6, "min_length": 5}
    assert ours(model, search, with_kernels)(batch) == generated(model, batch, search)
