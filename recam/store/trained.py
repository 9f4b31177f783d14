"""The folder that `recam train` writes: Hugging Face models, and system.json, which is written last.

The first stage's model is the folder itself, so that `from_pretrained` opens it. Later stages have subfolders.
"""

from collections.abc import Sequence
from typing import Any

from recam.records import Rejection
from recam.settings import DIGEST, SystemSpec
from recam.store import files, models
from recam.store.documents import read_document, write_document, write_rejections

FORMAT_VERSION = 1
_RUN_FILE = f"{DIGEST}/.*"


def read_description(folder: str) -> dict[str, Any] | None:
    return read_document(files.join(folder, "system.json"), FORMAT_VERSION)


def open_system(folder: str) -> SystemSpec | None:
    """The trained system in `folder`, wherever that has been moved since; None if there is none."""
    description = read_description(folder)
    if description is None:
        return None
    system = SystemSpec.model_validate(description["system"])
    stages = tuple(
        stage.model_copy(update={"model": models.pin_folder(stage_folder(folder, system, stage.name))})
        for stage in system.stages
    )
    return system.model_copy(update={"stages": stages})


def stage_folder(folder: str, system: SystemSpec, stage: str) -> str:
    return folder if stage == system.stages[0].name else files.join(folder, stage)


def checkpoints(folder: str) -> str:
    """Where unfinished runs keep their state and their finished stages."""
    return files.join(folder, "checkpoints")


def is_ours(folder: str) -> bool:
    """Whether `recam train` has written here, even if it did not finish."""
    return bool(read_description(folder) or files.matching(checkpoints(folder), _RUN_FILE))


def publish(draft: str, folder: str, record: dict[str, Any], rejections: Sequence[Rejection]) -> dict[str, Any]:
    """Bring the models from `draft` into `folder` and describe them. Until this, an earlier system stays whole."""
    files.delete(files.join(folder, "system.json"))
    for file in files.walk(draft):
        files.copy(file.uri, folder + file.uri.removeprefix(draft))
    files.delete_matching(files.join(folder, "rejected"), r"rows\.jsonl")
    if rejections:
        write_rejections(files.join(folder, "rejected", "rows.jsonl"), rejections)
    description = {"format_version": FORMAT_VERSION, **record}
    write_document(files.join(folder, "system.json"), description)
    files.delete_matching(checkpoints(folder), _RUN_FILE)
    return description
