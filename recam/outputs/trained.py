"""The folder that `recam train` writes holds Hugging Face models, and system.json, which describes them.

The first stage's model is the folder itself, so that `from_pretrained` opens it. Later stages have subfolders,
as have the members of an ensemble.
"""

import json
import logging
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from recam.core.digests import DIGEST, differences
from recam.core.errors import UsageError
from recam.core.formats import (
    FORMAT_VERSION,
    PROMPTED_SYSTEM_FORMAT_VERSION,
    ModelRef,
    Recipe,
    StageSpec,
    SystemDocument,
    SystemSpec,
    TrainingDocument,
)
from recam.core.records import Rejection
from recam.core.wording import counted
from recam.storage import files, model_digests, swap, weights
from recam.storage.documents import document_bytes, read_document, rejection_line
from recam.storage.model_digests import DESCRIPTION, PLACE, ROW_KEYS

_REJECTED = "rejected/rows.jsonl"
_RUN_FILE = f"{DIGEST}/.*"
REPORT, LOGS, STEPS, EVENTS = "report.html", "logs", "steps.jsonl", r"events\.out\.tfevents\.[^/]+"
_ACCOUNT_FILE = rf"{re.escape(REPORT)}|{LOGS}/({re.escape(STEPS)}|{EVENTS})"
_SYSTEM_FILE = rf"{PLACE}({weights.MODEL_FILE}|{re.escape(ROW_KEYS)})|{re.escape(_REJECTED)}|{_ACCOUNT_FILE}"
OWN_FILES = rf"{_SYSTEM_FILE}|(system|lease)\.json|checkpoints/{_RUN_FILE}"

log = logging.getLogger(__name__)


def read_description(folder: str) -> dict[str, Any] | None:
    return read_document(files.join(folder, DESCRIPTION), SystemDocument)


def open_system(folder: str, known: Sequence[ModelRef] = ()) -> SystemSpec | None:
    """Return the specification of the trained system in a folder, or None if the folder holds none.

    Its model references are set to the files' present location and revision, since the folder may have moved.
    """
    swap.finish_interrupted(folder, DESCRIPTION)
    description = read_description(folder)
    if description is None:
        return None
    system = SystemSpec.model_validate(description["system"])

    def located(chain: SystemSpec, place: str) -> SystemSpec:
        def pinned(stage: StageSpec) -> StageSpec:
            if system.ensemble and stage.model.on_hub:  # an untrained member, which was not copied
                return stage
            model = weights.pin_folder(stage_folder(place, chain, stage.name), known)
            return stage.model_copy(update={"model": model.prompted(stage.model.prompt)})

        return chain.model_copy(update={"stages": tuple(map(pinned, chain.stages))})

    system = system.with_chains([located(chain, place) for chain, place in _chain_folders(folder, system)])
    return system.model_copy(update={"replicate": SystemDocument(**description).replicate})


def system_of(model: ModelRef, name: str) -> SystemSpec | None:
    """Return the specification of a one-stage system that uses this model as training set up the stage `name`.

    Return None if recam did not train the model as that stage.
    """
    if model.on_hub or not (owner := model_digests.owner(model.name)):
        return None
    folder, description = owner
    for chain, place in _chain_folders(folder, SystemDocument(**description).system):
        for stage in chain.stages:
            if stage.name == name and stage_folder(place, chain, name) == model.name:
                located = stage.model_copy(update={"model": model.prompted(stage.model.prompt)})
                return SystemSpec(name=name, stages=(located,), summarizer=chain.summarizer)
    return None


def logged_steps(folder: str) -> list[dict[str, Any]]:
    """Return the records of training steps in a folder's JSON Lines log, or none if it is absent or damaged.

    A last line that a crash has cut short is left out.
    """
    uri = files.join(folder, LOGS, STEPS)
    try:
        return [json.loads(line) for line in files.read(uri).split(b"\n")[:-1]] if files.stat(uri) else []
    except ValueError:
        log.warning("%s is damaged, so the curves lack its steps.", uri)
        return []


def starting_models(folder: str, overwrite: bool) -> list[ModelRef]:
    """Return the models that a folder's system was trained from, so that a rerun keeps their hub revisions."""
    if overwrite or not (description := read_description(folder)):
        return []
    document = SystemDocument(**description)
    return [document.start.model] if document.start else document.system.models


def rows_seen(weights: Iterable[ModelRef]) -> set[str]:
    """Return the text hashes of all the rows that recam has trained any of these models on."""
    keys: set[str] = set()
    for folder in {model.name for model in weights if not model.on_hub}:
        if (trained_on := row_keys(folder)) is not None:
            keys |= trained_on
        elif files.stat(files.join(folder, DESCRIPTION)):
            log.warning("%s does not record the rows that it was trained on, so they cannot be kept out.", folder)
    return keys


def row_keys(folder: str) -> set[str] | None:
    """Return the text hashes of the rows that a folder's model was trained on, or None if it records none."""
    file = files.stat(files.join(folder, ROW_KEYS))
    model_digests.require_intact(folder, [file] if file else [], model_digests.recorded(folder), re.escape(ROW_KEYS))
    return set(files.read(file.uri).decode().split()) if file else None


def require_free(folder: str, starting: Iterable[ModelRef]) -> None:
    """Refuse an output folder that holds a model which training starts from, or files that recam did not write."""
    swap.finish_interrupted(folder, DESCRIPTION)
    if any(re.fullmatch(f"{re.escape(folder)}/{PLACE}", f"{model.name}/") for model in starting):
        raise UsageError(f"{folder} holds the model that training starts from. Choose another --output.")
    swap.require_replaceable(folder, _survey(folder)[1], overwrite=True)


def read_training(folder: str) -> dict[str, Any] | None:
    return read_document(files.join(folder, DESCRIPTION), TrainingDocument)


def changed_settings(stored: dict[str, Any], settings: dict[str, Any]) -> str:
    """Describe how training settings differ from those in a stored system.json. The text is empty if they do not."""
    # The classes fill in the settings that an earlier recam did not have.
    completed = {"system": SystemSpec(**stored["system"]), "recipe": Recipe(**stored.get("recipe", {}))}
    before = stored | {name: value.model_dump(mode="json") for name, value in completed.items()}
    return differences({name: before.get(name) for name in settings}, settings)


def read_if_same_settings(folder: str, settings: dict[str, Any], hint: str = "") -> dict[str, Any] | None:
    """Return the content of a folder's system.json if its system was trained with these settings.

    Return None if the folder holds no trained system, and raise UsageError if it was trained with other settings.
    """
    if stored := read_training(folder):
        if changes := changed_settings(stored, settings):
            conflict = f"a system that was trained otherwise: {changes}{hint}"
            swap.require_replaceable(folder, swap.Conflicts(conflict=conflict), overwrite=False)
        open_system(folder)  # which checks its files
        log.info("%s is already trained on these rows with these settings.", folder)
    return stored


def copy_members(ensemble: SystemSpec, folder: str) -> None:
    """Copy the model files of an ensemble's members into its folder, except those of models on the hub.

    Beside each member it also writes the hashes of the rows that the member was trained on.
    """
    for place, member in {place: member for member, place in _chain_folders(folder, ensemble)}.items():
        seen = rows_seen(member.models)
        for stage in member.stages:
            target = stage_folder(place, member, stage.name)
            if not stage.model.on_hub:
                with weights.opened(stage.model) as source:
                    for file in weights.model_files(str(source)):
                        files.copy(file.uri, files.join(target, files.basename(file.uri)))
                write_row_keys(target, seen)


def write_row_keys(folder: str, keys: set[str]) -> None:
    files.write(files.join(folder, ROW_KEYS), "".join(f"{key}\n" for key in sorted(keys)).encode())


def stage_folder(folder: str, system: SystemSpec, stage: str) -> str:
    return folder if stage == system.stages[0].name else files.join(folder, stage)


def checkpoints(folder: str) -> str:
    """Return the folder where unfinished training runs keep their state and their finished stages."""
    return files.join(folder, "checkpoints")


def publish(
    draft: str, folder: str, record: dict[str, Any], rejections: Sequence[Rejection], guard: swap.LeaseCheck
) -> dict[str, Any]:
    """Publish the newly trained models in the subfolder `draft`, in place of the folder's earlier system.

    It writes system.json and the list of rejected rows too, and returns the content of system.json. A rollback undoes
    it.
    """
    made = {files.relative(file.uri, draft): file for file in files.matching(draft, r"(?!(.*/)?\.).*")}
    digests = {name: files.sha256(file) for name, file in made.items()}
    has_prompt = any(model.prompt for model in SystemSpec(**record["system"]).models)
    version = PROMPTED_SYSTEM_FORMAT_VERSION if has_prompt else FORMAT_VERSION
    description = {"format_version": version, **record, "files": digests}
    incoming = {name: files.relative(file.uri, folder) for name, file in made.items()}
    documents = {DESCRIPTION: document_bytes(description)}
    if rejections:
        documents[_REJECTED] = b"".join(map(rejection_line, rejections))
    earlier, conflicts = _survey(folder)
    leftovers = {files.relative(file.uri, folder) for file in files.matching(checkpoints(folder), _RUN_FILE)}
    replaced = earlier if DESCRIPTION in earlier else []  # files without it are no system to go back to
    discarded = sorted({*earlier, *leftovers} - {*incoming.values(), *replaced})
    swap.publish(folder, swap.Change(DESCRIPTION, "", incoming, documents, replaced, discarded), conflicts, True, guard)
    if rejections:
        log.warning(
            "%s not used. %s gives the reasons.",
            counted(len(rejections), "row was", "rows were"),
            files.join(folder, "rejected"),
        )
    return description


def _survey(folder: str) -> tuple[list[str], swap.Conflicts]:
    """Return the names of the files that training wrote in a folder, and the conflicts with a new system.

    The conflicts are the files that recam did not write, and that a new system would replace.
    """
    names = [files.relative(file.uri, folder) for file in files.walk(folder)]
    present = [name for name in names if name == DESCRIPTION or re.fullmatch(_SYSTEM_FILE, name)]
    description = None
    with suppress(UsageError):  # --overwrite replaces a damaged one too
        description = read_description(folder)
    if description and "files" in description:
        written_by_recam = {*description["files"], DESCRIPTION, _REJECTED}
    else:
        # Each model of ours has its rows' keys beside it. 0.1.0 may have died while it copied them from its draft.
        drafted = [re.sub(f"^checkpoints/{DIGEST}/draft/", "", name) for name in names]
        places = {name.rpartition("/")[0] for name in drafted if files.basename(name) == ROW_KEYS}
        written_by_recam = {name for name in present if name.rpartition("/")[0] in places and name != REPORT}
        if any(re.fullmatch(PLACE, f"{place}/".lstrip("/")) for place in places) or "system" in (description or {}):
            written_by_recam |= {DESCRIPTION, _REJECTED}
    foreign = [files.join(folder, name) for name in present if name not in written_by_recam]
    return [name for name in names if name in written_by_recam], swap.Conflicts(foreign)


def _chain_folders(folder: str, system: SystemSpec) -> list[tuple[SystemSpec, str]]:
    """Return each member of an ensemble with the folder of its models, or a single system with `folder` itself.

    Members with the same models share a folder.
    """
    if not system.ensemble:
        return [(system, folder)]
    models = [[(stage.name, stage.model) for stage in chain.stages] for chain in system.chains]
    places = (f"{folder}/members/{models.index(chain_models) + 1}" for chain_models in models)
    return list(zip(system.chains, places, strict=True))
