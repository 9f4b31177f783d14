"""No passage, and no column that was not asked for, is stored or logged. What was stored can be erased."""

import io
import json

import pyarrow.parquet as pq
import pytest

from recam.storage import files
from tests.helpers import recam
from tests.stand_in import ids, rows


def everything_stored(folder):
    """Yield each file's name and bytes. A Parquet file's values are added as text, since they are compressed."""
    for file in files.walk(folder):
        content = files.read(file.uri)
        if ".parquet" in file.uri:
            content += str(pq.read_table(io.BytesIO(content)).to_pylist()).encode()
        yield files.relative(file.uri, folder), content


def places_of(text, folder):
    return [name for name, content in everything_stored(folder) if text.encode() in content]


def secret_rows(prefix, count, label=0):
    return [row | {"article": f"A SECRET passage {row['id']}.", "ssn": "SECRET"} for row in rows(prefix, count, label)]


def test_nothing_of_a_passage_or_another_column_is_stored_or_printed(corpus):
    good, wrong = secret_rows("a", 3), secret_rows("wrong", 2, label=1)
    lines = [*map(json.dumps, good + wrong), json.dumps(good[0])[:-9], json.dumps(good[0] | {"options": []})]
    files.write(f"{corpus.input}/a.jsonl", "".join(f"{line}\n" for line in lines).encode())
    files.write(f"{corpus.input}/b.csv", b"ssn,article,question,options\nSECRET,SECRET passage\n")
    files.write(
        f"{corpus.input}/shifted.csv", b"article,question,option_0,option_1,label\nx,@placeholder,a,b,A SECRET text\n"
    )
    files.write(f"{corpus.input}/headless.csv", b"SECRET,A SECRET passage.,A @placeholder.,a,b\n")
    printed = [corpus.run(code=2), corpus.run("--overwrite", model="mute", code=2), corpus.run("--dry-run")]
    printed += [recam(name, corpus.output, *flags) for name in ("analyze", "status") for flags in ((), ("--json",))]
    printed.append(recam("data", "check", corpus.input, "--json"))
    assert corpus.metrics()["rows"]["rejected"] == 4 and "add a header" in printed[0].err
    assert places_of("SECRET", corpus.output) == []
    assert not any("SECRET" in finished.out + finished.err for finished in printed)


@pytest.mark.parametrize("source", ["input", "kept column"])
def test_a_mistakes_passage_is_shown_on_request(corpus, source):
    shard = corpus.write("a.jsonl", rows("a", 70) + secret_rows("wrong", 2, label=1))
    corpus.run(*(("--keep-columns", "article") if source == "kept column" else ()))
    if source == "kept column":
        files.delete(shard)
    mistakes = recam("analyze", corpus.output, "--passages", "--json").json["mistakes"]
    assert [row["passage"] for row in mistakes] == ["A SECRET passage wrong0.", "A SECRET passage wrong1."]
    assert "report.html" not in places_of("SECRET", corpus.output)
    assert recam("report", corpus.output, "--passages").code == 0
    assert "report.html" in places_of("SECRET", corpus.output)


def test_the_passage_of_a_row_that_has_changed_is_not_shown(local_corpus):
    local_corpus.write("a.jsonl", rows("wrong", 1, label=1))
    local_corpus.run()
    local_corpus.write("a.jsonl", secret_rows("wrong", 1, label=1))
    finished = recam("analyze", local_corpus.output, "--passages")
    assert "has changed or is gone" in finished.err and "SECRET" not in finished.out


def test_a_dropped_column_leaves_vanished_shards_too(corpus):
    corpus.write("a.jsonl", [{"ssn": "SECRET"}, *secret_rows("a", 3)])
    corpus.write("b.jsonl", secret_rows("b", 3))
    corpus.run("--keep-columns", "ssn")
    files.delete(f"{corpus.input}/a.jsonl")
    corpus.run("--keep-columns", "")
    assert places_of("SECRET", corpus.output) and recam("vacuum", corpus.output).code == 0
    assert places_of("SECRET", corpus.output) == [] and corpus.published() == ids(rows("a", 3), rows("b", 3))


@pytest.mark.usefixtures("local_ray", "worker_in_process")
def test_one_customers_rows_are_erased_everywhere_as_the_manual_says(tmp_path, roberta, pegasus):
    def customer(name, count):
        texts = ({"article": f"{name} ferry {n}.", "question": f"{name} {n} @placeholder."} for n in range(count))
        return [row | {"options": ["red", "green"], "label": n % 2, "customer": name} for n, row in enumerate(texts)]

    def write(name, content):
        files.write(f"{tmp_path}/in/{name}", "".join(f"{json.dumps(row)}\n" for row in content).encode())

    output = f"{tmp_path}/out"
    score = ["score", tmp_path / "in", "--output", output, "--model", roberta, "--keep-columns", "customer"]
    score += ["--context", "summary", "--summarizer", pegasus]
    write("mixed.jsonl", [*customer("Other", 2), *customer("Acme", 6), {"customer": "Acme"}])
    write("acme.jsonl", customer("Acme", 12)[6:])
    assert recam(*score, "--limit", 4).code == recam(*score).code == 0
    assert recam(*score, "--overwrite", "--max-tokens", 64, "--min-accuracy", 1).code == 3
    cached = files.walk(f"{output}/summaries")
    assert cached and len(places_of("Acme", output)) > 8

    write("mixed.jsonl", customer("Other", 2))
    files.delete(f"{tmp_path}/in/acme.jsonl")
    assert recam(*score, "--prune", "--max-lost", "100%", "--json").json["rows"] == {
        "read": 2,
        "scored": 2,
        "rejected": 0,
        "reused": 2,
    }
    assert recam("vacuum", output, "--drop-caches").code == 0
    assert places_of("Acme", output) == [] and not files.walk(f"{output}/summaries") and places_of("Other", output)
