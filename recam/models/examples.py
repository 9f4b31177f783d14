"""Define the examples that a model is fine-tuned on."""

from collections.abc import Sequence
from dataclasses import dataclass

from recam.models.inputs import Input
from recam.models.shared_passes import share_passes


@dataclass(frozen=True)
class Example:
    """An `Example` is an input with the classes that the model should predict at its wanted positions.

    Its score is the mean of its targets' log-probabilities, and its loss is minus that score.
    """

    input: Input
    targets: tuple[int, ...]  # a class for each wanted position, from the `first` on
    first: int = 0

    @property
    def options(self) -> tuple["Example", ...]:
        return (self,)

    @property
    def inputs(self) -> list[Input]:
        return [self.input]


@dataclass(frozen=True)
class Choice:
    """A `Choice` is a set of options, of which the model should score the right one highest.

    Options with the same `Input` share a pass through the model.
    """

    options: tuple[Example, ...]
    right: int

    @property
    def inputs(self) -> list[Input]:
        return list(dict.fromkeys(option.input for option in self.options))


@dataclass(frozen=True)
class MultiGapExample:
    """A `MultiGapExample` holds the examples of one row's gaps, which share passes. Its loss is their mean."""

    gaps: tuple[Example | Choice, ...]

    @classmethod
    def of(cls, gaps: Sequence[Example | Choice]) -> "MultiGapExample":
        """Combine the training examples for all gaps of one text into a single example.

        Those of their inputs that have the same tokens are merged, so that they share a forward pass.
        """
        parts = {part.input: part for part in share_passes([gap.inputs for gap in gaps])}

        def shared(example: Example) -> Example:
            part = parts[example.input]
            return Example(part.shared, example.targets, part.first_wanted)

        return cls(
            tuple(
                Choice(tuple(map(shared, gap.options)), gap.right) if isinstance(gap, Choice) else shared(gap)
                for gap in gaps
            )
        )

    @property
    def inputs(self) -> list[Input]:
        return list(dict.fromkeys(sequence for gap in self.gaps for sequence in gap.inputs))
