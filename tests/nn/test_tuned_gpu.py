"""What --tuned-gpu switches on. Its logic is tested on the CPU, and the whole of it where there is a GPU."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import pairwise

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from recam.nn import attention, compiled
from recam.nn.runtime import Runtime
from recam.settings import Precision, Recipe
from recam.summarize.generator import Generator
from tests.helpers import FP32, load_stage, questions

ROWS = questions()[:12]
PASSAGES = [row.passage for row in ROWS]
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def scores(stage):
    return [row.options for row in stage.score(stage.read(ROWS))]


def test_the_varlen_kernel_is_given_the_bounds_of_each_sequence(roberta, pegasus, monkeypatch):
    calls = []

    def as_documented(query, key, value, query_bounds, key_bounds, longest_query, longest_key):
        assert query_bounds.dtype == key_bounds.dtype == torch.int32
        assert (longest_query, longest_key) == (query_bounds.diff().max(), key_bounds.diff().max())
        calls.append(len(query_bounds) - 1)
        query, key, value = (one.transpose(0, 1) for one in (query, key, value))
        bounds = zip(pairwise(query_bounds), pairwise(key_bounds), strict=True)
        parts = [scaled_dot_product_attention(query[:, a:b], key[:, c:d], value[:, c:d]) for (a, b), (c, d) in bounds]
        return torch.cat(parts, 1).transpose(0, 1)

    expected = scores(load_stage("mlm", roberta)), Generator(pegasus, FP32).summarize(PASSAGES)
    monkeypatch.setattr(attention, "varlen_attn", as_documented)
    monkeypatch.setattr(Runtime, "has_varlen", True)
    torch.testing.assert_close(scores(load_stage("mlm", roberta)), expected[0], atol=1e-4, rtol=0)
    assert Generator(pegasus, FP32).summarize(PASSAGES) == expected[1]
    assert max(calls) > 1


def test_attention_in_one_padded_call_equals_that_by_sequence():
    query, key, value = torch.randn(4, 8), torch.randn(10, 8), torch.randn(10, 8)
    padded, looped = (
        attention.Packing([1, 2, 1], [3, 6, 1], runtime).attend(query, key, value, heads=2)
        for runtime in (replace(FP32, tuned_gpu=True), FP32)
    )
    torch.testing.assert_close(padded, looped)


def test_a_step_is_recorded_only_on_a_thread_that_has_run_it(monkeypatch):
    calls = []
    monkeypatch.setattr(compiled.Replayed, "_record", lambda self, step: partial(calls.append, "replayed"))
    replayed = partial(compiled.Replayed(replace(FP32, tuned_gpu=True)), calls.append, "run")
    with ThreadPoolExecutor(1) as other:
        replayed()
        other.submit(replayed).result()
        replayed()
        other.submit(replayed).result()
    assert calls == ["run", "run", "replayed", "replayed"]


def test_compilation_waits_for_a_long_job_and_a_failed_one_is_given_up(monkeypatch):
    attempts = []

    def failing(ones):
        attempts.append(ones)
        raise torch._dynamo.exc.TorchDynamoException("no C compiler")

    monkeypatch.setattr(torch, "compile", lambda function, dynamic: failing)
    double = compiled.CompiledWhenRepaid(lambda ones: 2 * ones, replace(FP32, tuned_gpu=True))
    with torch.no_grad():
        assert (double(1), attempts) == (2, [])
        timed = compiled.CompiledWhenRepaid(abs, replace(FP32, tuned_gpu=True, compile_at_once=True))
        assert (timed(-1), attempts.pop()) == (1, -1)
        monkeypatch.setattr(compiled, "REPAID_AFTER_SECONDS", 0)
        assert (double(2), double(3), attempts) == (4, 6, [2])


@needs_gpu
@pytest.mark.parametrize("repaid_after", [1e9, 0])
@pytest.mark.parametrize(("precision", "tolerance"), [(Precision.FP32, 1e-4), (Precision.BF16, 0.15)])
def test_scores_on_a_gpu_equal_the_cpus(roberta, monkeypatch, precision, tolerance, repaid_after):
    monkeypatch.setattr(compiled, "REPAID_AFTER_SECONDS", repaid_after)
    tuned = load_stage("mlm", roberta, runtime=Runtime.choose(True, precision, tuned_gpu=True))
    torch.testing.assert_close(scores(tuned), scores(load_stage("mlm", roberta)), atol=tolerance, rtol=0)


@needs_gpu
def test_gradients_on_a_gpu_point_the_way_of_the_cpus(roberta):
    def gradient(runtime):
        stage = load_stage("mlm", roberta, runtime=runtime, recipe=Recipe())
        inputs = [stage.examples(reading, None)[0].input for reading in stage.read(ROWS)]
        stage.encoder.logits(inputs).logsumexp(-1).sum().backward()
        return torch.cat([weight.grad.flatten().cpu() for weight in stage.encoder.trained_weights().values()])

    tuned = Runtime.choose(True, Precision.BF16, tuned_gpu=True)
    assert torch.cosine_similarity(gradient(tuned), gradient(FP32), 0) > 0.99
