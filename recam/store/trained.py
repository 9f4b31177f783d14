"""The folder that `recam train` writes: Hugging Face models, and system.json, which is written last.

The first stage's model is the folder itself, so that `from_pretrained` opens it. Later stages have subfolders,
as have the members of an ensemble.
"""

import logging
from collections.abc import Iterable, Sequence
from typing import Any

from recam.errors import UsageError
from recam.records import Rejection
from recam.settings import DIGEST, Ensemble, ModelRef, Recipe, StageSpec, SystemSpec, differences
from recam.store import files, models
from recam.store.documents import read_document, write_document, write_rejections

FORMAT_VERSION = 1
_RUN_FILE = f"{DIGEST}/.*"
_ROW_KEYS = "trained-rows.keys"

log = logging.getLogger(__name__)


def read_description(folder: str) -> dict[str, Any] | None:
    return read_document(files.join(folder, "system.json"), FORMAT_VERSION)


def open_system(folder: str) -> SystemSpec | None:
    """The trained system in `folder`, wherever that has been moved since; None if there is none."""
    description = read_description(folder)
    if description is None:
        return None
    system = SystemSpec.model_validate(description["system"])

    def located(chain: SystemSpec, place: str) -> SystemSpec:
        def pinned(stage: StageSpec) -> StageSpec:
            if system.ensemble and stage.model.on_hub:  # an untrained member, which was not copied
                return stage
            return stage.model_copy(update={"model": models.pin_folder(stage_folder(place, chain, stage.name))})

        return chain.model_copy(update={"stages": tuple(map(pinned, chain.stages))})

    return system.with_chains([located(chain, place) for chain, place in _chain_folders(folder, system)])


def starting_models(folder: str) -> list[ModelRef]:
    description = read_description(folder)
    return SystemSpec(**description["system"]).models if description else []


def rows_seen(weights: Iterable[ModelRef]) -> set[str]:
    """The keys of all rows that recam has trained any of these models on."""
    keys: set[str] = set()
    for folder in {model.name for model in weights if not model.on_hub}:
        if found := files.read_versioned(files.join(folder, _ROW_KEYS)):
            keys.update(found[0].decode().split())
        elif read_description(folder):
            log.warning("%s does not record the rows that it was trained on, so they cannot be kept out.", folder)
    return keys


def require_free(folder: str, sources: Iterable[ModelRef], overwrite: bool, members: int = 0) -> None:
    """Training must spoil neither what it starts from nor a model from elsewhere."""
    places = [folder, *(_member_folder(folder, index) for index in range(members))]
    if any(model.name in (*places, *_stored_model_folders(folder)) for model in sources):
        raise UsageError(f"{folder} holds the model that training starts from. Choose another --output.")
    if not overwrite and any(files.stat(files.join(place, "config.json")) for place in places) and not _is_ours(folder):
        raise UsageError(f"{folder} already holds a model. Choose another --output, or pass --overwrite.")


def if_trained_so(folder: str, settings: dict[str, Any]) -> dict[str, Any] | None:
    """The description of the finished system in `folder`, which must have been trained with `settings`."""
    stored = read_description(folder)
    if stored:
        # Through the classes, which fill in the settings that an earlier recam did not have.
        completed = {"system": SystemSpec(**stored["system"]), "recipe": Recipe(**stored.get("recipe", {}))}
        before = stored | {name: value.model_dump(mode="json") for name, value in completed.items()}
        if changes := differences({name: before.get(name) for name in settings}, settings):
            raise UsageError(
                f"{folder} holds a system that was trained otherwise: {changes}.\n"
                "Choose another --output, or pass --overwrite to replace it."
            )
        log.info("%s is already trained on these rows with these settings.", folder)
    return stored


def copy_members(ensemble: Ensemble, folder: str) -> None:
    for place, member in {place: member for member, place in _member_folders(folder, ensemble)}.items():
        seen = rows_seen(member.models)
        for stage in member.stages:
            target = stage_folder(place, member, stage.name)
            if not stage.model.on_hub:
                for file in models.model_files(stage.model.name):
                    files.copy(file.uri, files.join(target, files.basename(file.uri)))
                write_row_keys(target, seen)


def write_row_keys(folder: str, keys: set[str]) -> None:
    files.write(files.join(folder, _ROW_KEYS), "".join(f"{key}\n" for key in sorted(keys)).encode())


def stage_folder(folder: str, system: SystemSpec, stage: str) -> str:
    return folder if stage == system.stages[0].name else files.join(folder, stage)


def checkpoints(folder: str) -> str:
    """Where unfinished runs keep their state and their finished stages."""
    return files.join(folder, "checkpoints")


def publish(draft: str, folder: str, record: dict[str, Any], rejections: Sequence[Rejection]) -> dict[str, Any]:
    """Bring the models from `draft` into `folder` and describe them. Until this, an earlier system stays whole."""
    replaced = _stored_model_folders(folder)
    files.delete(files.join(folder, "system.json"))
    for place in replaced:  # or what the new system does not write over would still open
        for name in ("config.json", "model.safetensors", _ROW_KEYS):
            files.delete(files.join(place, name))
    for file in files.walk(draft):
        files.copy(file.uri, folder + file.uri.removeprefix(draft))
    files.delete_matching(files.join(folder, "rejected"), r"rows\.jsonl")
    if rejections:
        write_rejections(files.join(folder, "rejected", "rows.jsonl"), rejections)
        log.warning("%d rows were not used. %s gives the reasons.", len(rejections), files.join(folder, "rejected"))
    description = {"format_version": FORMAT_VERSION, **record}
    write_document(files.join(folder, "system.json"), description)
    files.delete_matching(checkpoints(folder), _RUN_FILE)
    return description


def _stored_model_folders(folder: str) -> list[str]:
    try:
        description = read_description(folder)
    except UsageError:  # --overwrite replaces a damaged one too
        return []
    if not description:
        return []
    system = SystemSpec(**description["system"])
    # Each member's own place, even where it shares another's: a copy may lie there.
    chains = [
        (chain, _member_folder(folder, index) if system.ensemble else folder)
        for index, chain in enumerate(system.chains)
    ]
    return [stage_folder(place, chain, stage.name) for chain, place in chains for stage in chain.stages]


def _chain_folders(folder: str, system: SystemSpec) -> list[tuple[SystemSpec, str]]:
    if not system.ensemble:
        return [(system, folder)]
    return _member_folders(folder, system.ensemble)


def _member_folders(folder: str, ensemble: Ensemble) -> list[tuple[SystemSpec, str]]:
    """Members that differ only in what they read share the first one's."""
    weights = [[(stage.name, stage.model) for stage in member.stages] for member in ensemble.members]
    return [
        (member, _member_folder(folder, weights.index(own)))
        for member, own in zip(ensemble.members, weights, strict=True)
    ]


def _member_folder(folder: str, index: int) -> str:
    return files.join(folder, "members", str(index + 1))


def _is_ours(folder: str) -> bool:
    """Whether `recam train` has written here, even if it did not finish."""
    return bool(read_description(folder) or files.matching(checkpoints(folder), _RUN_FILE))
