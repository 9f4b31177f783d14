"""The tuned path's logic with real numbers on the CPU, and the whole of it where there is a GPU."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from threading import Barrier, Event
from unittest import mock

import pytest
import torch
import transformers as hf
from transformers import AutoModelForMaskedLM

from recam.core.errors import TunedPathError
from recam.core.formats import Recipe, RowFormat, SystemSpec
from recam.core.options import LoadOptions
from recam.core.records import Answer
from recam.inference.choose import choose_settings
from recam.inference.predict import RowPredictor
from recam.models import attention, compiled, startup_check
from recam.models.linear import FrozenLinear
from recam.models.runtime import Runtime
from recam.models.seq2seq.beam_cache import BeamCache
from recam.models.seq2seq.beam_search import BeamSearch
from recam.models.summarize.summary_model import SummaryModel
from recam.systems import chain
from tests import tiny
from tests.counts import flash_as_documented
from tests.helpers import BF16, FP32, as_it_is, load_stage, option_scores, questions

ROWS = questions()[:12]
PASSAGES = [row.passage for row in ROWS]
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def scores(stage):
    return option_scores(stage, stage.read(ROWS))


def gradient(stage):
    sum(stage.trainable.losses([stage.examples(encoding, None)[0] for encoding in stage.read(ROWS)])).backward()
    return torch.cat([weight.grad.flatten().cpu() for weight in stage.trainable.trained_weights().values()])


@pytest.fixture
def like_a_gpu(monkeypatch):
    """Makes runtimes that take a GPU's branches. A CUDA graph is played by running its step again."""
    monkeypatch.setattr(compiled.CudaGraphRunner, "_record", lambda _, step: step)
    monkeypatch.setattr(attention, "_flash", flash_as_documented)

    def make(base=FP32, flash=True):
        runtime = replace(base, tuned_gpu=True)
        vars(runtime)["has_flash_attention"] = flash
        return runtime

    return make


@pytest.mark.parametrize("flash", [True, False], ids=["fixed shapes", "padded attention"])
def test_scores_gradients_and_summaries_are_those_of_the_cpus_path(roberta, pegasus, t5, like_a_gpu, flash):
    runtime = like_a_gpu(flash=flash)
    for measure, recipe in ((scores, None), (gradient, Recipe()), (gradient, Recipe(top_layers=1, loss="options"))):
        tuned, plain = (measure(load_stage("mlm", roberta, runtime=one, recipe=recipe)) for one in (runtime, FP32))
        torch.testing.assert_close(tuned, plain, atol=1e-4, rtol=1e-3 if recipe else 0)
    for folder in (pegasus, t5):
        assert SummaryModel(folder, runtime).summarize(PASSAGES) == SummaryModel(folder, FP32).summarize(PASSAGES)
    assert "fallback" not in runtime.describe()


def test_rounding_in_bf16_passes_the_check(roberta, pegasus, t5, like_a_gpu):
    runtime = like_a_gpu(BF16)
    for name, recipe in (("mlm", None), ("mlm", Recipe()), ("classifier", Recipe(top_layers=2))):
        assert load_stage(name, roberta, runtime=runtime, recipe=recipe).model.own_layers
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
        mock.patch.object(compiled.CudaGraphRunner, "_record", side_effect=RuntimeError("capture failed")),
        mock.patch.object(compiled.CudaGraphRunner, "_record", return_value=lambda: None),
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


def test_many_rows_go_in_groups_and_come_back_in_order(roberta, monkeypatch):
    system = SystemSpec(name="mlm", stages=[load_stage("mlm", roberta).processor.spec], summarizer=None)
    scorer = chain.Scorer(as_it_is, FP32)
    expected, [pipeline] = scorer.answer(system, ROWS), scorer._stages.values()
    monkeypatch.setattr(chain, "GPU_GROUP_ROWS", 5)
    monkeypatch.setattr(scorer, "runtime", mock.Mock(on_cpu=False))
    with mock.patch.object(pipeline, "read", wraps=pipeline.read) as read:
        answers = scorer.answer(system, ROWS)
    assert sorted(len(call.args[0]) for call in read.call_args_list) == [2, 5, 5]
    torch.testing.assert_close(*([one.probabilities for one in own] for own in (answers, expected)), atol=1e-5, rtol=0)


def test_a_step_is_recorded_only_on_a_thread_that_has_run_it(monkeypatch):
    calls = []
    monkeypatch.setattr(compiled.CudaGraphRunner, "_record", lambda self, step: partial(calls.append, "replayed"))
    replayed = partial(compiled.CudaGraphRunner(replace(FP32, tuned_gpu=True)), calls.append, "run")
    with ThreadPoolExecutor(1) as other:
        replayed()
        other.submit(replayed).result()
        replayed()
        other.submit(replayed).result()
    assert calls == ["run", "run", "replayed", "replayed"]


@pytest.mark.parametrize(
    ("results", "calls"),
    [([2] * 4, 4), ([OSError("no compiler")], 1), ([0], 1), ([2, 2, RuntimeError("another shape")], 3)],
    ids=["right", "failing", "wrong", "failing later"],
)
def test_compiled_code_is_kept_only_while_it_works_and_a_failure_is_recorded(monkeypatch, results, calls):
    ones, runtime = torch.ones(2, 3), replace(FP32, tuned_gpu=True, compile_at_once=True)
    fast = mock.Mock(side_effect=[one if isinstance(one, Exception) else one * ones for one in results])
    monkeypatch.setattr(torch, "compile", lambda function, dynamic: fast)
    double = compiled.LazyCompile(lambda rows: 2 * rows, runtime)
    assert ([double(ones).mean() for _ in range(3)], fast.call_count) == ([2] * 3, calls)
    assert runtime.describe().get("fallback", "").startswith("compilation failed") == (calls < 4)


def test_the_first_large_batch_starts_a_compilation_and_work_goes_on_beside_it(monkeypatch):
    may_finish, fast = Event(), mock.Mock(side_effect=lambda rows: 2 * rows)
    monkeypatch.setattr(torch, "compile", lambda function, dynamic: may_finish.wait(60) and fast)
    double, large = compiled.LazyCompile(lambda rows: 2 * rows, replace(FP32, tuned_gpu=True)), torch.ones(5000, 3)
    double(large)  # as in the check at loading
    double.allow()
    double(torch.ones(2, 3))
    assert double.compiler is None
    assert [double(large).mean() for _ in range(2)] == [2, 2] and double.compiler.is_alive() and not fast.called
    may_finish.set()
    double.compiler.join()
    assert (double(large).mean(), fast.call_count) == (2, 2)


def test_each_runner_captures_its_graphs_on_a_stream_of_its_own(monkeypatch):
    monkeypatch.setattr(torch, "cuda", cuda := mock.MagicMock(Stream=object))
    for runner in [compiled.CudaGraphRunner(replace(FP32, tuned_gpu=True)) for _ in range(2)]:
        for shape in (1, 1, 2, 2):
            runner(lambda _: None, shape)
    first, second, third, fourth = (call.args[2] for call in cuda.graph.call_args_list)
    assert first is second and third is fourth and first is not third


def test_in_bf16_the_products_kernel_applies_the_gelu():
    layer, inputs = torch.nn.Linear(8, 16).requires_grad_(False), torch.randn(2, 3, 8)
    fused = FrozenLinear(replace(BF16, device=torch.device("meta"), tuned_gpu=True), layer, activation="gelu")
    fused._weight, fused._bias = layer.weight.bfloat16(), layer.bias.bfloat16()
    with mock.patch.object(torch, "_addmm_activation", wraps=torch._addmm_activation) as kernel:
        torch.testing.assert_close(fused(inputs).float(), torch.nn.functional.gelu(layer(inputs)), atol=0.03, rtol=0)
    assert kernel.call_count == 1


@pytest.mark.parametrize("factor", [0, -1], ids=["zeros", "a wrong sign"])
def test_wrong_gradients_fail_however_far_transformers_own_rounding_strays(roberta, like_a_gpu, monkeypatch, factor):
    def scaled_gradients(*given):
        result = flash_as_documented(*given)
        return factor * result + (1 - factor) * result.detach()

    monkeypatch.setattr(startup_check, "_rounding", lambda runtime: 3)
    monkeypatch.setattr(attention, "_flash", scaled_gradients)
    assert not load_stage(
        "mlm", roberta, runtime=(runtime := like_a_gpu()), recipe=Recipe(top_layers=1)
    ).model.own_layers
    assert "gave gradients that are off" in runtime.describe()["fallback"]


def test_the_text_of_the_check_does_not_repeat(roberta):
    [longest, *_] = startup_check._rows(load_stage("mlm", roberta).model.tokenizer, 512)
    runs = [tuple(longest[start : start + 12]) for start in range(500)]
    assert len(longest) == 512 and len(set(runs)) == len(runs)


def test_a_predictor_on_a_gpu_has_two_groups_at_work(roberta):
    both = Barrier(2, timeout=60)

    def answer(system, rows):
        both.wait()
        return [Answer(0, (1.0,), str(row.row), False) for row in rows]

    scorer = mock.Mock(answer=answer, runtime=mock.Mock(on_cpu=False))
    predictor = RowPredictor(choose_settings(LoadOptions(model=str(roberta))), scorer, RowFormat())
    rows = [replace(ROWS[0], row=number) for number in range(512)]
    assert [int(answer.decided_by) for answer in predictor.answer(rows)] == list(range(512))


def test_only_the_picked_scores_outlive_a_batch(t5):
    stage = load_stage("t5", t5)
    with mock.patch.object(torch, "cat", wraps=torch.cat) as cat:
        stage.answer(stage.read(ROWS))
    assert all(one.untyped_storage().nbytes() == one.nbytes for one in cat.call_args.args[0])


@needs_gpu
@pytest.mark.parametrize("compile_at_once", [False, True])
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("bf16", 0.15)])
def test_scores_on_a_gpu_equal_the_cpus(roberta, precision, tolerance, compile_at_once):
    tuned = load_stage(
        "mlm", roberta, runtime=replace(Runtime.choose(True, precision), compile_at_once=compile_at_once)
    )
    assert tuned.model.own_layers
    torch.testing.assert_close(scores(tuned), scores(load_stage("mlm", roberta)), atol=tolerance, rtol=0)


@needs_gpu
def test_gradients_on_a_gpu_point_the_way_of_the_cpus(roberta):
    tuned, plain = (
        load_stage("mlm", roberta, runtime=one, recipe=Recipe()) for one in (Runtime.choose(True, "bf16"), FP32)
    )
    assert tuned.model.own_layers and torch.cosine_similarity(gradient(tuned), gradient(plain), 0) > 0.99
