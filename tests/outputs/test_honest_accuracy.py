"""These tests cover rows that cannot tell how good a system is, and systems that have changed unnoticed."""

import shutil

import pytest
import torch

from recam.core.errors import RecamError
from recam.core.options import ModelChoices
from recam.core.records import Rejection
from recam.core.text_keys import keys_of
from recam.inference.choose import choose_systems, named_system
from recam.outputs import trained
from recam.systems.chain import Scorer
from tests.helpers import FP32, as_it_is, load_stage, questions, recam
from tests.stand_in import ids, rows


def test_seen_rows_are_scored_and_counted_but_pass_no_gate_for_the_others(local_corpus):
    corpus, seen, unseen = local_corpus, rows("seen", 30), rows("new", 4, label=1)
    trained.write_row_keys(str(corpus.model("good")), keys_of(questions(seen)))
    corpus.write("a.jsonl", seen + unseen)
    assert "accuracy 0.00%" in corpus.run("--min-accuracy", 0.5, code=3).err
    assert "trained on 30" in corpus.run("--accept").err
    assert corpus.published() == ids(seen, unseen) and corpus.metrics()["rows"]["seen"] == 30
    for metrics in (corpus.metrics(), recam("evaluate", corpus.output, "--json").json):
        subtask = metrics["subtasks"]["unspecified"]
        assert (subtask["scored"], subtask["labelled"], subtask["accuracy"]) == (34, 4, 0)


@pytest.mark.parametrize("options", [["delay", "x", "delay"], ["a  café", "x", " a cafe\u0301"]])
def test_a_row_with_two_equal_options_is_rejected(options):
    [row] = questions([rows("a", 1)[0] | {"options": options}])
    assert isinstance(row, Rejection) and row.reason == "options 0 and 2 are the same text"


def test_options_that_differ_in_case_stay():
    assert questions([rows("a", 1)[0] | {"options": ["May", "may"]}])[0].options == ("May", "may")


def test_a_row_with_an_option_outside_the_vocabulary_is_rejected(bert):
    given = questions([rows("a", 1)[0] | {"options": options} for options in (["red", "😀"], ["red", "green"])])
    unknown, known = Scorer(as_it_is, FP32).answer(named_system("mlm", ModelChoices(model=str(bert))), given)
    assert "option 1" in unknown.reason and "vocabulary" in unknown.reason and known.prediction is not None


def test_special_tokens_are_no_top_words(bert):
    stage = load_stage("mlm", bert)
    special = stage.model.tokenizer.special_ids
    scores = stage.model.log_scores
    object.__setattr__(
        stage.model, "log_scores", lambda batch: scores(batch).index_fill(1, torch.tensor([*special]), 0)
    )
    [answer] = stage.answer(stage.read(questions()[:1]))
    assert len(answer.top_words) == 5 and set(answer.top_words).isdisjoint(map(stage.model.tokenizer.word, special))


def test_other_vectors_in_the_same_folder_are_other_settings(local_corpus, roberta, pegasus, vectors, tmp_path):
    folder = shutil.copytree(vectors, tmp_path / "vectors")
    flags = ("--system", "top5-cosine", "--vectors", folder, "--summarizer", pegasus)
    choices = ModelChoices(model=str(roberta), summarizer=str(pegasus), vectors=str(folder))
    [system] = choose_systems(["top5-cosine"], choices, []).values()
    local_corpus.write("a.jsonl", rows("a", 3))
    local_corpus.run(*flags)
    table = folder / "vocab/vectors"
    table.write_bytes(table.read_bytes()[:-4] + b"1234")
    assert "vectors_revision was" in local_corpus.run(*flags, code=2).err
    local_corpus.run(*flags, "--overwrite")
    assert len(local_corpus.asked) == 3
    with pytest.raises(RecamError, match="changed while the job ran"):
        Scorer(as_it_is, FP32).answer(system, questions())
