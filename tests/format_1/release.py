"""With these commands the first release, commit 31f403a, filled the bucket that bucket.tar.xz holds.

A slice's name has digests of its shard's URI and version, and a model's revision is a digest of its files' versions. In
a bucket of a fixed name, where a version is a digest of the content, these are the same on every machine.
"""

from pathlib import Path

import pytest

from tests.helpers import recam

ARCHIVE = Path(__file__).with_name("bucket.tar.xz")
BUCKET = "recam-format-1"
S3 = f"s3://{BUCKET}"
HUB_MODEL = "recam-tests/roberta"  # it was only ever in a cache

_ROBERTA, _PEGASUS = f"--model {S3}/models/roberta", f"--summarizer {S3}/models/pegasus"
_ROWS = f"--train {S3}/in/train.jsonl --dev {S3}/in/dev.jsonl"
_BERT = f"--model {S3}/models/bert --epochs 5"
_LAST_STEP = "--holdout 0 --evaluations-per-epoch 1"

_TRAINING = {
    "cascade": f"cascade {_ROBERTA} {_PEGASUS} --epochs 12 --learning-rate 1e-2 {_LAST_STEP}",
    "mlm": f"mlm {_ROBERTA} --loss options --top-layers 1 --learning-rate 1e-2 --holdout 0.3 --seed 1",
    "electra": f"electra --model {S3}/models/electra --learning-rate 1e-2 {_LAST_STEP}",
    "t5": f"t5 --model {S3}/models/t5 --learning-rate 1e-2 {_LAST_STEP}",
    "summarizer": f"summarizer --model {S3}/models/pegasus --learning-rate 1e-3 {_LAST_STEP}",
    "bert-s": f"bert-s {_BERT} --similarity euclidean",
    "bert-c": f"bert-c {_BERT}",
    "mlp": f"mlp {_BERT}",
    "ga-reader": f"ga-reader --model {S3}/models/bert --epochs 1 --learning-rate 1e-20 {_LAST_STEP}",
    "ensemble": (
        f"ensemble --member {S3}/trained/mlm --member electra={S3}/models/electra --member top5={S3}/models/roberta "
        f"{_PEGASUS} --ask-below 0.3 --in-passage"
    ),
    "best": f"--preset best {_ROBERTA} --learning-rate 1e-2 --holdout 0.4 --max-tokens 64 --ask-below 0.4",
}
_SCORING = {
    "cascade": f"nightly {S3}/in/mixed.jsonl {S3}/in/dev.jsonl --system {S3}/trained/cascade",
    "by-subtask": f"score {S3}/in/dev.jsonl --system 1={S3}/trained/best --system 2={S3}/trained/bert-s",
    "flags": (
        f"score {S3}/shards {_ROBERTA} {_PEGASUS} --context summary3 --max-tokens 96 --reread-below 0.9 "
        "--min-confidence 0.4 --subtask 2"
    ),
    "hub": f"score {S3}/in/dev.jsonl --model {HUB_MODEL}",
}

TRAINED, RESULTS = [f"trained/{name}" for name in _TRAINING], [f"results/{name}" for name in _SCORING]

# By the folder that each wrote, in the order in which they ran.
COMMANDS = {
    "shards": f"data shard {S3}/in/mixed.jsonl --rows 30",
    "generated": f"data generate {S3}/in/mixed.jsonl --dev {S3}/in/dev.jsonl {_ROBERTA} --seed 3 --precision fp32",
    **{f"trained/{name}": f"train {flags} {_ROWS} --precision fp32" for name, flags in _TRAINING.items()},
    **{f"results/{name}": f"{command} --precision fp32" for name, command in _SCORING.items()},
    "papers": (
        f"reproduce --data {S3}/official --only bert-s-cosine --bert-model {S3}/models/bert --epochs 2 --precision fp32"
    ),
}

# The arguments of `recam.load`, where {} is the bucket or a copy of it.
SYSTEMS = {
    **{name: {"system": f"{{}}/trained/{name}"} for name in _TRAINING if name != "summarizer"},
    "summarizer": {"model": "{}/models/roberta", "summarizer": "{}/trained/summarizer", "context": "summary"},
}

# Commands that only read. What each printed is in printed.json.
READINGS = [
    *(f"{command} {S3}/{folder}" for command in ("evaluate", "analyze") for folder in RESULTS),
    f"compare {S3}/results/by-subtask {S3}/results/hub",
    f"data check {S3}/shards {S3}/generated",
]


def run(folder, *flags, output=None):
    """Run again the command with which the release wrote `folder`."""
    return recam(*COMMANDS[folder].split(), "--output", output or f"{S3}/{folder}", "--json", *flags)


def load_arguments(name, root):
    return {"precision": "fp32", "device": "cpu"} | {key: value.format(root) for key, value in SYSTEMS[name].items()}


def score_with_summarizer_on_disk(root, output, cache):
    """Score with the summarizer under `root`. On a disk it has another revision, and so other cached summaries."""
    flags = ("--model", f"{root}/models/roberta", "--summarizer", f"{root}/models/pegasus", "--context", "summary")
    return recam(
        "score", f"{S3}/in/dev.jsonl", "--output", output, "--summary-cache", cache, *flags, "--precision", "fp32"
    )


def assert_holds(now, then, place=""):
    """Assert that `now` has all that `then` has, with numbers within 1e-4. A document may have gained keys."""
    if isinstance(then, dict):
        then = then | {"format_version": now["format_version"]} if now.get("format_version") == 2 else then
        assert then.keys() <= now.keys(), place
        for key in then:
            assert_holds(now[key], then[key], f"{place}.{key}")
    elif isinstance(then, list):
        assert len(now) == len(then), place
        for index, pair in enumerate(zip(now, then, strict=True)):
            assert_holds(*pair, f"{place}[{index}]")
    else:
        assert now == (pytest.approx(then, abs=1e-4) if isinstance(then, float) else then), place
