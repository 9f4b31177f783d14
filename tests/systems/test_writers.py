"""Check `t5` and the summarizer's training against Transformers' own loss."""

from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from recam.core.formats import Recipe
from recam.core.records import GAP
from recam.models.summarize.summary_model import SummaryModel
from recam.training.loop import StageTraining
from recam.training.optimizer import DistributedContext
from recam.training.splits import Splits
from tests.helpers import BF16, FP32, downloaded, load_stage, questions

ROWS = questions()[:4]


@torch.no_grad()
def plain_losses(folder, pairs):
    """Yield Transformers' mean loss and the target's number of tokens, for each text and target."""
    model, tokenizer = AutoModelForSeq2SeqLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    for text, target, closed in pairs:
        labels = tokenizer(target, return_tensors="pt", add_special_tokens=closed).input_ids
        yield model(tokenizer(text, return_tensors="pt").input_ids, labels=labels).loss.item(), labels.numel()


def test_real_t5_compares_how_likely_it_is_to_write_each_option():
    folder = downloaded("google-t5/t5-small")
    stage, in_bf16 = load_stage("t5", folder), load_stage("t5", folder, runtime=BF16)
    rows = [replace(row, text=row.text.replace(f"{GAP}.", f"{GAP} .").replace(f"{GAP},", f"{GAP} ,")) for row in ROWS]
    for row, answer, near in zip(rows, stage.answer(stage.read(rows)), in_bf16.answer(in_bf16.read(rows)), strict=True):
        question = row.text.replace(f" {GAP}", "<extra_id_0>")
        text = f"question: {question} options: {', '.join(row.options)}. context: {row.passage}"
        losses = plain_losses(folder, [(text, f"<extra_id_0> {word}<extra_id_1>", False) for word in row.options])
        expected = torch.tensor([-loss * tokens for loss, tokens in losses]).softmax(0).tolist()
        assert answer.probabilities == pytest.approx(expected, abs=1e-4)
        assert near.probabilities == pytest.approx(expected, abs=0.1)


@pytest.mark.parametrize("architecture", ["pegasus", "t5"])
def test_a_summarizer_learns_from_the_passage_and_the_filled_question(request, architecture):
    folder = request.getfixturevalue(architecture)
    stage = load_stage("summarizer", folder, recipe=Recipe())
    pairs = [(row.passage, row.text.replace(GAP, row.options[row.label]), True) for row in ROWS]
    expected, encodings = [loss for loss, _ in plain_losses(folder, pairs)], stage.read(ROWS)
    assert [row_metrics.loss for row_metrics in stage.metrics(encodings)] == pytest.approx(expected, abs=1e-4)
    examples = [stage.examples(encoding, None)[0] for encoding in encodings]
    assert sum(stage.trainable.losses(examples)).item() == pytest.approx(sum(expected), abs=1e-3)


def test_a_trained_summarizer_writes_what_it_was_taught(t5, tmp_path):
    rows = [replace(row, text=f"The ferry is {GAP}", options=("red", "green"), label=row.row) for row in ROWS[:2]]
    recipe = Recipe(epochs=80, learning_rate=3e-3, dropout=False, evaluations_per_epoch=1 / 80)
    stage = load_stage("summarizer", t5, recipe=recipe)
    training = StageTraining(stage, Splits(rows, rows, []), recipe, DistributedContext())
    list(training.run())
    assert [evaluation["held_out"] == 1 for evaluation in training.report()["evaluations"]] == [False, True]
    stage.trainable.save(training.best_weights, tmp_path)
    summaries = SummaryModel(tmp_path, FP32).summarize([row.passage for row in rows])
    assert [summary.text for summary in summaries] == ["The ferry is red", "The ferry is green"]


@pytest.mark.parametrize("architecture", ["pegasus", "t5"])
def test_top_layers_are_those_of_both_stacks(request, architecture):
    stage = load_stage("summarizer", request.getfixturevalue(architecture), runtime=BF16, recipe=Recipe(top_layers=1))
    next(stage.trainable.losses(stage.examples(stage.read(ROWS)[0], None))).backward()
    weights = stage.trainable.trained_weights()
    assert {tuple(name.removeprefix("model.").split(".")[:3:2]) for name in weights} == {
        ("encoder", "1"),
        ("decoder", "1"),
    }
    assert all(weight.grad is not None for weight in weights.values())
