from zipfile import ZipFile

import numpy as np
import pytest

from recam.core.errors import UsageError
from recam.core.formats import RowFormat
from recam.inputs.labels import each_label, read_labels


@pytest.mark.parametrize(
    "text",
    [
        "0,3\n1,0\n",
        "\ufeff0,3\r\n\r\n1,0",
        "id,label\n1, 0\n0, 3\n",
        '"0";"3"\r1;0\r',
        "0\t3.0\n1\t0\n",
        "0,3,\n1,0,\n,,\n",
        "0E-10,3.000000000000000000e+00\n1.0000000000,0E-10\n",
    ],
)
def test_labels_as_users_save_them_in_a_folder_or_a_zip(tmp_path, text):
    (tmp_path / "Subtask1.CSV").write_bytes(text.encode())
    with ZipFile(tmp_path / "labels.zip", "w") as archive:
        archive.writestr("labels/subtask1.csv", text)
    assert read_labels(str(tmp_path), "1") == read_labels(str(tmp_path / "labels.zip"), "1") == {0: 3, 1: 0}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"0,3\n1,B\n", "Line 2"),
        (b"3\n0\n", "Line 1"),
        (b"0,3\n0,2\n", "a second label"),
        ("0,3".encode("utf-16"), "UTF-8"),
    ],
)
def test_labels_that_are_unclear_are_refused_with_the_cause(tmp_path, content, message):
    (tmp_path / "subtask1.csv").write_bytes(content)
    with pytest.raises(UsageError, match=message):
        read_labels(str(tmp_path), "1")


def test_labels_that_numpy_saved_name_their_subtask_and_row(tmp_path):
    np.savetxt(path := tmp_path / "a.csv", [[2, 10, 0]], delimiter=",", header="subtask,row,label", comments="")
    assert [(label.scope, label.key, label.option) for label in each_label(str(path), RowFormat())] == [("2", 10, 0)]


def test_a_missing_or_doubled_file_is_named(tmp_path):
    (tmp_path / "subtask1.csv").write_text("0,3")
    with pytest.raises(UsageError, match="holds no subtask2"):
        read_labels(str(tmp_path), "2")
    (tmp_path / "SUBTASK1.csv").write_text("0,3")
    with pytest.raises(UsageError, match="two files called"):
        read_labels(str(tmp_path), "1")


@pytest.mark.parametrize("offset", [8, 10], ids=["password", "compression"])
def test_a_zip_that_cannot_be_unpacked_is_a_clear_error(tmp_path, offset):
    with ZipFile(path := tmp_path / "labels.zip", "w") as archive:
        archive.writestr("subtask1.csv", "0,3")
    content = bytearray(path.read_bytes())
    content[content.index(b"PK\x01\x02") + offset] = 9
    path.write_bytes(content)
    with pytest.raises(UsageError, match="cannot be read"):
        read_labels(str(path), "1")
