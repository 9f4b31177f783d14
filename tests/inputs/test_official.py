import hashlib
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from recam.core.errors import UsageError
from recam.inputs import official
from recam.storage import files
from tests.helpers import recam

CONTENTS = {file.path: f"{file.name}\r\n".encode() * 100 for file in official.FILES}
LAST = official.FILES[-1]


@pytest.fixture
def mirror(monkeypatch):
    """Serve stand-ins for the official files, and fail at the last one as the server's `fault` says."""
    ids = {path: hashlib.sha1(b"blob %d\0" % len(body) + body).hexdigest() for path, body in CONTENTS.items()}
    monkeypatch.setattr(official, "FILES", [replace(file, blob_id=ids[file.path]) for file in official.FILES])

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.asked.append(path := self.path.removeprefix("/data/"))
            body, fault = CONTENTS[path], server.fault if path == LAST.path else None
            if fault == "hang-up":
                return
            self.send_response(404 if fault == "missing" else 200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write({"cut": body[:50], "wrong": body.upper()}.get(fault, body))

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, server.fault = [], None
        monkeypatch.setattr(official, "SOURCE", f"http://127.0.0.1:{server.server_port}/data")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def stored(folder):
    return {files.basename(file.uri): files.read(file.uri) for file in files.walk(folder)}


@pytest.mark.parametrize("fault", ["missing", "cut", "wrong", "hang-up"])
def test_a_failed_download_leaves_no_part_says_what_to_do_and_is_made_up_for(mirror, folder, fault):
    expected, mirror.fault = {files.basename(path): body for path, body in CONTENTS.items()}, fault
    failed = recam("data", "fetch", "--output", folder)
    assert failed.code == 1 and f"{LAST.name} could not be downloaded" in failed.err
    assert f"into {folder} by hand" in failed.err
    assert stored(folder) == {name: body for name, body in expected.items() if name != LAST.name}
    mirror.asked, mirror.fault = [], None
    assert recam("data", "fetch", "--output", folder, "--json").json["downloaded"] == [LAST.name]
    assert (mirror.asked, stored(folder)) == ([LAST.path], expected)


def test_a_users_own_file_of_the_same_name_is_replaced_only_if_they_say_so(mirror, tmp_path):
    (tmp_path / LAST.name).write_text("mine")
    command = ("data", "fetch", "--output", tmp_path, "--source", f"{official.SOURCE}/")
    assert "pass --overwrite" in recam(*command).err and (tmp_path / LAST.name).read_text() == "mine"
    assert "1 downloaded, 8 there already" in recam(*command, "--overwrite").out


def test_the_checksums_are_those_of_the_real_files(recam_data):
    found = official.locate(str(recam_data))
    present = [file for file in official.FILES if (file.split, file.subtask) in found]
    assert len(present) >= 4 and all(file.matches(files.read(found[file.split, file.subtask])) for file in present)


def test_files_are_found_in_subfolders_unless_two_could_be_meant(tmp_path):
    files.write(f"{tmp_path}/data/{LAST.path}", b"")
    assert official.locate(str(tmp_path)) == {("test", "2"): f"{tmp_path}/data/{LAST.path}"}
    files.write(f"{tmp_path}/{LAST.name.upper()}", b"")
    with pytest.raises(UsageError, match="could be meant"):
        official.locate(str(tmp_path))
