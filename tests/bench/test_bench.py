"""That the benchmark compares like with like. No test here asserts a speed."""

from dataclasses import replace
from itertools import islice
from statistics import fmean

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from recam.bench import flop, random_models
from recam.bench.peers import PlainMlm
from recam.bench.race import Contender, Lap, race
from recam.bench.workload import made_up_rows, samples
from recam.settings import Recipe
from recam.summarize.generator import Generator
from tests.helpers import FP32, colour_rows, load_stage, read_json, recam, write_rows

ROWS = list(islice(made_up_rows(), 256))


def test_contenders_take_turns_and_a_ratio_is_of_the_total_times():
    order = []

    def contender(name, seconds, answers):
        laps = iter(seconds)
        return Contender(name, "", lambda rows: order.append(name) or Lap(next(laps), answers))

    ours, peer = contender("ours", [1, 3], [0, 1]), contender("peer", [4, 6], [0, 2])
    first, second = race([ours, peer], [ROWS[:2], ROWS[2:4]], FP32, reference=peer)["contenders"]
    assert order == ["ours", "peer", "peer", "ours"]
    assert (first["rows_per_second"], first["same_answers"]) == (1, 0.5)
    assert (second["ratio"], second["ratio_by_round"]) == (2.5, [4, 2])


def test_samples_share_no_row_and_have_the_lengths_of_the_whole():
    def mean_length(rows):
        return fmean(len(row.passage) for row in rows)

    drawn = samples(ROWS, 3, 32)
    assert len({row.passage for sample in drawn for row in sample}) == 96
    assert list(map(mean_length, drawn)) == pytest.approx([mean_length(ROWS)] * 3, rel=0.06)


def test_the_work_that_counts_is_what_torch_counts_for_one_pass(roberta):
    rows = [replace(row, options=("red", "green")) for row in ROWS[:4]]
    stage = load_stage("mlm", roberta, recipe=Recipe())
    inputs = [
        stage.examples(replace(one, question=replace(one.question, label=0)), None)[0] for one in stage.read(rows)
    ]
    with FlopCounterMode(display=False) as counter, torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        stage.encoder.packed.hidden_states([example.input for example in inputs])
    counted = flop.of_scoring(PlainMlm(roberta, FP32.device, FP32.dtype), rows)
    assert 0.98 * counter.get_total_flops() < counted <= counter.get_total_flops()


def test_random_models_cover_as_many_rows_and_write_as_many_tokens_as_real_ones(roberta, pegasus, tmp_path):
    rows = random_models.with_real_coverage(ROWS[:100])
    random_models.write_masked_lm(read_json(roberta / "config.json"), rows, tmp_path / "mlm")
    stage = load_stage("top5", tmp_path / "mlm")
    assert sum(answer.prediction is not None for answer in stage.answer(stage.read(rows))) in range(83, 90)
    random_models.write_summarizer(read_json(pegasus / "config.json"), rows, tmp_path / "summarizer")
    summaries = Generator(tmp_path / "summarizer", FP32).search([[5, 6, 7], [8] * 40])
    assert [len(tokens) - 1 for tokens in summaries] == [random_models.NEW_TOKENS] * 2


def test_in_fp32_every_peer_gives_our_answers_and_keeps_its_threads(roberta, pegasus):
    threads = torch.get_num_threads()
    models = ("--model", roberta, "--summarizer", pegasus)
    result = recam("bench", *models, "--rows", 4, "--no-ray", "--precision", "fp32", "--device", "cpu", "--json").json
    assert result["hardware"]["threads"] == threads
    assert result["models"]["summarizer"] == {"name": str(pegasus), "random_weights": True, "new_tokens": 28}
    same = {
        work: {one["name"]: one["same_answers"] for one in outcome["contenders"]}
        for work, outcome in result["works"].items()
    }
    assert same["scoring"] == {"recam": 1, "(a) the paper's recipe": 1, "(b) padded batches": 1}
    assert same["summaries"]["(b) padded batches"] == same["summaries"]["(c) CTranslate2 in float32"] == 1
    assert list(same["cascade"]) == ["recam without Ray", "(b) without Ray"]
    assert list(same["training"]) == ["recam", "a plain loop"]


def test_the_table_says_what_was_timed_and_on_what(roberta, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", colour_rows(12))
    out = recam("bench", rows, "--model", roberta, "--only", "scoring", "--reread-below", "90%").out
    assert all(
        text in out for text in ("Scoring, 8 rows", "--reread-below 0.9", "of the matrix rate", "its own weights")
    )
    assert "real rows as INPUT" in recam("bench", "--reread-below", 0.9).err
    short = recam("bench", rows, "--model", roberta, "--only", "scoring", "--rows", 6)
    assert short.code == 2 and "need 18 usable rows" in short.err
