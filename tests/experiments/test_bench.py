"""Test that the benchmark compares like with like. No test here asserts a speed."""

import sys
import weakref
from dataclasses import replace
from itertools import islice
from statistics import fmean
from types import SimpleNamespace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from recam.core.formats import Recipe
from recam.experiments.bench import flop, host, openvino, ours, random_models
from recam.experiments.bench.peers import PapersMlm, PlainMlm, PlainTraining
from recam.experiments.bench.timing import Contender, LeftOut, LoadedContender, Timing, benchmark
from recam.experiments.bench.workload import made_up_rows, samples
from recam.models.batch import pack
from recam.models.summarize.summary_model import SummaryModel
from recam.report.speed import print_work
from tests.helpers import FP32, colour_rows, load_stage, read_json, recam, write_rows

ROWS = list(islice(made_up_rows(), 256))


def test_contenders_take_turns_and_a_ratio_is_of_the_total_times():
    order = []

    def contender(name, seconds, answers):
        timings = iter(seconds)
        return Contender(
            name, lambda: LoadedContender("", lambda rows: order.append(name) or Timing(next(timings), answers))
        )

    first_contender, peer = contender("ours", [1, 3], [0, 1]), contender("peer", [4, 6], [0, 2])
    first, second = benchmark([first_contender, peer], [ROWS[:2], ROWS[2:4]], FP32, reference=peer)["contenders"]
    assert order == ["ours", "peer", "peer", "ours"]
    assert (first["rows_per_second"], first["same_answers"]) == (1, 0.5)
    assert (second["ratio"], second["ratio_by_round"]) == (2.5, [4, 2])


def test_on_a_gpu_each_contender_is_alone_in_memory_and_the_table_says_how_it_ran(monkeypatch, capsys):
    in_memory, peak = weakref.WeakSet(), [0]
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (24 << 30, 24 << 30))
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda: peak.__setitem__(0, 0))
    monkeypatch.setattr(torch.cuda, "max_memory_reserved", lambda: peak[0])
    monkeypatch.setattr("recam.experiments.bench.timing.release_memory", lambda: None)

    def contender(name, gibibytes, fallback=None, most_rows=None):
        def load():
            def timing(rows):
                peak[0] = max(peak[0], gibibytes << 30)
                return Timing(1, [0] * len(rows), fallback=fallback)

            assert not in_memory
            in_memory.add(timing)
            return LoadedContender("bf16", timing)

        return Contender(name, load, most_rows)

    def absent():
        raise LeftOut("it is not installed")

    contenders = [contender("ours", 9, "no kernel"), Contender("rival", absent), contender("slow", 2, most_rows=1)]
    result = benchmark(contenders, [ROWS[:4], ROWS[4:8]], SimpleNamespace(on_cpu=False), contenders[2])
    assert [(figures["rows"], figures["ratio"]) for figures in result["contenders"]] == [(8, 1), (2, 4)]
    print_work("scoring", result)
    out = capsys.readouterr().out
    assert "9.0 GiB of the GPU; it left the tuned path: no kernel." in out
    assert "on 2 of the rows" in out and "2.0 GiB of the GPU." in out
    assert "rival is left out, since it is not installed." in out


def test_sorting_padding_and_the_head_at_the_gap_change_no_score(roberta, monkeypatch):
    rows = [replace(row, passage=row.passage[: 9 * number]) for number, row in enumerate(ROWS[:7], start=1)]
    rows = rows[::2] + rows[1::2]
    paper = PapersMlm(roberta, FP32.device, FP32.dtype)
    encoded = paper.encode(paper.texts(rows))
    monkeypatch.setitem(sys.modules, "openvino_telemetry", object())  # as if it were installed; using it would raise
    fixed = PlainMlm(roberta, FP32.device, FP32.dtype, batch_size=3, few_shapes=True)
    converted = replace(openvino.at_its_best(roberta, FP32, rows), batch_size=3, least_fill=0)
    for peer in (fixed, converted):
        torch.testing.assert_close(peer.gap_logits(encoded), paper.gap_logits(encoded), atol=1e-4, rtol=0)
    assert {tuple(batch["input_ids"].shape) for _, batch in fixed.batches(encoded)} <= {(3, 64), (3, 128)}
    assert sys.modules["openvino.tools.ovc.telemetry_utils"].tm.__name__.endswith("telemetry_stub")


def test_a_plain_loop_in_smaller_passes_has_the_same_losses(roberta):
    def losses(pass_size):
        loop = PlainTraining(roberta, FP32, 3, 1e-3)
        loop.pass_size = pass_size
        loop._mlm.model.eval()
        return loop(ROWS[:6])

    assert losses(2) == pytest.approx(losses(3), abs=1e-3)


def test_host_work_is_all_of_scoring_but_the_forward_pass(roberta):
    system, rows = ours.system("mlm", lambda _: roberta), [replace(ROWS[0], passage="the"), ROWS[1]]
    run = host.scoring_without_layers(system)
    with FlopCounterMode(display=False) as counter:
        answers = run(rows)
    assert counter.get_total_flops() == 0
    assert [(answer.truncated, len(answer.probabilities)) for answer in answers] == [(False, 5), (True, 5)]
    assert all(len(set(answer.probabilities)) == 1 for answer in answers)


def test_samples_share_no_row_and_have_the_lengths_of_the_whole():
    def mean_length(rows):
        return fmean(len(row.passage) for row in rows)

    drawn = samples(ROWS, 3, 32)
    assert len({row.passage for sample in drawn for row in sample}) == 96
    assert list(map(mean_length, drawn)) == pytest.approx([mean_length(ROWS)] * 3, rel=0.06)


def test_the_work_that_counts_is_what_torch_counts_for_one_pass(roberta):
    rows = [replace(row, options=("red", "green")) for row in ROWS[:4]]
    stage = load_stage("mlm", roberta, recipe=Recipe())
    encodings = stage.read([replace(row, label=0) for row in rows])
    batch = pack([stage.examples(encoding, None)[0].input for encoding in encodings], FP32)
    with FlopCounterMode(display=False) as counter, torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        stage.model.layers.hidden_states(batch)
    counted = flop.of_scoring(PlainMlm(roberta, FP32.device, FP32.dtype), rows)
    # The last layer's queries and attention are computed at every position, and needed only at the gap.
    width = stage.model.config.hidden_size
    needed = counter.get_total_flops() - sum(2 * length * width * (width + 2 * length) for length in batch.lengths)
    assert counted == pytest.approx(needed, rel=0.01)


def test_random_models_cover_as_many_rows_and_write_as_many_tokens_as_real_ones(roberta, pegasus, tmp_path):
    rows = random_models.with_real_coverage(ROWS[:100])
    random_models.write_masked_lm(read_json(roberta / "config.json"), rows, tmp_path / "mlm")
    stage = load_stage("top5", tmp_path / "mlm")
    assert sum(answer.prediction is not None for answer in stage.answer(stage.read(rows))) in range(83, 90)
    random_models.write_summarizer(read_json(pegasus / "config.json"), rows, tmp_path / "summarizer")
    summaries = SummaryModel(tmp_path / "summarizer", FP32).search([[5, 6, 7], [8] * 40])
    assert [len(tokens) - 1 for tokens in summaries] == [random_models.NEW_TOKENS] * 2


@pytest.mark.slow
def test_in_fp32_every_peer_gives_our_answers_and_keeps_its_threads(roberta, pegasus):
    threads = torch.get_num_threads()
    models = ("--model", roberta, "--summarizer", pegasus)
    flags = ("--rows", 4, "--rounds", 1, "--no-ray", "--no-compile-peers", "--precision", "fp32", "--device", "cpu")
    result = recam("bench", *models, *flags, "--json").json
    assert result["hardware"]["threads"] == threads
    assert result["models"]["summarizer"] == {"name": str(pegasus), "random_weights": True, "new_tokens": 28}
    same = {
        work: {figures["name"]: figures["same_answers"] for figures in outcome["contenders"]}
        for work, outcome in result["works"].items()
    }
    assert same["scoring"] == {"recam": 1, "Transformers": 1, "the paper's recipe": 1}
    assert same["summaries"] == {"recam": 1, "Transformers' generate": 1, "CTranslate2 in fp32": 1}
    assert list(same["cascade"]) == ["recam without Ray", "Transformers without Ray"]
    assert list(same["training"]) == ["recam", "a plain loop"]
    assert list(same["host"]) == ["recam", "tokenizing alone"]


@pytest.mark.slow
def test_the_table_says_what_was_timed_and_on_what(roberta, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", colour_rows(12))
    out = recam(
        "bench", rows, "--model", roberta, "--only", "scoring", "--reread-below", "90%", "--no-compile-peers"
    ).out
    assert all(
        text in out for text in ("Scoring, 8 rows", "--reread-below 0.9", "of the matrix rate", "its own weights")
    )
    assert "real rows as INPUT" in recam("bench", "--reread-below", 0.9).err
    short = recam("bench", rows, "--model", roberta, "--only", "scoring", "--rows", 6)
    assert short.code == 2 and "need 18 usable rows" in short.err


@pytest.mark.slow
@pytest.mark.long
def test_fast_is_timed_beside_the_exact_pass_and_peers_that_cut_or_round(roberta, tmp_path):
    flags = ("--fast", "--agreement", "80%", "--model", roberta, "--rows", 16, "--rounds", 1, "--no-compile-peers")
    result = recam("bench", *flags, "--device", "cpu", "--json").json
    fast, exact, *peers = result["works"]["fast"]["contenders"]
    assert (fast["name"], exact["name"], exact["same_answers"]) == ("recam --fast", "recam", 1)
    assert fast["learning"]["rows"] == 14 and fast["learning"]["thresholds"] and 0 < fast["work"] < 1
    assert {"the peer", "the peer, 128 tokens", "the int8 peer, 256 tokens"} < {peer["name"] for peer in peers}
    assert all(peer["same_answers"] >= 0.8 for peer in peers)
    assert [figures["rows"] for figures in result["works"]["fast_host"]["contenders"]] == [16] * 3

    rows = write_rows(tmp_path / "rows.jsonl", colour_rows(64))
    assert "not in the input, and it has 0" in recam("bench", rows, *flags, "--sample", rows).err
    assert "Add --fast" in recam("bench", "--sample", rows).err
    assert "in a run without it" in recam("bench", "--fast", "--only", "training").err
