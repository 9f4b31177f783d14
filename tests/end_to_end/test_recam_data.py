"""On the organisers' files, if RECAM_DATA names their folder."""

from collections import Counter

from recam.inputs.shards import list_shards
from recam.inputs.slices import read_shard
from recam.training.splits import without_dev_rows
from tests.helpers import downloaded, load_stage


def read(*patterns):
    shards = list_shards(map(str, patterns))
    return [row for shard in shards for row in read_shard(shard, None)]


def test_every_row_is_read_and_the_overlap_with_dev_is_dropped(recam_data):
    dev = read(recam_data / "Task_?_dev.jsonl")
    trial = read(recam_data / "Task_1_Imperceptibility.jsonl", recam_data / "Task_2_Nonspecificity.jsonl")
    assert Counter(row.subtask for row in dev) == {"1": 837, "2": 851}
    assert Counter(row.subtask for row in trial) == {"1": 1000, "2": 1000}
    kept = without_dev_rows(trial, dev)
    assert 1900 < len(kept) <= 2000 - 32 - 10
    assert {row.text for row in kept}.isdisjoint(row.text for row in dev)


def test_untrained_roberta_base_is_far_above_chance(recam_data):
    rows = read(recam_data / "Task_1_dev.jsonl")[:60]
    stage = load_stage("mlm", downloaded("FacebookAI/roberta-base"), max_tokens=96)
    answers = stage.answer(stage.read(rows))
    assert sum(answer.prediction == row.label for answer, row in zip(answers, rows, strict=True)) >= 36
