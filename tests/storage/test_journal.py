from random import Random

from recam.storage import files
from recam.storage.journal import Journal


def test_it_holds_what_it_was_last_given_in_few_files(tmp_path):
    random, values, written = Random(0), {}, 0
    for night in range(128):
        values = {key: value for key, value in values.items() if random.random() > 0.002} | {str(night): night}
        journal = Journal(str(tmp_path), int)
        content, merged = journal.update(values)
        files.write(f"{tmp_path}/{journal.next_name}", content)
        assert Journal(str(tmp_path), int).values == values  # if the run dies here
        for name in merged:
            files.delete(f"{tmp_path}/{name}")
        assert Journal(str(tmp_path), int).values == values and len(files.walk(str(tmp_path))) <= 8
        written += content.count(b":")
    assert written < 8 * 128
