"""Merge the inputs of one row's gaps into a single pass through the model wherever they have the same tokens."""

from collections.abc import Sequence
from typing import NamedTuple

from recam.core.records import group_by
from recam.models.inputs import Input, Output


class Part(NamedTuple):
    """A `Part` says where one input's wanted positions and picks lie among those of the pass that it shares."""

    input: Input
    shared: Input
    first_wanted: int = 0
    first_pick: int = 0

    def of(self, output: Output) -> Output:
        """Return this input's own scores and likeliest classes from the output of a forward pass that it shared."""
        if self.shared is self.input:
            return output
        scores = output.scores[self.first_pick : self.first_pick + len(self.input.picks)]
        return Output(scores, output.top[self.first_wanted : self.first_wanted + len(self.input.wanted)])


def share_passes(by_gap: Sequence[Sequence[Input]]) -> list[Part]:
    """Merge the model inputs for one text's gaps wherever they have the same tokens, so that they share a pass.

    It returns a `Part` for each input, in order, which says where its results lie in the merged input's output.
    """
    inputs = [sequence for gap_inputs in by_gap for sequence in gap_inputs]
    if len(by_gap) == 1:
        return [Part(sequence, sequence) for sequence in inputs]
    parts: dict[Input, Part] = {}
    for duplicates in group_by(inputs, lambda sequence: sequence.ids.tobytes()).values():
        wanted: list[int] = []
        picks: list[tuple[int, int]] = []
        offsets = []
        for sequence in duplicates:
            offsets.append((len(wanted), len(picks)))
            picks += [(len(wanted) + nth, token) for nth, token in sequence.picks]
            wanted += sequence.wanted
        shared = Input(duplicates[0].ids, wanted, tuple(picks))
        parts |= {
            sequence: Part(sequence, shared, *offset) for sequence, offset in zip(duplicates, offsets, strict=True)
        }
    return [parts[sequence] for sequence in inputs]
