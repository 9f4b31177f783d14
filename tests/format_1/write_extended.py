"""This writes extended.tar.xz. It is to be run at commit b7f4eb6 only, with this folder copied into that checkout:

    python -m pytest tests/format_1/write_extended.py

The archive stands for what users already have. If a test of it fails, mend the code, and leave the archive as it is.
"""

import json
from pathlib import Path
from unittest import mock

import recam as library
from recam.core.errors import RecamError
from recam.storage import files
from tests.format_1 import extended, write
from tests.format_1.extended import BAD, BUCKET, GATE, SCENARIOS, A, B, StoredCorpus
from tests.helpers import ROOT, read_rejections, recam
from tests.stand_in import rows


def test_write(moto, s3, tmp_path, monkeypatch):
    assert Path(library.__file__) == ROOT / "recam/__init__.py"
    monkeypatch.setattr("socket.gethostname", lambda: "host")
    s3.create_bucket(Bucket=BUCKET)
    corpora = {scenario: StoredCorpus(scenario) for scenario in SCENARIOS}
    for scenario, corpus in corpora.items():
        corpus.write("a.jsonl", [row | {"site": number % 2} for number, row in enumerate(A)])
        corpus.write("b.jsonl", [*B, {"article": "A row without a question."}, *rows("wrong", 1, label=1)])
        flags = ["--keep-columns", "site"] if scenario == "columns" else []
        corpus.run(*flags)
        go_on(scenario, corpus)

    keys = [item["Key"] for item in s3.list_objects_v2(Bucket=BUCKET)["Contents"]]
    contents = {key: s3.get_object(Bucket=BUCKET, Key=key)["Body"].read() for key in keys}
    printed = {scenario: what_it_shows(corpus) for scenario, corpus in corpora.items()}
    monkeypatch.setattr(write.release, "ARCHIVE", extended.ARCHIVE)
    write.pack(contents | {"printed.json": json.dumps(printed, indent=1).encode()}, tmp_path)


def go_on(scenario, corpus):
    if scenario == "hold":
        corpus.write("a.jsonl", A + BAD)
        corpus.write("held.jsonl", rows("held", 3, label=1))
        corpus.run(*GATE, code=3)
        corpus.write("a.jsonl", A + BAD + rows("later", 2))
        corpus.run(*GATE, code=3)
    elif scenario == "vanished":
        files.delete(f"{corpus.input}/b.jsonl")
        corpus.run()
    elif scenario == "changed":
        corpus.write("a.jsonl", A[:30] + rows("c", 3))
        corpus.run()
        corpus.write("later.jsonl", rows("later", 2))
        corpus.run()
    elif scenario == "overwritten":
        corpus.run("--overwrite", model="other")
    elif scenario == "refused":
        corpus.run("--overwrite", *GATE, model="poor", code=3)
    elif scenario == "died-publishing":
        corpus.write("a.jsonl", A + rows("c", 3))
        with mock.patch.object(files, "move", side_effect=RecamError("killed")):
            corpus.run(code=1)
    elif scenario == "died-scoring":
        corpus.write("c.jsonl", rows("c", 40))
        corpus.run(stop_after=1)


def what_it_shows(corpus):
    shown = {command: recam(command, corpus.output, "--json").json for command in ("evaluate", "analyze", "status")}
    shown |= {"predictions": corpus.predictions(), "rejections": read_rejections(corpus.output)}
    if corpus.rollback(code=None).code == 0:
        shown["rolled_back"] = corpus.predictions()
    return shown
