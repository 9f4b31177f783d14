import errno
import io
from contextlib import closing
from functools import partial
from threading import Event
from unittest import mock

import pytest
import torch

from recam.core.errors import RecamError
from recam.storage import files
from recam.training import checkpoints

DAMAGES = {
    "empty": lambda content: b"",
    "cut": lambda content: content[: len(content) // 2],
    "zeros": lambda content: content[:2000] + bytes(500) + content[2500:],
}


def save(workspace, write):
    with closing(checkpoints.Writer(workspace)) as writer:
        writer.save(write)


def test_training_goes_on_while_a_checkpoint_is_stored_and_hears_of_a_failure(tmp_path, monkeypatch):
    def slow_copy(*_):
        assert may_end.wait(60)
        raise RecamError("The disk is full.")

    may_end, writer = Event(), checkpoints.Writer(str(tmp_path))
    monkeypatch.setattr(files, "copy", slow_copy)
    monkeypatch.setattr(checkpoints, "_BRIEF_SECONDS", 0)
    writer.save(partial(torch.save, torch.zeros(9)))
    monkeypatch.setattr(writer, "_next_time", 0)
    assert not writer.is_ready
    may_end.set()
    with pytest.raises(RecamError, match="disk is full"):
        writer.close()


def test_checkpoints_take_at_most_a_twentieth_of_the_time(tmp_path, monkeypatch):
    clock = mock.Mock(return_value=0)
    monkeypatch.setattr(checkpoints, "time", mock.Mock(monotonic=clock))
    with closing(checkpoints.Writer(str(tmp_path))) as writer:
        writer.save(lambda _: clock.configure_mock(return_value=6))
    for now, is_ready in ((7, False), (119, False), (121, True)):
        clock.return_value = now
        assert writer.is_ready is is_ready


@pytest.mark.parametrize("damage", DAMAGES.values(), ids=DAMAGES)
def test_a_damaged_checkpoint_gives_way_to_the_one_before_and_then_to_a_fresh_start(folder, damage):
    for step in (1, 2, 3):
        save(folder, partial(torch.save, torch.full([1000], step)))
    damaged, (earlier, last) = {}, files.walk(folder)
    assert checkpoints.load(folder, torch.load, damaged)[0] == 3 and not damaged
    files.write(last.uri, damage(files.read(last.uri)))
    assert checkpoints.load(folder, torch.load, damaged)[0] == 2 and list(damaged) == [last.uri]
    files.write(earlier.uri, damage(files.read(earlier.uri)))
    assert checkpoints.load(folder, torch.load, damaged) is None


def test_a_failing_disk_is_no_damage(tmp_path):
    save(str(tmp_path), partial(torch.save, torch.zeros(9)))
    damaged, failure, real = {}, OSError(errno.EIO, "Input/output error"), io.open

    def failing(path, *arguments, **keywords):
        if str(path).endswith(".pt"):
            raise failure
        return real(path, *arguments, **keywords)

    refused = pytest.raises(RecamError, match="Input/output error")
    with mock.patch("io.open", failing), mock.patch("builtins.open", failing), refused:
        checkpoints.load(str(tmp_path), torch.load, damaged)
    assert not damaged
