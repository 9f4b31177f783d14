"""Tell an UPDATE that has made a table's rows unusable from a DELETE, although both drop a file and add another.

Nothing links a rejected row to the row that it once was. So rows count as spoiled as far as a dropped file loses them
and more rows than usual are newly rejected in the same run.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from recam.outputs.facts import Facts
from recam.outputs.row_keys import are_in, concat_keys


class Spoiled(NamedTuple):
    """A `Spoiled` says how many of a dropped file's published rows may have been made unusable."""

    rows: int = 0
    published: int = 0  # by that file
    rejected_here: int = 0  # the newly rejected rows in one arriving file


def find_spoiled(arriving: Sequence[Facts], dropped: Sequence[Facts], usual_rejections: float) -> list[Spoiled]:
    """Return, for each arriving file with newly rejected rows, the dropped file that may have lost the most to them.

    `dropped` has the published rows of each file that a table has dropped, and `usual_rejections` is the number of
    rejected rows that the published results have for each scored one. Any other arriving file gets an empty result.
    """
    known = np.sort(concat_keys(rows["key"] for rows in dropped))
    is_new_scored = [rows["scored"][~are_in(rows["key"], known)] for rows in arriving]
    rejected = [int((~is_scored).sum()) for is_scored in is_new_scored]
    expected = usual_rejections * sum(int(is_scored.sum()) for is_scored in is_new_scored)
    unusual = max(0, round(sum(rejected) - expected))
    present = np.sort(concat_keys(rows["key"][rows["scored"]] for rows in arriving))
    losses = []
    for rows in dropped:
        keys = rows["key"][rows["scored"]]
        if len(keys):
            losses.append(Spoiled(min(unusual, int((~are_in(keys, present)).sum())), len(keys)))
    worst = max(losses, key=lambda loss: loss.rows / loss.published, default=Spoiled())
    return [worst._replace(rejected_here=count) if count else Spoiled() for count in rejected]
