"""These functions write the same rows in every input format."""

import csv
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq

from recam.storage import files


def json_lines(rows, ending="\n"):
    return "".join(json.dumps(row, ensure_ascii=False) + ending for row in rows).encode()


def json_array(rows, indent=None):
    return json.dumps(rows, ensure_ascii=False, indent=indent).encode()


def delimited(rows, delimiter=",", **dialect):
    text = io.StringIO()
    writer = csv.DictWriter(
        text, list(rows[0] if rows else ["article", "question", "options"]), delimiter=delimiter, **dialect
    )
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue().encode()


def parquet(rows, group_rows=None):
    content = pa.BufferOutputStream()
    pq.write_table(pa.Table.from_pylist(rows), content, row_group_size=group_rows)
    return content.getvalue().to_pybytes()


def compressed(content, codec):
    return pa.compress(content, codec, asbytes=True)


def saved(folder, name, content):
    files.write(f"{folder}/{name}", content)
    return files.stat(f"{folder}/{name}")
