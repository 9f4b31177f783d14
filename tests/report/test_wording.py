"""Test that messages are worded so that a person can act on them."""

import re

from recam.cluster.failures import last_line
from tests.helpers import recam
from tests.stand_in import rows


def test_one_of_anything_is_singular(local_corpus):
    corpus, said = local_corpus, []
    corpus.write("a.jsonl", rows("a", 1))
    said += [
        corpus.run("--dry-run"),
        corpus.run(),
        recam("data", "shard", corpus.input, "--output", f"{corpus.folder}/shards"),
    ]
    corpus.write("b.jsonl", rows("b", 1, label=1))
    said += [corpus.run("--min-accuracy", 1, code=3), recam("status", corpus.output), corpus.run("--dry-run")]
    text = "".join(finished.out + finished.err for finished in said)
    assert not re.search(r"\b1 (\w+ )?(rows|shards|files)", text) and re.search(r"1 row of \S+ is held back", text)


def test_a_nightly_plan_names_the_command_that_takes_a_limit(local_corpus):
    local_corpus.write("a.jsonl", rows("a", 3))
    assert "try `recam score` with --limit 500" in local_corpus.run("--dry-run").out


def test_a_long_path_stays_whole_in_a_pipe(local_corpus):
    path = local_corpus.write(f"{'long-name-' * 20}.jsonl", rows("a", 1))
    assert path in recam("data", "check", path).out


def test_a_cuda_error_is_told_by_its_cause():
    cause = "torch.AcceleratorError: CUDA error: an illegal memory access was encountered"
    advice = "For debugging consider passing CUDA_LAUNCH_BLOCKING=1\nCompile with `TORCH_USE_CUDA_DSA` to enable them."
    assert last_line(RuntimeError(f"Traceback:\n  File 'a.py'\n{cause}\n{advice}\n")) == cause
    assert last_line(RuntimeError("The actor died.\nIts node is gone.")) == "Its node is gone."
