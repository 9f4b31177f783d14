"""This writes bucket.tar.xz. It is to be run at commit 31f403a only, with this folder copied into that checkout:

    pytest tests/format_1/write.py

The archive stands for what users already have. If a test of it fails, mend the code, and leave the archive as it is.
"""

import dataclasses
import io
import json
import re
import shutil
import subprocess
import tarfile
from pathlib import Path
from unittest import mock

import pyarrow.parquet as pq
import pytest
import ray
import torch

import recam as library
from tests import tiny
from tests.format_1 import release
from tests.format_1.release import BUCKET, S3
from tests.helpers import ROOT, recam, upload, write_rows

TRAIN, DEV = tiny.SAMPLE[:32], tiny.SAMPLE[32:]
LONG = [
    {**row, "id": f"long-{row['id']}", "article": " ".join(other["article"] for other in TRAIN[at::8])}
    for at, row in enumerate(TRAIN[:3])
]
BAD = {**TRAIN[0], "id": "bad", "article": "It has no gap.", "question": "No gap."}
UNLABELLED = {
    "passage": "A café's roof is still open.",
    "question": "A @placeholder.",
    "options": ["long delay", "row"],
}
# A tiny cascade has the right word among its top five only in rows that it was trained on.
QUESTIONS = [*DEV, *TRAIN[:6], *LONG, UNLABELLED]


@pytest.mark.usefixtures("local_ray", "worker_in_process")
def test_write(moto, s3, tmp_path, monkeypatch):
    subprocess.run(["git", "diff", "--exit-code", "31f403a", "--", "recam"], cwd=ROOT, check=True)
    on_a_worker = ray.get(ray.remote(lambda: __import__("recam").__file__).remote())
    assert Path(library.__file__) == Path(on_a_worker) == ROOT / "recam/__init__.py"
    s3.create_bucket(Bucket=BUCKET)
    write_models(tmp_path, monkeypatch)
    write_inputs()

    printed = {}
    for folder in release.COMMANDS:
        with mock.patch("torch.nn.init.uniform_", repeating if "ga-reader" in folder else torch.nn.init.uniform_):
            printed[folder] = release.run(folder).json
    printed |= {command: recam(*command.split(), "--json").json for command in release.READINGS}
    assert release.score_with_summarizer_on_disk(tmp_path, tmp_path / "scored", f"{S3}/summaries-from-disk").code == 0
    answers = {
        name: list(map(dataclasses.asdict, library.load(**release.load_arguments(name, S3)).predict(QUESTIONS)))
        for name in release.SYSTEMS
    }

    keys = [item["Key"] for item in s3.list_objects_v2(Bucket=BUCKET)["Contents"]]
    contents = {key: s3.get_object(Bucket=BUCKET, Key=key)["Body"].read() for key in keys}
    documents = {"printed.json": printed, "answers.json": {"questions": QUESTIONS, "answers": answers}}
    pack(contents | {name: json.dumps(document, indent=1).encode() for name, document in documents.items()}, tmp_path)


def write_models(folder, monkeypatch):
    narrow = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
    monkeypatch.setattr(tiny, "SHAPE", narrow)
    for build in (tiny.roberta, tiny.bert, tiny.electra, tiny.t5, tiny.pegasus):
        upload(build(folder / "models" / build.__name__), f"{S3}/models/{build.__name__}")
    cached, commit = folder / "hub" / f"models--{release.HUB_MODEL.replace('/', '--')}", "0123456789" * 4
    shutil.copytree(folder / "models/roberta", cached / "snapshots" / commit)
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(folder / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


def write_inputs():
    write_rows(f"{S3}/in/train.jsonl", [*TRAIN, BAD])
    write_rows(f"{S3}/in/dev.jsonl", DEV)
    write_rows(f"{S3}/in/mixed.jsonl", [*TRAIN, BAD, *LONG, UNLABELLED, *DEV[:3]])
    for subtask, trial in {"1": "Imperceptibility", "2": "Nonspecificity"}.items():
        for name, rows in {trial: TRAIN, "dev": DEV}.items():
            write_rows(f"{S3}/official/Task_{subtask}_{name}.jsonl", [row for row in rows if row["subtask"] == subtask])


def repeating(tensor, a, b):
    """Fill a tensor with repeating weights, which compress, since the GA Reader's LSTMs cannot be made narrower.

    Its tiny learning rate keeps them as they are.
    """
    period = torch.empty(251).uniform_(3 * a, 3 * b)
    with torch.no_grad():
        return tensor.copy_(period[torch.arange(tensor.numel()) % len(period)].view_as(tensor))


def pack(contents, scratch):
    places = "|".join(f"(?<![\\w<])/{re.escape(path.parts[1])}/" for path in (ROOT, scratch, Path(torch.__file__)))
    for key, content in contents.items():
        if key.endswith(".parquet"):
            content += str(pq.read_table(io.BytesIO(content)).to_pylist()).encode()
        assert not re.search(places.encode(), content), f"{key} holds a path of this machine"
    with tarfile.open(release.ARCHIVE, "w:xz", preset=9) as archive:
        for key, content in sorted(contents.items()):
            member = tarfile.TarInfo(key)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
