"""The keyword arguments of the Python functions. Each is the flag of the same name, with underscores."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import fields
from datetime import timedelta
from enum import StrEnum
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, Field, GetPydanticSchema, TypeAdapter, ValidationError
from typing_extensions import TypedDict  # pydantic needs this one on Python 3.11

from recam.core.errors import UsageError
from recam.core.settings import Context, Device, Loss, Precision, Preset, Similarity, TrainingPreset

Value = TypeVar("Value")

_LONGEST = timedelta(days=365)


def _one_of(choices: type[StrEnum]) -> GetPydanticSchema:
    return GetPydanticSchema(lambda _, schema_of: schema_of(choices))


def seconds(duration: str | float | timedelta) -> float:
    if isinstance(duration, timedelta):
        duration = duration.total_seconds()
    elif isinstance(duration, str):
        parts = re.fullmatch(r"(?:([\d.]+)h)?(?:([\d.]+)m(?:in)?)?(?:([\d.]+)s?)?", "".join(duration.lower().split()))
        duration = (
            sum(float(part) * unit for part, unit in zip(parts.groups("0"), (3600, 60, 1), strict=True)) if parts else 0
        )
    if not 0 < duration <= _LONGEST.total_seconds():
        raise ValueError("write a time of up to a year, such as 90s, 30m or 1h30m")
    return duration


Duration = Annotated[str | float | timedelta, AfterValidator(seconds)]
Location = Annotated[str | os.PathLike[str], AfterValidator(os.fspath)]
Locations = Location | Iterable[Location]
Share = Annotated[float, Field(ge=0, le=1)]
Positive = Annotated[int, Field(gt=0, strict=True)]
Count = Annotated[int, Field(ge=0, strict=True)]


class _CommonOptions(TypedDict, total=False):
    model: Location | None
    context: Annotated[str, _one_of(Context)] | None
    summarizer: Location | None
    vectors: Location | None
    max_tokens: Positive | None
    subtask: Annotated[str | int, AfterValidator(lambda name: str(name).strip() or None)] | None
    device: Annotated[str, _one_of(Device)]
    precision: Annotated[str, _one_of(Precision)]
    tuned_gpu: bool
    verbose: bool


class _JobOptions(TypedDict, total=False):
    summary_cache: Location | None
    embedding_cache: Location | None
    overwrite: bool
    max_wait: Duration | None
    deadline: Duration | None


class LoadOptions(_CommonOptions, total=False):
    preset: Annotated[str, _one_of(Preset)]
    reread_below: Share | None
    min_confidence: Share | None


class DatasetOptions(LoadOptions, total=False):
    workers: Positive | None


class ScoreOptions(DatasetOptions, _JobOptions, total=False):
    prune: bool
    retry_rejected: bool
    accept: bool
    dry_run: bool
    min_accuracy: Share | None
    max_drop: Share | None
    max_rejected: Count | Share | None
    nightly: bool


class TrainOptions(_CommonOptions, _JobOptions, total=False):
    preset: Annotated[str, _one_of(TrainingPreset)]
    workers: Positive | None
    similarity: Annotated[str, _one_of(Similarity)] | None
    member: Location | list[Location] | None
    ask_below: Share | None
    in_passage: bool | None
    rarity: bool | None
    temperature: Annotated[float, Field(ge=0.1, le=10)] | None
    loss: Annotated[str, _one_of(Loss)] | None
    epochs: Positive | None
    learning_rate: float | None
    batch_size: Positive | None
    top_layers: Positive | Literal["all"] | None
    dropout: bool | None
    holdout: float | None
    evaluations_per_epoch: Positive | None
    dev_rows: Count | None
    seed: Annotated[Count, Field(lt=2**32)]


def checked(options: Mapping[str, Any], kind: Any) -> dict[str, Any]:
    """The options that are given, as the settings take them. None is not given."""
    given = {name: value for name, value in options.items() if value is not None or name not in kind.__annotations__}
    for name in given.keys() - kind.__annotations__.keys():
        raise UsageError(f"There is no option called '{name}'. Choose from {', '.join(sorted(kind.__annotations__))}.")
    try:
        return TypeAdapter(kind).validate_python(given)
    except ValidationError as error:
        first = error.errors()[0]
        raise UsageError(f"{first['loc'][0]} cannot be {first['input']!r}. {first['msg']}.") from None


def build(settings: type[Value], options: Mapping[str, Any], **others: Any) -> Value:
    """A dataclass, from those of `options` that are its fields."""
    names = {field.name for field in fields(settings)}  # type: ignore[arg-type]
    return settings(**{name: value for name, value in options.items() if name in names} | others)


def listed(locations: Locations | None) -> list[str]:
    """One location may stand for a list of one."""
    if isinstance(locations, str | os.PathLike | Mapping) or not isinstance(locations, Iterable):
        return [] if locations is None else [one_location(locations)]
    return [one_location(location) for location in locations]


def one_location(location: object) -> str:
    if not isinstance(location, str | os.PathLike):
        raise UsageError(
            f"{location!r:.60} is no name, path or URI. For questions in memory, use recam.load().predict."
        )
    return os.fspath(location)
