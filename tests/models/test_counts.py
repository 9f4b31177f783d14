"""Count exactly what a GPU would be asked to do, on the `meta` device and with models of the real sizes."""

from itertools import islice
from random import Random
from unittest import mock

import numpy as np
import pytest
import torch
import transformers as hf

from recam.core.formats import Recipe
from recam.core.records import Question
from recam.experiments.bench.random_models import KNOWN_CONFIGS
from recam.experiments.bench.workload import made_up_rows
from recam.inputs.shards import list_shards
from recam.inputs.slices import read_shard
from recam.models import model
from recam.models.cuda_graphs import CudaGraphRunner
from recam.models.inputs import Input
from recam.models.seq2seq.beam_cache import BeamCache
from recam.models.seq2seq.beam_config import BeamConfig
from recam.models.seq2seq.beam_search import BeamSearch
from recam.models.seq2seq.beams import Beams
from recam.models.seq2seq.pegasus import Pegasus
from recam.training.optimizer import DistributedContext, SharedOptimizer
from tests.counts import Counts, MetaGpu, aten
from tests.helpers import downloaded, load_stage

ROBERTA, PEGASUS = KNOWN_CONFIGS.values()
ROWS = list(islice(made_up_rows(), 851))


@pytest.fixture(scope="module")
def load():
    """Return a function that loads a stage on RoBERTa-large with no weights, and so with no check at the start.

    Only a stage for training gets all the layers.
    """
    tokenizer = hf.AutoTokenizer.from_pretrained(downloaded("FacebookAI/roberta-base"))

    def load(name, runtime, recipe=None):
        config = hf.AutoConfig.for_model(**ROBERTA | ({} if recipe else {"num_hidden_layers": 2}))
        kind = hf.RobertaForSequenceClassification if name == "classifier" else hf.RobertaForMaskedLM
        with torch.device("meta"):
            opened = kind(config).eval(), tokenizer
        with (
            mock.patch.object(model, "_open", return_value=opened),
            mock.patch.object(model, "checked", lambda build, *_: build(runtime)),
        ):
            return load_stage(name, "", runtime=runtime, recipe=recipe)

    return load


def test_the_counter_sees_each_way_of_making_the_host_wait():
    numbers, host = torch.zeros(4, device="meta"), torch.zeros(4)
    sent = (
        lambda: host.to("meta"),
        lambda: numbers[[1, 2]],
        lambda: numbers[host.long()],
        lambda: numbers.new_tensor([1]),
    )
    for waiting in (numbers.cpu, numbers.sum().item, *sent):
        with Counts() as counts:
            waiting()
        assert counts.waits >= 1
    with Counts() as counts:
        host.to("meta", non_blocking=True) + numbers
    assert (counts.copies, counts.waits) == (1, 0)


@pytest.mark.slow
@pytest.mark.parametrize("runtime", [MetaGpu.of(), MetaGpu.of(24), MetaGpu.of(16, torch.float32)], ids=str)
@pytest.mark.parametrize("name", ["mlm", "classifier"])
def test_scoring_takes_one_copy_for_a_batch_and_one_wait_for_all(load, name, runtime):
    stage = load(name, runtime)
    encodings = stage.read(ROWS[:400])
    with Counts() as counts:
        assert len(stage.answer(encodings)) == 400
    batches = counts.operations[aten._log_softmax]
    assert batches > 1 and (counts.copies, counts.waits) == (batches, 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "at_once"), [("made up", 2048), ("Task_1_dev.jsonl", 2048), ("Task_2_dev.jsonl", 32)]
)
def test_a_whole_dev_file_has_few_shapes(request, load, source, at_once):
    rows = ROWS
    if source != "made up":
        [shard] = list_shards([str(request.getfixturevalue("recam_data") / source)])
        rows = [row for row in read_shard(shard, None) if isinstance(row, Question)]
    stage, sequences = load("mlm", MetaGpu.of()), set()
    compute = stage.model.layers.logits

    def noting_every_shape(batch):
        with Counts() as counts:
            logits = compute(batch)
        sequences.add((*counts.shapes, *counts.attention, batch.pick_rows_P.shape))
        return logits

    stage.model.layers.logits = noting_every_shape
    with Counts():
        for start in range(0, len(rows), at_once):
            stage.answer(stage.read(rows[start : start + at_once]))
    assert 1 <= len(sequences) <= 16


def test_batches_are_full(load):
    stage = load("mlm", MetaGpu.of())
    encodings = stage.read(ROWS)
    with Counts() as counts:
        stage.answer(encodings)
    real = sum(len(sequence.ids) for encoding in encodings for sequence in stage.processor.encode(encoding))
    *full, last = [tokens for tokens, *_ in counts.attention[::2]]
    assert set(full) == {65_536} and real > 0.97 * (sum(full) + last)


def test_a_batch_of_short_rows_has_a_bounded_number_of_them(load):
    stage = load("mlm", MetaGpu.of())
    with Counts() as counts:
        stage.runner.scores([Input(np.array([0, 5, 2]), range(1, 2))] * 30_000)
    assert max(sequences for _, sequences, *_ in counts.attention) <= 8193


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "loss", "gigabytes", "passes"),
    [
        ("mlm", "vocabulary", 80, 1),
        ("mlm", "options", 80, 1),
        ("classifier", "vocabulary", 80, 1),
        ("mlm", "vocabulary", 16, 3),
    ],
)
def test_a_training_step_of_32_rows_is_one_pass_and_one_wait_where_it_fits(load, name, loss, gigabytes, passes):
    stage = load(name, MetaGpu.of(gigabytes), Recipe(loss=loss))
    examples = [example for encoding in stage.read(ROWS[:32]) for example in stage.examples(encoding, Random(0))]
    # Torch has the fused optimizer for real devices only.
    with mock.patch("torch.optim.adam._device_dtype_check_for_fused"), mock.patch("torch._fused_adamw_") as fused:
        optimizer = SharedOptimizer(stage.trainable, Recipe(clip_norm=1, weight_decay=0.01), DistributedContext())
        stage.trainable.set_dropout(True)
        with Counts() as counts:
            optimizer.step(examples)
    assert counts.operations[aten._flash_attention_forward] == 24 * passes
    assert counts.operations[aten._flash_attention_backward] == 24 * passes
    assert {dropout for *_, dropout in counts.attention} == {0.1}
    assert counts.waits == 1 and fused.call_count == 2  # the matrices, which decay, and the rest


def test_what_a_training_pass_keeps_fits_a_24_gb_gpu(load):
    stage = load("mlm", MetaGpu.of(24), Recipe())
    examples = [stage.examples(encoding, Random(0))[0] for encoding in stage.read(ROWS[:128])]
    kept = {}

    def keep(tensor):
        kept[tensor.untyped_storage()._cdata] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        next(stage.trainable.losses(examples))
    weights = sum(weight.numel() for weight in stage.trainable.trained_weights().values())
    assert 14e9 < sum(storage.nbytes() for storage in kept.values()) + 16 * weights < 22e9


@pytest.mark.slow
@pytest.mark.parametrize("gigabytes", [80, 24])
def test_beam_search_waits_once_in_eight_steps_and_has_few_graphs(gigabytes, monkeypatch):
    recorded, steps, decode = [], [], Pegasus.decode
    monkeypatch.setattr(CudaGraphRunner, "_record", lambda _, step: recorded.append(step) or (lambda: steps.append(0)))
    monkeypatch.setattr(Pegasus, "decode", lambda *given: steps.append(0) or decode(*given))
    with torch.device("meta"):
        config = hf.AutoConfig.for_model(**PEGASUS | {"encoder_layers": 1, "decoder_layers": 1})
        pegasus = Pegasus(hf.AutoModelForSeq2SeqLM.from_config(config), MetaGpu.of(gigabytes))
    pegasus.layers = PEGASUS["decoder_layers"]  # the cache has the real size
    monkeypatch.setattr(pegasus, "_cross_attention_kv", pegasus._cross_attention_kv * pegasus.layers)
    beam_config = BeamConfig.of(
        hf.GenerationConfig(num_beams=8, max_length=64, decoder_start_token_id=0, eos_token_id=1)
    )
    search = BeamSearch(pegasus, beam_config, 512)
    passages = [[5] * min(512, len(row.passage.split())) for row in ROWS]
    results = Beams.results

    def two_thirds_are_done(beams, passages):
        return [(place % 3 > 0, best) for place, (_, best) in enumerate(results(beams, passages))]

    monkeypatch.setattr(Beams, "results", two_thirds_are_done)
    monkeypatch.setattr(Beams, "by_passage", [])  # moving them is slow to count, and waits for nothing
    monkeypatch.setattr(BeamCache, "by_passage", lambda *_: [])
    with Counts() as counts:
        search(passages)
    assert 0 < 8 * counts.waits <= len(steps) and 4 < len(recorded) <= 16
    cache, spare = search._workspace._cache, MetaGpu.of(gigabytes).free_bytes()
    assert spare / 4 < cache._summary_L2BNMD.nbytes + cache._source.nbytes < spare / 2
