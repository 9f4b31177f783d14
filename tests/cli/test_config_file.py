import json

import pytest

from tests.helpers import recam

FLAGS = ("mlm", "--train", "a b.jsonl", "--train", "007", "--output", "no", "--learning-rate", "3e-5", "--no-dropout")
FLAGS += ("--column", "article=body", "--column", "options=a,b", "--seed", "1,2", "--deadline", "1h")
YAML = """
system: mlm
train: [a b.jsonl, 007]
output: no  # a folder
learning-rate: 3e-5
dropout: false
column:
  article: body
  options: [a, b]
seed: [1, 2]
deadline: 1h
epochs:
"""
JSON = {"system": "mlm", "train": ["a b.jsonl", "007"], "output": "no", "learning_rate": 3e-5, "--no-dropout": True}
JSON |= {"column": ["article=body", "options=a,b"], "seed": "1,2", "deadline": 3600, "epochs": None}


@pytest.fixture
def options(tmp_path, monkeypatch):
    monkeypatch.setattr("recam.training.dispatch.train", lambda given: {"options": repr(given)})

    def run(content, *flags):
        content = content if isinstance(content, bytes) else content.encode()
        (path := tmp_path / ("a.json" if content.startswith(b"{") else "a.yaml")).write_bytes(content)
        return recam("train", *flags, "--config", path, "--json")

    return run


@pytest.mark.parametrize(
    "content",
    [YAML, json.dumps(JSON, indent="\t"), YAML.replace("\n", "\r\n").encode("utf-8-sig"), YAML.encode("utf-16")],
)
def test_a_file_gives_what_its_flags_would(options, content):
    assert options(content).json == options("", *FLAGS).json


def test_a_flag_overrules_it(options):
    given = options(YAML, "t5", "--dropout", "--train", "c", "--learning-rate", 1).json["options"]
    assert all(part in given for part in ("system='t5'", "dropout=True", "train=['c']", "learning_rate=1.0", "=(1, 2)"))
    assert "overwrite=True" in options(YAML + "overwrite: true").json["options"]
    assert "overwrite=False" in options(YAML + "overwrite: true", "--no-overwrite").json["options"]


def test_a_null_mark_a_percentage_and_one_more_column_are_taken_as_meant(options):
    given = options(YAML + "csv-null: NULL\nholdout: 10%", "--column", "label=gold", "--column", "options=c").json
    columns = "column={'article': ('body',), 'options': ('c',), 'label': ('gold',)}"
    assert all(part in given["options"] for part in ("csv_null='NULL'", "holdout=0.1", columns))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("learning-rat: 1", "Is it learning-rate?"),
        ("dropout: true\nno-dropout: true", "twice"),
        ("epochs: [1, 2]", "takes one value"),
        ("dropout: maybe", "true or false"),
        ("--epochs 3", "holds no flags"),
        ("train: [a", "line 1"),
        ("train: &a [*a]", "nested deeper"),
        ("train: a\noutput: b\nepochs: 0", "--epochs cannot be '0'"),
        pytest.param("#" * 2**21, "over the limit", id="large"),
    ],
)
def test_a_mistake_is_named(options, content, cause):
    refused = options(content)
    assert refused.code == 2 and cause in refused.err and cause in json.loads(refused.out)["error"]
