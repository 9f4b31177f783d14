"""Check the logic of the tuned GPU path with real numbers on the CPU."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch
import transformers as hf
from transformers import AutoModelForMaskedLM

from recam.core.errors import TunedPathError
from recam.core.formats import Recipe
from recam.models import attention, cuda_graphs, fine_tuning, startup_check
from recam.models.linear import ACTIVATIONS, FrozenLinear
from recam.models.runtime import Runtime
from recam.models.seq2seq.beam_cache import BeamCache
from recam.models.seq2seq.beam_search import BeamSearch
from recam.models.summarize.summary_model import SummaryModel
from tests import tiny
from tests.counts import flash_as_documented
from tests.helpers import BF16, FP32, load_stage, option_scores, questions, training_steps

ROWS = questions()[:12]
PASSAGES = [row.passage for row in ROWS]


def scores(stage):
    return option_scores(stage, stage.read(ROWS))


def gradient(stage):
    sum(stage.trainable.losses([stage.examples(encoding, None)[0] for encoding in stage.read(ROWS)])).backward()
    return torch.cat([weight.grad.flatten().cpu() for weight in stage.trainable.trained_weights().values()])


@pytest.fixture
def like_a_gpu(monkeypatch):
    """Return a function that makes runtimes which take a GPU's branches. A CUDA graph just runs its step again."""
    monkeypatch.setattr(cuda_graphs.CudaGraphRunner, "_record", lambda _, step: step)
    monkeypatch.setattr(attention, "_flash", flash_as_documented)

    def make(base=FP32, flash=True, triton=False):
        runtime = replace(base, tuned_gpu=True)
        vars(runtime).update(has_flash_attention=flash, has_triton=triton)
        return runtime

    return make


@pytest.mark.parametrize("flash", [True, False], ids=["fixed shapes", "padded attention"])
def test_scores_gradients_and_summaries_are_those_of_the_cpus_path(roberta, pegasus, t5, like_a_gpu, flash):
    runtime = like_a_gpu(flash=flash)
    for measure, recipe in ((scores, None), (gradient, Recipe()), (gradient, Recipe(top_layers=1, loss="options"))):
        tuned = measure(load_stage("mlm", roberta, runtime=runtime, recipe=recipe))
        plain = measure(load_stage("mlm", roberta, runtime=FP32, recipe=recipe))
        torch.testing.assert_close(tuned, plain, atol=1e-4, rtol=1e-3 if recipe else 0)
    for folder in (pegasus, t5):
        assert SummaryModel(folder, runtime).summarize(PASSAGES) == SummaryModel(folder, FP32).summarize(PASSAGES)
    assert "fallback" not in runtime.describe()


def test_rounding_in_bf16_passes_the_check(roberta, pegasus, t5, like_a_gpu):
    runtime = like_a_gpu(BF16)
    for name, recipe in (("mlm", None), ("mlm", Recipe()), ("classifier", Recipe(top_layers=2))):
        assert load_stage(name, roberta, runtime=runtime, recipe=recipe).model.uses_our_layers
    for folder in (pegasus, t5):
        assert isinstance(SummaryModel(folder, runtime).search, BeamSearch)


def test_a_t5_whose_heads_do_not_divide_its_width_passes_the_check(like_a_gpu, tmp_path):
    tokenizer = tiny.sentencepiece_tokenizer()
    shape = {"d_model": 16, "d_kv": 8, "num_heads": 3, "d_ff": 16, "num_layers": 1, "decoder_start_token_id": 0}
    tiny.save(hf.T5ForConditionalGeneration, hf.T5Config(vocab_size=len(tokenizer), **shape), tokenizer, tmp_path)
    assert isinstance(SummaryModel(tmp_path, like_a_gpu()).search, BeamSearch)


def across_sequences(query, key, value, bounds, longest, dropout):
    return flash_as_documented(query, key, value, bounds[[0, -1]], len(query), dropout)


def without_gradients_for_keys(query, key, *others):
    return flash_as_documented(query, key.detach() + 0 * key, *others)


def spoilt_by_many_rows(query, key, value, bounds, *others):
    return flash_as_documented(query, key, value, bounds, *others) * (0 if bounds.diff().count_nonzero() > 6 else 1)


def spoilt_by_dropout(*given):
    return flash_as_documented(*given) * (torch.nan if given[-1] else 1)


@pytest.mark.parametrize("base", [FP32, BF16], ids=["fp32", "bf16"])
@pytest.mark.parametrize(
    ("kernel", "recipe", "reason"),
    [
        (mock.Mock(side_effect=RuntimeError("no kernel image")), None, "failed: no kernel image"),
        (across_sequences, None, "gave attention's results that are off by"),
        (spoilt_by_many_rows, None, "gave states in a full batch that are off by"),
        (without_gradients_for_keys, Recipe(), "gave gradients that are off"),
        (spoilt_by_dropout, Recipe(), "gave gradients that are not finite with dropout"),
    ],
)
def test_layers_that_fail_or_disagree_give_way_to_transformers(roberta, like_a_gpu, base, kernel, recipe, reason):
    runtime, measure = like_a_gpu(base), gradient if recipe else scores
    with mock.patch.object(attention, "_flash", kernel):
        actual = measure(load_stage("mlm", roberta, runtime=runtime, recipe=recipe))
    expected = measure(load_stage("mlm", roberta, runtime=replace(base, differentiable=True), recipe=recipe))
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=0)
    assert runtime.describe()["fallback"].startswith(f"the tuned path for RoBERTa {reason}")


@pytest.mark.parametrize("base", [FP32, BF16], ids=["fp32", "bf16"])
@pytest.mark.parametrize(
    "fault",
    [
        mock.patch.object(cuda_graphs.CudaGraphRunner, "_record", side_effect=RuntimeError("capture failed")),
        mock.patch.object(cuda_graphs.CudaGraphRunner, "_record", return_value=lambda: None),
        mock.patch.object(BeamCache, "keep_sources", return_value=None),
    ],
    ids=["no graph", "a graph that does nothing", "no passage"],
)
def test_a_search_that_fails_or_disagrees_gives_way_to_generate(pegasus, like_a_gpu, base, fault):
    runtime = like_a_gpu(base)
    with fault:
        summaries = SummaryModel(pegasus, runtime).summarize(PASSAGES[:2])
    assert summaries == SummaryModel(pegasus, replace(base, differentiable=True)).summarize(PASSAGES[:2])
    assert runtime.describe()["fallback"].startswith("the tuned path for summaries")


def test_without_a_c_compiler_for_triton_our_layers_run_on_torchs_kernels(roberta, pegasus, like_a_gpu, monkeypatch):
    runtime = like_a_gpu(triton=True)
    monkeypatch.setattr(Runtime, "kernels", mock.PropertyMock(side_effect=RuntimeError("Failed to find C compiler")))
    stage, summarizer = load_stage("mlm", roberta, runtime=runtime), SummaryModel(pegasus, runtime)
    assert stage.model.uses_our_layers and isinstance(summarizer.search, BeamSearch)
    torch.testing.assert_close(scores(stage), scores(load_stage("mlm", roberta)), atol=1e-4, rtol=0)
    assert runtime.fallbacks == [
        f"Triton's kernels for {name} failed: Failed to find C compiler" for name in ("RoBERTa", "summaries")
    ]


@pytest.mark.parametrize("settings", [{}, {"loss": "options", "hard_negatives": 1, "label_smoothing": 0.1}], ids=str)
def test_replayed_training_steps_read_their_own_rows(roberta, like_a_gpu, monkeypatch, settings):
    recorded, recipe = [], Recipe(learning_rate=0, **settings)
    monkeypatch.setattr(cuda_graphs.CudaGraphRunner, "_record", lambda _, step: recorded.append(step) or step)
    monkeypatch.setattr(fine_tuning, "_GRAPHED_SHARE", 1)
    tuned = training_steps(load_stage("mlm", roberta, runtime=like_a_gpu(), recipe=recipe), ROWS)
    plain = training_steps(load_stage("mlm", roberta, runtime=FP32, recipe=recipe), ROWS)
    torch.testing.assert_close(tuned, plain, atol=1e-4, rtol=1e-3)
    assert 0 < len(recorded) < 4


def test_graphs_start_again_in_new_memory_when_a_larger_step_is_recorded(monkeypatch):
    monkeypatch.setattr(torch, "cuda", cuda := mock.MagicMock(graph_pool_handle=iter("abc").__next__))
    runner = cuda_graphs.CudaGraphRunner(replace(FP32, tuned_gpu=True))
    for size in (2, 2, 1, 1, 2, 3, 3, 2, 3, 2):
        runner(lambda _: None, size, size)
    assert [call.args[1] for call in cuda.graph.call_args_list] == ["a", "a", "b", "b"]


def test_a_fault_that_spoils_the_device_is_passed_up_to_the_job(roberta, like_a_gpu, monkeypatch):
    def illegal_access(*_):
        monkeypatch.setattr(torch, "rand", mock.Mock(side_effect=RuntimeError("CUDA error")))
        raise RuntimeError("an illegal memory access")

    monkeypatch.setattr(attention, "_flash", illegal_access)
    with pytest.raises(TunedPathError, match=r"an illegal memory access\. Pass --no-tuned-gpu"):
        load_stage("mlm", roberta, runtime=like_a_gpu())


def test_no_kernel_comes_from_the_hub(bert):
    with mock.patch.object(AutoModelForMaskedLM, "from_pretrained", wraps=AutoModelForMaskedLM.from_pretrained) as load:
        load_stage("mlm", bert)
    assert load.call_args.kwargs["use_kernels"] is False


def test_a_step_is_recorded_only_on_a_thread_that_has_run_it(monkeypatch):
    calls = []
    monkeypatch.setattr(cuda_graphs.CudaGraphRunner, "_record", lambda self, step: partial(calls.append, "replayed"))
    replayed = partial(cuda_graphs.CudaGraphRunner(replace(FP32, tuned_gpu=True)), calls.append, "run")
    with ThreadPoolExecutor(1) as other:
        replayed()
        other.submit(replayed).result()
        replayed()
        other.submit(replayed).result()
    assert calls == ["run", "run", "replayed", "replayed"]


def test_each_runner_captures_its_graphs_on_a_stream_of_its_own(monkeypatch):
    monkeypatch.setattr(torch, "cuda", cuda := mock.MagicMock(Stream=object))
    for runner in [cuda_graphs.CudaGraphRunner(replace(FP32, tuned_gpu=True)) for _ in range(2)]:
        for shape in (1, 1, 2, 2):
            runner(lambda _: None, shape)
    first, second, third, fourth = (call.args[2] for call in cuda.graph.call_args_list)
    assert first is second and third is fourth and first is not third


@pytest.mark.parametrize("activation", ["gelu", "relu"])
def test_in_bf16_the_products_kernel_applies_the_activation(activation):
    layer, inputs = torch.nn.Linear(8, 16).requires_grad_(False), torch.randn(2, 3, 8)
    fused = FrozenLinear(replace(BF16, device=torch.device("meta"), tuned_gpu=True), layer, activation=activation)
    fused._weight, fused._bias = layer.weight.bfloat16(), layer.bias.bfloat16()
    with mock.patch.object(torch, "_addmm_activation", wraps=torch._addmm_activation) as kernel:
        torch.testing.assert_close(fused(inputs).float(), ACTIVATIONS[activation](layer(inputs)), atol=0.03, rtol=0)
    assert kernel.call_count == 1


@pytest.mark.parametrize("factor", [0, -1], ids=["zeros", "a wrong sign"])
def test_wrong_gradients_fail_however_far_transformers_own_rounding_strays(roberta, like_a_gpu, monkeypatch, factor):
    def scaled_gradients(*given):
        result = flash_as_documented(*given)
        return factor * result + (1 - factor) * result.detach()

    monkeypatch.setattr(startup_check, "_rounding", lambda runtime: 3)
    monkeypatch.setattr(attention, "_flash", scaled_gradients)
    runtime = like_a_gpu()
    assert not load_stage("mlm", roberta, runtime=runtime, recipe=Recipe(top_layers=1)).model.uses_our_layers
    assert "gave gradients that are off" in runtime.describe()["fallback"]


def test_the_text_of_the_check_does_not_repeat(roberta):
    [longest, *_] = startup_check._rows(load_stage("mlm", roberta).model.tokenizer, 512)
    runs = [tuple(longest[start : start + 12]) for start in range(500)]
    assert len(longest) == 512 and len(set(runs)) == len(runs)


def test_only_the_picked_scores_outlive_a_batch(t5):
    stage = load_stage("t5", t5)
    with mock.patch.object(torch, "cat", wraps=torch.cat) as cat:
        stage.answer(stage.read(ROWS))
    assert all(tensor.untyped_storage().nbytes() == tensor.nbytes for tensor in cat.call_args.args[0])
