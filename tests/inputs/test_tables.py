"""Delta and Iceberg tables as their own libraries write them, on a disk and in S3."""

import json
import os
import sys

import pyarrow as pa
import pytest
from deltalake import DeltaTable, TableFeatures, write_deltalake
from pyiceberg.catalog import load_catalog
from pyiceberg.manifest import DataFileContent
from pyiceberg.table import DataScan

from recam.core.errors import NoInput, RecamError, UsageError
from recam.core.formats import RowFormat
from recam.inputs.shards import list_shards
from recam.storage import files
from tests.helpers import recam, write_rows
from tests.stand_in import ids, rows

A, B, C = rows("a", 40), rows("b", 40), rows("c", 10)
BY_DAY = [row | {"dt": day} for day, day_rows in (("1 é", A), ("2", B)) for row in day_rows]


class Delta:
    def __init__(self, folder, *_):
        self.input, self._options = folder, {"aws_allow_http": "true"} if files.is_s3(folder) else None

    def append(self, new_rows, **options):
        write_deltalake(
            self.input, pa.Table.from_pylist(new_rows), mode="append", storage_options=self._options, **options
        )

    @property
    def table(self):
        return DeltaTable(self.input, storage_options=self._options)

    def optimize(self):
        self.table.optimize.compact()

    def delete(self, condition):
        self.table.delete(condition)

    def set_question(self, row):
        self.table.update(new_values={"question": row["question"]}, predicate=f"id = '{row['id']}'")

    def snapshot(self):
        return str(self.table.version())


class Iceberg:
    input = "iceberg://lake/news.cloze"

    def __init__(self, folder, scratch, monkeypatch):
        warehouse = folder if files.is_s3(folder) else f"file://{folder}"
        settings = {"type": "sql", "uri": f"sqlite:///{scratch}/catalog.db", "warehouse": warehouse}
        settings |= {"s3.endpoint": os.environ["AWS_ENDPOINT_URL"], "s3.region": "us-east-1"}
        monkeypatch.setattr("pyiceberg.catalog._ENV_CONFIG.config", {"catalog": {"lake": settings}})
        self._catalog = load_catalog("lake")
        self._catalog.create_namespace("news")

    def append(self, new_rows):
        table = pa.Table.from_pylist(new_rows)
        self._catalog.create_table_if_not_exists("news.cloze", table.schema).append(table)

    @property
    def table(self):
        return self._catalog.load_table("news.cloze")

    def optimize(self):
        self.table.overwrite(self.table.scan().to_arrow())

    def delete(self, condition):
        self.table.delete(condition)

    def set_question(self, row):
        self.table.overwrite(pa.Table.from_pylist([row]), f"id = '{row['id']}'")

    def snapshot(self):
        return str(self.table.current_snapshot().snapshot_id)


@pytest.fixture(params=[Delta, Iceberg])
def table(request, corpus, tmp_path, monkeypatch):
    return request.param(corpus.input, tmp_path, monkeypatch)


@pytest.fixture
def iceberg(corpus, tmp_path, monkeypatch):
    (table := Iceberg(corpus.input, tmp_path, monkeypatch)).append(A)
    return table


def test_each_night_has_the_tables_present_rows_once_and_scores_only_new_ones(corpus, table):
    def night(published, scored, lost=0, code=0):
        corpus.run(inputs=[table.input], code=code)
        record = corpus.record()
        assert (corpus.published(), sorted(corpus.asked)) == (ids(published), ids(scored))
        assert (record["new"]["scored"], sum(record["lost"].values())) == (len(scored), lost)
        assert [entry["snapshot"] for entry in record["tables"]] == [table.snapshot()]

    table.append(A)
    table.append(B)
    night(A + B, A + B)
    table.optimize()
    table.append(C)
    night(A + B + C, C)
    table.delete("id != 'a1' AND id < 'b3'")  # most of one file
    left = [row for row in A + B + C if row["id"] == "a1" or row["id"] >= "b3"]
    night(left, [], lost=90 - len(left))
    table.set_question(changed := C[0] | {"question": "Another @placeholder."})
    night(left, [changed], lost=1)
    night(left, [])
    table.delete("id >= 'a'")
    night([], [], lost=len(left), code=4)
    with pytest.raises(NoInput):
        list_shards([table.input])


def test_held_rows_stay_held_through_a_rewrite_and_their_deletion_ends_the_hold(local_corpus):
    corpus, table = local_corpus, Delta(local_corpus.input)
    table.append(A)
    corpus.run("--min-accuracy", "90%")
    table.append(rows("bad", 10, label=1))
    corpus.run("--min-accuracy", "90%", code=3)
    table.optimize()
    corpus.run(code=3)
    assert (corpus.published(), corpus.held()) == (ids(A), 10)
    table.delete("id != 'bad1' AND id != 'a1'")
    corpus.run(code=3)
    assert (corpus.published(), corpus.held()) == (ids(A), 1)
    table.delete("id = 'bad1'")
    corpus.run()
    assert (corpus.published(), corpus.held()) == (["a1"], 0)


def test_an_update_that_fails_a_gate_leaves_the_earlier_rows(local_corpus):
    corpus, table = local_corpus, Delta(local_corpus.input)
    table.append(A)
    corpus.run()
    table.table.update({"question": "question || ' Now.'", "label": "1"})
    corpus.run("--min-accuracy", "90%", code=3)
    assert (corpus.published(), corpus.held(), corpus.metrics()["subtasks"]["unspecified"]["correct"]) == (
        ids(A),
        40,
        40,
    )
    corpus.run("--accept")
    assert (corpus.published(), corpus.metrics()["subtasks"]["unspecified"]["correct"]) == (ids(A), 0)


@pytest.mark.parametrize("spoiled", [30, 40])
@pytest.mark.parametrize("is_mended", [False, True])
def test_an_update_that_makes_most_rows_unusable_waits(local_corpus, spoiled, is_mended):
    corpus, table = local_corpus, Delta(local_corpus.input)
    table.append(A)
    corpus.run()
    those = f"id IN {tuple(row['id'] for row in A[:spoiled])}"
    table.table.update({"question": "replace(question, '@placeholder', 'GAP')"}, predicate=those)
    assert "rejected rows may have replaced" in corpus.run(code=3).err and corpus.published() == ids(A)
    table.append(C)
    corpus.run(code=3)
    table.optimize()
    corpus.run(code=3)
    assert corpus.published() == ids(A, C)
    if is_mended:
        table.table.update({"question": "replace(question, 'GAP', '@placeholder')"}, predicate=those)
        corpus.run()
        assert (corpus.published(), corpus.asked) == (ids(A, C), [])
    else:
        corpus.run("--accept")
        assert corpus.published() == ids(A[spoiled:], C)
        table.append(B[:1])
        table.optimize()
        corpus.run()
        assert corpus.published() == ids(A[spoiled:], B[:1], C)


def without_gap(good):
    return [row | {"question": row["question"].replace("@placeholder", "GAP")} for row in good]


@pytest.mark.parametrize("long_rejected", [0, 70])
@pytest.mark.parametrize("is_held_first", [False, True])
def test_good_rows_in_the_same_new_file_do_not_hide_such_an_update(local_corpus, long_rejected, is_held_first):
    corpus, table = local_corpus, Delta(local_corpus.input)
    table.append(A + without_gap(rows("bad", long_rejected)))
    corpus.run()
    table.table.update({"question": "replace(question, '@placeholder', 'GAP')"})
    if is_held_first:
        corpus.run(code=3)
    table.append(C if long_rejected else B + C)
    table.optimize()
    corpus.run(code=3)
    assert corpus.published() == ids(A)


@pytest.mark.parametrize("deleted", ["id = 'a0'", "id < 'b'"])
def test_a_delete_does_not_wait_for_rejected_rows_that_cannot_explain_it(local_corpus, deleted):
    corpus, table = local_corpus, Delta(local_corpus.input)
    table.append(A)
    table.append(B + without_gap(rows("bad", 40)))
    corpus.run()
    table.delete(deleted)
    new = C if deleted == "id = 'a0'" else rows("d", 80)  # with the usual one rejected row for two scored
    table.append(new + without_gap(rows("worse", 15 if new is C else 40)))
    corpus.run()
    assert corpus.published() == ids(A[1:] if new is C else [], B, new)


def test_a_kept_column_keeps_its_type_when_the_library_rewrites_it_as_a_view(local_corpus):
    corpus, table = local_corpus, Delta(local_corpus.input)
    more = {"site": "x", "meta": {"tags": ["y"]}}
    table.append([row | more for row in A])
    table.delete("id = 'a0'")
    corpus.run("--keep-columns", "site,meta")
    table.append([row | more for row in B])
    assert "several types" not in corpus.run().err
    assert [{name: row[name] for name in more} for row in corpus.predictions()] == [more] * 79


@pytest.mark.parametrize(("whole", "code"), [(False, 4), (True, 0)])
def test_a_table_without_a_file_left_drops_its_results(local_corpus, whole, code):
    corpus, table = local_corpus, Delta(f"{local_corpus.input}/table")
    table.append(BY_DAY, partition_by=["dt"])
    corpus.write("other.jsonl", C)
    inputs = [corpus.input if whole else f"{table.input}/dt=2"]
    corpus.run(inputs=inputs)
    table.delete("id >= 'a'")
    table.table.vacuum(0, dry_run=False, enforce_retention_duration=False)
    corpus.run(inputs=inputs, code=code)
    assert corpus.published() == (ids(C) if whole else [])
    corpus.run(inputs=[f"{table.input}/dt=3"], code=4)


def test_removed_files_are_left_out_however_they_are_reached_and_other_files_are_read(tmp_path):
    (table := Delta(str(tmp_path))).append(A)
    table.delete("id = 'a0'")
    others = [write_rows(tmp_path / name, C) for name in ("more.jsonl", "state.json")]
    write_rows(tmp_path / "metadata/v1.metadata.json", [{}])
    [live], as_a_shell_would = table.table.file_uris(), list(map(str, tmp_path.glob("*.parquet")))
    assert [shard.uri for shard in list_shards([table.input])] == sorted([live, *others])
    assert len(as_a_shell_would) == 2 and [shard.uri for shard in list_shards(as_a_shell_would)] == [live]


def test_after_a_rollback_the_rewritten_rows_stay_and_the_withdrawn_ones_wait(local_corpus):
    corpus, table = local_corpus, Delta(local_corpus.input)
    table.append(A)
    table.append(B)
    corpus.run()
    table.append(C)
    table.optimize()
    corpus.run()
    corpus.rollback()
    corpus.run(code=3)
    assert corpus.published() == ids(A, B)
    corpus.run("--accept")
    assert (corpus.published(), corpus.asked) == (ids(A, B, C), [])


def test_another_system_needs_no_prune_for_files_that_the_table_has_dropped(local_corpus):
    corpus, table = local_corpus, Delta(local_corpus.input)
    table.append(A)
    table.append(B)
    corpus.run()
    table.optimize()
    plan = corpus.run("--dry-run", "--json").json
    assert (len(plan["vanished"]["removed"]), plan["vanished"]["kept"]) == (2, [])
    corpus.run("--overwrite", model="other")
    assert (corpus.published(), corpus.answered_by()) == (ids(A, B), {"other"})


def test_a_partition_is_a_column_and_a_run_on_one_leaves_the_others_results(corpus):
    (table := Delta(corpus.input)).append(BY_DAY, partition_by=["dt"])
    corpus.run("--keep-columns", "dt")
    assert {row["id"]: row["dt"] for row in corpus.predictions()} == {row["id"]: row["dt"] for row in BY_DAY}
    table.delete("id IN ('a0', 'b0')")
    corpus.run(inputs=[f"{table.input}/dt=2"])
    assert corpus.published() == ids(A, B[1:])
    assert len(list_shards([f"{table.input}/dt=*/*.parquet"])) == len(list_shards([corpus.folder + "/i*"])) == 2


def test_a_table_is_found_from_the_working_folder(tmp_path, monkeypatch):
    Delta(str(tmp_path / "my table")).append(A)
    monkeypatch.chdir(tmp_path / "my table")
    assert recam("data", "check", ".", "--json").json["rows"]["usable"] == 40


def test_deletion_vectors_are_refused_only_where_there_are_some(tmp_path):
    (table := Delta(str(tmp_path))).append(A)
    table.table.alter.add_feature(TableFeatures.DeletionVectors, allow_protocol_versions_increase=True)
    [shard] = list_shards([table.input])
    # Rows 0 and 1 as a portable Roaring bitmap, in Z85. `deltalake` itself writes no deletion vectors.
    vector = {"storageType": "i", "pathOrInlineDv": z85(ROWS_0_AND_1), "sizeInBytes": 36, "cardinality": 2}
    file = {"path": files.basename(shard.uri), "partitionValues": {}, "size": shard.size, "dataChange": True}
    added = file | {"modificationTime": 0, "stats": '{"numRecords": 40}', "deletionVector": vector}
    (tmp_path / f"_delta_log/{2:020}.json").write_text(
        f"{json.dumps({'remove': file})}\n{json.dumps({'add': added})}\n"
    )
    with pytest.raises(UsageError, match=r"has deletion vectors.*PURGE"):
        list_shards([table.input])


ROWS_0_AND_1 = bytes.fromhex("d1d33964 0100000000000000 00000000 3a300000 01000000 00000100 10000000 00000100")


def z85(content):
    digits = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ.-:+=^!/*?&<>()[]{}@%$#"
    words = (int.from_bytes(content[start : start + 4]) for start in range(0, len(content), 4))
    return "".join(digits[word // 85**power % 85] for word in words for power in range(4, -1, -1))


def test_column_mapping_is_refused_by_name(tmp_path):
    Delta(str(tmp_path)).append(A, configuration={"delta.columnMapping.mode": "name"})
    with pytest.raises(UsageError, match="has column mapping"):
        list_shards([str(tmp_path)])


def test_a_lost_file_a_damaged_log_and_a_missing_library_are_named(tmp_path, monkeypatch):
    Delta(str(tmp_path)).append(A)
    next(tmp_path.glob("*.parquet")).unlink()
    with pytest.raises(UsageError, match="has lost its file"):
        list_shards([str(tmp_path)])
    next(tmp_path.glob("_delta_log/*.json")).write_text("{")
    with pytest.raises(RecamError, match=r"The log of the table .* cannot be read"):
        list_shards([str(tmp_path)])
    monkeypatch.setitem(sys.modules, "deltalake", None)
    with pytest.raises(UsageError, match=r"needs deltalake\. Install recam's extra 'delta'"):
        list_shards([str(tmp_path)])


def test_an_iceberg_table_is_given_by_its_catalog_a_metadata_file_or_a_hint(iceberg):
    first = iceberg.table.metadata_location.removeprefix("file://")
    iceberg.append(B)
    folder = first.partition("/metadata/")[0]
    assert [len(list_shards([location])) for location in (first, iceberg.input)] == [1, 2]
    with pytest.raises(UsageError, match="only its catalog knows"):
        list_shards([folder])
    files.write(f"{folder}/metadata/version-hint.text", files.basename(first).encode())
    assert list_shards([folder]) == list_shards([first])
    with pytest.raises(UsageError, match="There is no table"):
        list_shards([iceberg.input + "s"])


def test_a_renamed_column_is_refused_if_it_is_read(iceberg):
    with iceberg.table.update_schema() as update:
        update.rename_column("label", "gold")
    with pytest.raises(UsageError, match="renamed or dropped the column 'label'"):
        list_shards([iceberg.input])
    assert list_shards([iceberg.input], form=RowFormat(column={"label": ("answer",)}))


def test_delete_files_are_refused_by_name(iceberg, monkeypatch):
    [task] = iceberg.table.scan().plan_files()
    task.delete_files = {DataFileContent.POSITION_DELETES}  # `pyiceberg` itself writes none
    monkeypatch.setattr(DataScan, "plan_files", lambda _: [task])
    with pytest.raises(UsageError, match="has delete files"):
        list_shards([iceberg.input])
