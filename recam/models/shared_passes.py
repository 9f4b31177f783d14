"""Giving the gaps of one row a single pass through the model wherever their inputs have the same tokens."""

from collections.abc import Sequence
from typing import NamedTuple

from recam.core.records import group_by
from recam.models.inputs import Input, Output


class Part(NamedTuple):
    """Where an input's wanted positions and picks are among those of the pass that it shares."""

    input: Input
    shared: Input
    first_wanted: int = 0
    first_pick: int = 0

    def of(self, output: Output) -> Output:
        """Return the input's own part of the shared pass's output."""
        if self.shared is self.input:
            return output
        scores = output.scores[self.first_pick : self.first_pick + len(self.input.picks)]
        return Output(scores, output.top[self.first_wanted : self.first_wanted + len(self.input.wanted)])


def share_passes(by_gap: Sequence[Sequence[Input]]) -> list[Part]:
    """Return a part for each input of each gap of one row, in order."""
    inputs = [one for of_gap in by_gap for one in of_gap]
    if len(by_gap) == 1:
        return [Part(one, one) for one in inputs]
    parts: dict[Input, Part] = {}
    for same in group_by(inputs, lambda one: one.ids.tobytes()).values():
        wanted: list[int] = []
        picks: list[tuple[int, int]] = []
        firsts = []
        for one in same:
            firsts.append((len(wanted), len(picks)))
            picks += [(len(wanted) + nth, token) for nth, token in one.picks]
            wanted += one.wanted
        shared = Input(same[0].ids, wanted, tuple(picks))
        parts |= {one: Part(one, shared, *first) for one, first in zip(same, firsts, strict=True)}
    return [parts[one] for one in inputs]
