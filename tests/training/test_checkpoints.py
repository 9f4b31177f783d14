import errno
import io
from functools import partial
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


@pytest.mark.parametrize("damage", DAMAGES.values(), ids=DAMAGES)
def test_a_damaged_checkpoint_gives_way_to_the_one_before_and_then_to_a_fresh_start(folder, damage):
    for step in (1, 2, 3):
        checkpoints.save(folder, partial(torch.save, torch.full([1000], step)))
    damaged, (earlier, last) = {}, files.walk(folder)
    assert checkpoints.load(folder, torch.load, damaged)[0] == 3 and not damaged
    files.write(last.uri, damage(files.read(last.uri)))
    assert checkpoints.load(folder, torch.load, damaged)[0] == 2 and list(damaged) == [last.uri]
    files.write(earlier.uri, damage(files.read(earlier.uri)))
    assert checkpoints.load(folder, torch.load, damaged) is None


def test_a_failing_disk_is_no_damage(tmp_path):
    checkpoints.save(str(tmp_path), partial(torch.save, torch.zeros(9)))
    damaged, failure, real = {}, OSError(errno.EIO, "Input/output error"), io.open

    def failing(path, *arguments, **keywords):
        if str(path).endswith(".pt"):
            raise failure
        return real(path, *arguments, **keywords)

    refused = pytest.raises(RecamError, match="Input/output error")
    with mock.patch("io.open", failing), mock.patch("builtins.open", failing), refused:
        checkpoints.load(str(tmp_path), torch.load, damaged)
    assert not damaged
