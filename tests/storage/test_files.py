from concurrent.futures import ThreadPoolExecutor

import pytest

from recam.core.errors import UsageError
from recam.inputs.shards import OutputFolder, list_shards
from recam.storage import files

NAMES = ["a.jsonl", "B #1 100%?.JSONL", "deep/c.ndjson", "run[1]/d.json"]


@pytest.fixture
def corpus(folder):
    for name in [*NAMES, "_SUCCESS", ".a.jsonl", ".git/e.jsonl", "notes.txt", "out/metrics.json"]:
        files.write(f"{folder}/{name}", name.encode())
    return folder


@pytest.mark.parametrize(
    ("inputs", "expected"),
    [
        (["", "a.jsonl"], NAMES),
        (["*.jsonl"], NAMES[:1]),
        (["**/*.ndjson"], NAMES[2:3]),
        (["d*"], NAMES[2:3]),
        (["run[1]/"], NAMES[3:]),
        ([NAMES[1]], NAMES[1:2]),
    ],
)
def test_files_folders_and_globs(corpus, inputs, expected):
    shards = list_shards([f"{corpus}/{name}" for name in inputs], OutputFolder(f"{corpus}/out", ".*"))
    assert [files.read(shard.uri).decode() for shard in shards] == sorted(expected)


def test_a_file_that_is_not_read_is_named(corpus, caplog):
    list_shards([corpus], OutputFolder(f"{corpus}/out", ".*"))
    assert [record.getMessage() for record in caplog.records if record.name.startswith("recam")] == [
        f"Not read, since it is of another type: {corpus}/notes.txt"
    ]


@pytest.mark.parametrize(
    ("name", "cause"), [("a", "check the path"), ("x*", "no file yet"), ("notes.txt", "another type")]
)
def test_an_input_without_shards_is_an_error(corpus, name, cause):
    with pytest.raises(UsageError, match=cause):
        list_shards([corpus, f"{corpus}/{name}"], OutputFolder(f"{corpus}/out", ".*"))


def test_no_input_may_lie_in_the_output_folder(corpus):
    with pytest.raises(UsageError, match="holds an input"):
        list_shards([f"{corpus}/a.jsonl"], OutputFolder(corpus, "own"))
    with pytest.raises(UsageError, match="lies in the output folder"):
        list_shards([corpus], OutputFolder(corpus, ".*"))


@pytest.mark.parametrize(("pattern", "named"), [("", ["b.jsonl", "disk"]), ("/*.jsonl", ["b.jsonl"]), ("/a*", [])])
def test_a_link_to_nothing_is_named(tmp_path, caplog, pattern, named):
    (tmp_path / "a.jsonl").touch()
    for name in ("b.jsonl", "disk", ".hidden"):
        (tmp_path / name).symlink_to(tmp_path / "unmounted")
    assert [shard.uri for shard in list_shards([f"{tmp_path}{pattern}"])] == [f"{tmp_path}/a.jsonl"]
    assert caplog.messages == [f"Not read, since it is a link to nothing: {tmp_path}/{name}" for name in named]


def test_a_missing_bucket_is_named(s3):
    with pytest.raises(UsageError, match=r"s3://nowhere/in.*NoSuchBucket"):
        list_shards(["s3://nowhere/in"])


def test_a_whole_bucket_is_an_input(bucket):
    files.write(f"{bucket}/a.jsonl", b"")
    assert [shard.uri for shard in list_shards([f"{bucket}/"])] == [f"{bucket}/a.jsonl"]


def test_copy_and_delete(folder, tmp_path_factory):
    local = str(tmp_path_factory.mktemp("local") / "file")
    files.write(local, b"content")
    files.copy(local, f"{folder}/a/one")
    files.copy(f"{folder}/a/one", f"{folder}/ab/two")
    files.copy(f"{folder}/ab/two", f"{local}.back")
    assert files.read(f"{local}.back") == b"content"
    files.delete_matching(f"{folder}/a", ".*")
    assert [file.uri for file in files.walk(folder)] == [f"{folder}/ab/two"]


def test_a_jobs_own_files_have_the_same_name_in_every_job(tmp_path, monkeypatch):
    job = tmp_path / "runtime_resources" / "working_dir_files" / "_ray_pkg_1"
    files.write(f"{job}/data/a.jsonl", b"")
    monkeypatch.chdir(job)
    for location in ("./data", f"{job}/data/*.jsonl", ".", "*"):
        assert [shard.uri for shard in list_shards([location])] == ["data/a.jsonl"]


def test_another_scheme_is_refused():
    with pytest.raises(UsageError, match="neither a local path nor an s3://"):
        files.normalize("gs://bucket/in")


def test_a_conditional_write_needs_the_version_that_is_there(folder):
    uri = f"{folder}/lease"
    assert not files.write_if(uri, b"0", '"' + "0" * 32 + '"')
    assert files.write_if(uri, b"1", None) and not files.write_if(uri, b"2", None)
    _, version = files.read_versioned(uri)
    assert files.write_if(uri, b"3", version) and not files.write_if(uri, b"4", version)
    assert files.read(uri) == b"3"


def test_a_listing_goes_past_one_page(bucket):
    names = [f"{bucket}/many/{number:04}" for number in range(1003)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda uri: files.write(uri, b""), names))
    assert [file.uri for file in files.walk(f"{bucket}/many")] == names


@pytest.mark.parametrize("location", ["s3://id:hunter2@bucket/in", "https://id:hunter2@host/in?Signature=hunter2"])
def test_a_key_in_a_uri_is_refused_and_not_repeated(location):
    with pytest.raises(UsageError) as refusal:
        files.normalize(location)
    assert "hunter2" not in str(refusal.value)


def test_a_file_name_that_is_not_utf8_is_named(tmp_path):
    (tmp_path / "caf\udce9.txt").touch()
    with pytest.raises(UsageError, match=r"name is not UTF-8.*caf"):
        files.walk(str(tmp_path))
