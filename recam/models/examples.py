"""What a model is fine-tuned on."""

from dataclasses import dataclass

from recam.models.inputs import Input


@dataclass(frozen=True)
class Example:
    """Its score is the mean of its targets' log-probabilities, and its loss is minus that."""

    input: Input
    targets: tuple[int, ...]  # a class for each wanted position

    @property
    def options(self) -> tuple["Example", ...]:
        return (self,)

    @property
    def inputs(self) -> list[Input]:
        return [self.input]


@dataclass(frozen=True)
class Choice:
    """Options that compete with each other alone. Those with the same `Input` share a pass through the model."""

    options: tuple[Example, ...]
    right: int

    @property
    def inputs(self) -> list[Input]:
        return list(dict.fromkeys(option.input for option in self.options))
