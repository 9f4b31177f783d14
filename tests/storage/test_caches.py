import hashlib
from unittest.mock import Mock

from recam.core.errors import UsageError
from recam.core.formats import ModelRef
from recam.core.records import Summary
from recam.storage import files
from recam.storage.cache_files import Caches, merge_small_files
from recam.storage.caches import SummaryCache

MODEL = ModelRef(name="a/summarizer", revision="one", on_hub=True)
SUMMARIES = {hashlib.sha256(b"%d" % n).digest(): Summary(f"£{n}", n % 2 == 0) for n in range(600)}
KEYS = list(SUMMARIES)


def fill(folder):
    cache = SummaryCache(folder, MODEL)
    for key in KEYS[:590]:
        cache.add({key: SUMMARIES[key]})
    cache.save()
    cache.save()


def test_summaries_are_kept_in_batches_by_passage_and_weights(folder):
    assert SummaryCache(folder, MODEL).find(KEYS) == {}
    fill(folder)
    assert len(files.walk(folder)) == 3
    moved = SummaryCache(folder, MODEL.model_copy(update={"name": "elsewhere"}))
    near_miss = KEYS[1][:8] + bytes(24)
    assert moved.find([*KEYS[::7], near_miss]) == {key: SUMMARIES[key] for key in KEYS[:590:7]}
    assert SummaryCache(folder, MODEL.model_copy(update={"revision": "two"})).find(KEYS) == {}


def test_a_damaged_batch_costs_only_its_own_summaries(folder):
    fill(folder)
    files.write(min(files.walk(folder), key=lambda file: file.size).uri, b"damaged")
    assert sorted(SummaryCache(folder, MODEL).find(KEYS)) == sorted(KEYS[:512])


def test_the_files_of_many_nights_are_merged_under_a_reader(tmp_path):
    folder, early = str(tmp_path), SummaryCache(str(tmp_path), MODEL)
    for night, key in enumerate(KEYS[:200]):
        cache = SummaryCache(folder, MODEL)
        cache.add({key: SUMMARIES[key]})
        cache.save()
        merge_small_files(Caches(folder))
        assert len(files.walk(folder)) <= 12
        if night == 5:
            assert early.find(KEYS[:1])
    assert early.find(KEYS[:6]) == {key: SUMMARIES[key] for key in KEYS[:6]}
    assert SummaryCache(folder, MODEL).find(KEYS) == {key: SUMMARIES[key] for key in KEYS[:200]}


def test_a_cache_that_may_only_be_added_to_is_not_merged(tmp_path, monkeypatch):
    for key in KEYS[:20]:
        cache = SummaryCache(str(tmp_path), MODEL)
        cache.add({key: SUMMARIES[key]})
        cache.save()
    monkeypatch.setattr(files, "delete", Mock(side_effect=UsageError("AccessDenied")))
    merge_small_files(Caches(str(tmp_path)))
    assert len(files.walk(str(tmp_path))) == 20
