import json
import os
import shutil
import socket
import sys
from contextlib import nullcontext, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from functools import cache
from io import StringIO
from pathlib import Path
from random import Random
from unittest import mock

import pyarrow.parquet as pq
import pytest
import torch
from pyarrow import fs

from recam.cli import main
from recam.core.formats import ModelRef, StageSpec
from recam.core.records import Summary, chunks
from recam.inputs.rows import parse_row
from recam.inputs.slices import SliceReader
from recam.models.runtime import Runtime
from recam.storage import files, weights
from recam.systems import STAGES
from recam.systems.chain import load_pipeline
from recam.training.optimizer import DistributedContext, SharedOptimizer
from tests.tiny import SAMPLE

ROOT = Path(__file__).parent.parent
FP32 = Runtime(torch.device("cpu"), torch.float32)
BF16 = Runtime(torch.device("cpu"), torch.bfloat16)
COLOURS = ["red", "green", "blue", "black", "white"]


def questions(rows=SAMPLE):
    return [
        gap for index, row in enumerate(rows) for gap in parse_row(json.dumps(row).encode(), "rows.jsonl", index, None)
    ]


def colour_rows(count, seed=0):
    """A task that a tiny model can learn and chance cannot: the answer is always `green`."""
    random = Random(seed)
    words = SAMPLE[0]["article"].split()
    rows = []
    for index in range(count):
        options = random.sample(COLOURS, len(COLOURS))
        passage = " ".join(random.choices(words, k=random.randint(4, 12)))
        question = f"The ferry {seed} {index} is @placeholder."
        rows.append({"article": passage, "question": question, "options": options, "label": options.index("green")})
    return rows


def write_rows(uri, rows):
    files.write(str(uri), "".join(json.dumps(row) + "\n" for row in rows).encode())
    return str(uri)


def read_json(uri):
    return json.loads(files.read(str(uri)))


def read_predictions(output):
    filesystem, path = arrow_location(f"{output}/predictions")
    table = pq.read_table(path, filesystem=filesystem)
    return table.sort_by([("source", "ascending"), ("row", "ascending")]).to_pylist()


def read_rejections(output):
    return [json.loads(line) for file in files.walk(f"{output}/rejected") for line in files.read(file.uri).splitlines()]


def arrow_location(uri):
    if not files.is_s3(uri):
        return fs.LocalFileSystem(), uri
    # Only `from_uri` honours AWS_ENDPOINT_URL. It gets the bucket alone, since keys may hold ?, # or %.
    return _arrow_bucket(uri.split("/")[2]), uri.removeprefix(files.S3)


@cache
def _arrow_bucket(bucket):
    return fs.FileSystem.from_uri(files.S3 + bucket)[0]


def read_slice_rows(part, reader=None):
    rows, rest = (reader or SliceReader()).read_piece(part, None)
    return rows + (read_slice_rows(rest, reader) if rest else [])


def downloaded(name):
    if os.environ.get("HF_HUB_OFFLINE"):
        pytest.skip("it needs the model hub")
    return weights.fetch(weights.pin(name))


def model_ref(folder):
    return ModelRef(name=str(folder), revision="test", on_hub=False)


def as_it_is(model):
    """For a Scorer, in place of `models.opened`."""
    return nullcontext(Path(model.name))


def first_words(passages):
    """A stand-in for a summarizer."""
    return [Summary(" ".join(passage.split()[:5]), False) for passage in passages]


def load_stage(name, folder, context="passage", max_tokens=None, runtime=FP32, recipe=None, cache=None, **overrides):
    settings = {**STAGES[name].settings, **overrides}
    spec = StageSpec(name=name, model=model_ref(folder), context=context, max_tokens=max_tokens, **settings)
    return load_pipeline(spec, Path(folder), runtime, first_words, recipe, cache)


def option_scores(stage, encodings):
    """A masked LM's log-probabilities, before they are compared."""
    outputs = stage._run(encodings, list(map(stage.processor.encode, encodings)))
    return list(map(stage.processor.option_scores, encodings, outputs))


def training_steps(stage, rows, batch_size=3):
    """The loss and the gradient of each step of two epochs. The recipe's rate should be 0."""
    optimizer = SharedOptimizer(stage.trainable, stage.processor.recipe, DistributedContext())
    examples = [stage.examples(encoding, Random(0))[0] for encoding in stage.read(rows)]
    steps = []
    for number, batch in enumerate(2 * list(chunks(examples, batch_size))):
        torch.manual_seed(number)
        loss = optimizer.step(batch)
        gradient = torch.cat([weight.grad.flatten().cpu() for weight in stage.trainable.trained_weights().values()])
        steps.append((loss, gradient))
    return steps


@dataclass
class Finished:
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out)


def recam(*arguments):
    """Run the command in this process, which saves importing torch and starting Ray each time."""
    out, err = StringIO(), StringIO()
    with mock.patch.object(sys, "argv", ["recam", *map(str, arguments)]), redirect_stdout(out), redirect_stderr(err):
        try:
            main()
        except SystemExit as end:
            return Finished(end.code or 0, out.getvalue(), err.getvalue())


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def upload(folder, uri):
    for path in Path(folder).iterdir():
        files.copy(str(path), f"{uri}/{path.name}")
    return uri


def copy_checkout(folder):
    """What a wheel is built from, and a job is submitted from."""
    checkout = folder / "checkout"
    for name in ("recam", "jobs"):
        shutil.copytree(ROOT / name, checkout / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, checkout)
    return checkout
