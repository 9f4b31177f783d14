"""Check our beam search against `generate`, token for token."""

from dataclasses import replace
from functools import cache
from random import Random

import pytest
import torch
import transformers as hf
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.fx.experimental.proxy_tensor import make_fx

from recam.models.cuda_graphs import CudaGraphRunner
from recam.models.runtime import Runtime
from recam.models.seq2seq import beam_search
from recam.models.seq2seq.beam_config import BeamConfig
from recam.models.seq2seq.beam_search import BeamSearch
from recam.models.seq2seq.encoder_decoder import EncoderDecoder
from recam.models.seq2seq.pegasus import Pegasus
from recam.models.seq2seq.t5 import T5
from tests.helpers import BF16, FP32

END, POSITIONS = 1, 100
TOKENS = {"decoder_start_token_id": 0, "pad_token_id": 0, "eos_token_id": END}
SEARCH = {"num_beams": 4, "max_length": 24, "min_length": 3, "no_repeat_ngram_size": 2, "forced_eos_token_id": END}


@cache
def random_model(family, words=300):
    """Return a tiny random model of the family, which ends its summaries at many different lengths."""
    if family in ("t5", "flan-t5"):
        return random_t5(family == "flan-t5", words)
    stacks = {
        f"{stack}_{name}": size
        for stack in ("encoder", "decoder")
        for name, size in {"layers": 2, "attention_heads": 2, "ffn_dim": 32}.items()
    }
    shape = {"vocab_size": words, "d_model": 16, "max_position_embeddings": POSITIONS, "scale_embedding": True}
    config = hf.AutoConfig.for_model(family, init_std=0.3, forced_eos_token_id=None, **shape, **stacks, **TOKENS)
    torch.manual_seed(0)
    model = hf.AutoModelForSeq2SeqLM.from_config(config).eval().requires_grad_(False)
    for name, weight in model.named_parameters():
        if name.endswith("bias") or "norm" in name:
            weight += torch.randn_like(weight) / 5
    model.final_logits_bias[0, END] = {"pegasus": 4, "bart": 2.5}[family] if words > 100 else 1.5
    return model


def random_t5(flan, words):
    """Return a tiny random T5 whose heads together are wider than its states.

    Most of a passage lies beyond the farthest distance that its position bias tells apart.
    """
    shape = {"vocab_size": words, "d_model": 16, "d_kv": 12, "d_ff": 32, "num_heads": 2, "num_layers": 3}
    distances = {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 10}
    kind = {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False} if flan else {}
    torch.manual_seed(0)
    config = hf.T5Config(num_decoder_layers=2, **shape, **distances, **kind, **TOKENS)
    model = hf.T5ForConditionalGeneration(config).eval().requires_grad_(False)
    model.lm_head.weight = torch.nn.Parameter(torch.randn(words, 16) / (2 if flan else 0.5), requires_grad=False)
    model.lm_head.weight[END] *= 2
    for name, weight in model.named_parameters():
        if "relative_attention_bias" in name or "norm" in name:
            weight += torch.randn_like(weight) / (4 if "norm" in name else 0.5)
    return model


def passages(count, seed=0, words=300):
    random = Random(seed)
    return [random.choices(range(2, words), k=random.randint(1, POSITIONS)) for _ in range(count)]


def generated(model, batch, search):
    config = hf.GenerationConfig(**TOKENS, **search)
    return [model.generate(torch.tensor([ids]), generation_config=config)[0].tolist() for ids in batch]


def ours(model, search, runtime=FP32):
    layers = T5 if T5.supports(model.config) else Pegasus
    return BeamSearch(layers(model, runtime), BeamConfig.of(hf.GenerationConfig(**TOKENS, **search)), POSITIONS)


@pytest.mark.slow
@settings(max_examples=40)
@given(
    st.sampled_from(["pegasus", "bart", "t5", "flan-t5"]),
    st.sampled_from([40, 300]),
    st.integers(0, 99),
    st.fixed_dictionaries(
        {"num_beams": st.sampled_from([1, 2, 3, 8]), "max_length": st.integers(8, 20)},
        optional={
            "max_new_tokens": st.integers(6, 12),
            "min_length": st.integers(0, 7),
            "min_new_tokens": st.integers(0, 5),
            "length_penalty": st.sampled_from([-1.0, 0.0, 0.6, 2.0]),
            "early_stopping": st.sampled_from([True, False, "never"]),
            "no_repeat_ngram_size": st.integers(0, 3),
            "forced_bos_token_id": st.just(5),
            "forced_eos_token_id": st.just(END),
        },
    ),
)
def test_any_honoured_settings_give_generates_tokens(family, words, seed, search):
    model, batch = random_model(family, words), passages(3, seed, words)
    assert ours(model, search)(batch) == generated(model, batch, search)


@pytest.fixture(scope="module", params=["pegasus", "flan-t5"])
def searched(request):
    """Return a model, some passages, and the tokens that `generate` gives for them."""
    model, batch = random_model(request.param), passages(21)
    expected = generated(model, batch, SEARCH)
    assert len(set(map(len, expected))) > 3
    return model, batch, expected


@pytest.mark.parametrize("searched", ["pegasus"], indirect=True)  # its searches end at many different steps
def test_finished_passages_leave_and_the_memory_serves_later_batches(searched, monkeypatch):
    model, batch, expected = searched
    sizes, decode = [], EncoderDecoder.decode
    monkeypatch.setattr(EncoderDecoder, "decode", lambda *given: sizes.append(len(given[1])) or decode(*given))
    search = ours(model, SEARCH)
    assert search(batch) == expected
    assert sizes[0] == 21 and sizes == sorted(sizes, reverse=True) and len(set(sizes)) > 3
    workspace = search._workspace
    assert search(batch[4:1:-1]) == expected[4:1:-1] and search._workspace is workspace


@pytest.mark.slow
def test_a_recorded_step_can_be_replayed(searched, monkeypatch):
    """A trace stands in for a CUDA graph: it keeps the host's values and the addresses, and reads no tensor."""
    model, batch, expected = searched
    recorded = []

    def record(_, step):
        before = [state.clone() for state in states()]
        recorded.append(make_fx(step)())
        for state, earlier in zip(states(), before, strict=True):  # recording a graph does not run it
            state.copy_(earlier)
        return recorded[-1]

    def states():
        return [search._workspace._beams.position, *search._workspace._beams.by_passage]

    monkeypatch.setattr(CudaGraphRunner, "_record", record)
    monkeypatch.setattr("recam.models.linear._onednn_pays", lambda *_: False)
    search = ours(model, SEARCH, replace(FP32, tuned_gpu=True))
    search._batch_size = 16
    assert search(batch) == expected
    assert search(batch[:5]) == expected[:5]
    assert 1 < len(recorded) <= 16


def test_a_batch_that_does_not_fit_is_halved(searched, monkeypatch):
    model, batch, expected = searched
    workspace = beam_search._Workspace
    monkeypatch.setattr(
        beam_search, "_Workspace", lambda *room: workspace(*room) if room[2] < 8 else torch.empty(1 << 58)
    )
    assert ours(model, SEARCH)(batch) == expected


@pytest.mark.parametrize(("fused", "tuned_gpu"), [(True, False), (False, False), (True, True)])
def test_a_passage_with_scores_that_are_not_finite_spoils_no_other(searched, monkeypatch, fused, tuned_gpu):
    monkeypatch.setattr(Runtime, "fused_attention_pays", fused)
    monkeypatch.setattr(CudaGraphRunner, "_record", lambda _, step: step)
    model, batch, expected = searched
    search = ours(model, SEARCH, replace(FP32, tuned_gpu=tuned_gpu))
    encoder = search._model._encoder
    encoder._words = torch.cat([encoder._words, torch.full_like(encoder._words[:1], torch.nan)])
    assert search([[300] * POSITIONS, *batch[:3]]) == [[], *expected[:3]]
    assert search(batch[:4]) == expected[:4]


def test_attention_by_plain_products_gives_generates_tokens(searched, monkeypatch):
    monkeypatch.setattr(Runtime, "fused_attention_pays", False)
    model, batch, expected = searched
    assert ours(model, SEARCH)(batch) == expected


def test_bf16_mostly_agrees(searched):
    model, batch, expected = searched
    assert sum(map(list.__eq__, ours(model, SEARCH, BF16)(batch), expected)) > len(batch) / 2


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_graphs_give_generates_tokens(searched):
    model, batch, expected = searched
    search = ours(model, SEARCH, Runtime.choose(True, "fp32", tuned_gpu=True))
    assert search(batch) == search(batch) == expected


@pytest.mark.parametrize(
    "other",
    [{"repetition_penalty": 1.2}, {"bad_words_ids": [[4]]}, {"eos_token_id": [1, 2]}, {"renormalize_logits": True}],
)
def test_other_settings_are_left_to_generate(other):
    assert BeamConfig.of(hf.GenerationConfig(**TOKENS, **SEARCH, repetition_penalty=1.0))
    assert BeamConfig.of(hf.GenerationConfig(**TOKENS | SEARCH | other)) is None
