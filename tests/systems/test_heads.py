"""Check the systems of Markchom and Liang against their paper's formulas and a plain BERT."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from transformers import AutoModel, AutoTokenizer

from recam.core.formats import Recipe
from recam.core.records import GAP
from recam.models.runner import Runner
from recam.storage.caches import EmbeddingCache
from recam.systems.ga_reader import _BiLstm, _stacked
from tests.helpers import BF16, FP32, load_stage, questions

ROWS = [replace(row, passage=" ".join(row.passage.split()[: 5 + row.row])) for row in questions()[:6]]


def prepared(name, folder, **settings):
    stage = load_stage(name, folder, recipe=Recipe(), **settings)
    return stage, stage.prepare(stage.read(ROWS))


@torch.no_grad()
def test_the_vectors_are_berts_for_a_sentence_pair_and_for_each_option_alone(bert):
    model, tokenizer = AutoModel.from_pretrained(bert), AutoTokenizer.from_pretrained(bert)
    for row, encoding in zip(ROWS, prepared("mlp", bert)[1], strict=True):
        pair = tokenizer(row.text.replace(GAP, "[MASK]"), row.passage, return_tensors="pt", return_token_type_ids=True)
        assert pair.token_type_ids.any()
        gap = model(**pair).last_hidden_state[pair.input_ids == tokenizer.mask_token_id][0]
        options = [model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0, 1:-1] for text in row.options]
        expected = torch.stack([gap, *(pieces.mean(0) for pieces in options)])
        torch.testing.assert_close(encoding.vectors, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("similarity", "formula"),
    [
        ("dot", lambda p, o: p @ o),
        ("cosine", lambda p, o: p @ o / p.norm() / o.norm()),
        ("euclidean", lambda p, o: 1 / (1 + (p - o).norm())),
    ],
)
@torch.no_grad()
def test_bert_s_has_the_papers_similarities_and_its_regularized_loss(bert, similarity, formula):
    stage, encodings = prepared("bert-s", bert, similarity=similarity)
    network, losses = stage.trainable.network, []
    for encoding, answer in zip(encodings, stage.answer(encodings), strict=True):
        gap, options = network.gap(encoding.vectors[0]).tanh(), network.option(encoding.vectors[1:]).tanh()
        expected = torch.stack([formula(gap, option) for option in options]).softmax(0)
        assert answer.probabilities == pytest.approx(expected.tolist(), abs=1e-5)
        losses.append(-expected[encoding.label].log())
    weights = torch.cat([network.gap.weight, network.option.weight])
    expected = torch.stack(losses).mean() + 0.001 * (weights.abs().sum() + weights.square().sum())
    assert sum(stage.trainable.losses(encodings)) / len(encodings) == pytest.approx(expected.item(), abs=1e-4)


def test_heads_on_the_same_weights_share_their_vectors_wherever_the_weights_are(bert, tmp_path, folder, monkeypatch):
    computed, vectors = [], Runner.vectors
    monkeypatch.setattr(Runner, "vectors", lambda self, batch: computed.extend(batch) or vectors(self, batch))

    def embed(name, weights, runtime=FP32, recipe=None, **limits):
        cache = partial(EmbeddingCache, f"{folder}/cache")
        stage = load_stage(name, weights, runtime=runtime, recipe=recipe, cache=cache, **limits)
        computed.clear()
        return stage, [encoding.vectors for encoding in stage.prepare(stage.read(ROWS))], len(computed)

    stage, first, count = embed("bert-c", bert, recipe=Recipe())
    assert count == len(ROWS) + len({option for row in ROWS for option in row.options})
    stage.trainable.save(stage.trainable.trained_weights(), tmp_path / "trained")
    _, again, count = embed("bert-c", tmp_path / "trained")
    assert count == 0
    torch.testing.assert_close(again, first, atol=0, rtol=0)
    assert embed("mlp", bert, recipe=Recipe(), context="none")[2] == len(ROWS)
    assert embed("mlp", bert, BF16, Recipe())[2] > len(ROWS)


def test_the_readers_lstm_equals_torchs_bidirectional_one():
    ours, theirs = _BiLstm(6).eval(), torch.nn.LSTM(6, 128, bidirectional=True)
    back = {f"{name}_reverse": weight for name, weight in ours.back.state_dict().items()}
    theirs.load_state_dict(ours.onward.state_dict() | back)
    texts = [torch.randn(length, 6) for length in (3, 7, 1)]
    for text, states in zip(texts, ours(_stacked(texts)).vectors, strict=True):
        torch.testing.assert_close(states[: len(text)], theirs(text)[0], atol=1e-5, rtol=0)
