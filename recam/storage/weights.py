"""Pin a model's weights to a revision on the driver, and fetch them once on each node."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from filelock import FileLock

from recam.core import heartbeat
from recam.core.digests import digest
from recam.core.errors import RecamError, UsageError
from recam.core.formats import ModelRef
from recam.storage import files, model_digests
from recam.storage.files import File
from recam.storage.hub_requests import ask_hub

MODEL_FILE = (
    r"(config|generation_config|tokenizer|tokenizer_config|special_tokens_map|added_tokens|(\w+_)?vocab)\.json"
    r"|(vocab|merges|dict)\.txt|(spiece|spm|tokenizer|sentencepiece(\.bpe)?)\.model|(source|target)\.spm"
    r"|(model(-head|-\d+-of-\d+)?\.safetensors|pytorch_model(-\d+-of-\d+)?\.bin)(\.index\.json)?"
)
# Revisions that 0.1.0 stored also cover whatever lay beside the model.
_COUNTED_IN_FORMAT_1 = r"(?!(system|lease)\.json$)(.*\.(json|txt|model|spm)|model.*\.safetensors|pytorch_model.*\.bin)"
_HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?(@\w[\w./-]*)?")
_TEXT_FILES = ["*.json", "*.txt", "*.model", "*.spm"]
_WEIGHT_FILES = ["model*.safetensors", "pytorch_model*.bin"]  # by preference; Pegasus-XSum has only the second


def pin(name: str, known: Iterable[ModelRef] = ()) -> ModelRef:
    """Resolve a model's hub name, folder or URI to a reference to the exact weights that it stands for now.

    A hub model among `known` keeps its revision.
    """
    if _HUB_NAME.fullmatch(name) and not Path(name).is_dir():
        for model in known:
            if model.on_hub and model.name == name:
                return model.prompted(None)
        repository, _, revision = name.partition("@")
        config = ask_hub(name, partial(hub.hf_hub_download, repository, "config.json", revision=revision or None))
        return ModelRef(name=name, revision=Path(config).parent.name, on_hub=True)
    return pin_folder(files.normalize(name), known)


def pin_folder(folder: str, known: Iterable[ModelRef] = ()) -> ModelRef:
    """Check the model in a local or S3 folder, and return a reference whose revision is a digest of its files."""
    recorded, present = model_digests.recorded(folder), model_files(folder)
    if not files.is_s3(folder):  # a model in S3 is checked when it is downloaded
        model_digests.require_intact(folder, present, recorded, MODEL_FILE)
    _refuse_adapter(folder, folder)
    if not any(files.basename(file.uri) == "config.json" for file in present):
        raise UsageError(f"{folder} holds no config.json. Give a model's hub name, or its folder or s3:// URI.")
    revision = _revision(present)
    stored = {model.revision for model in known if not model.on_hub}
    if stored and revision not in stored:
        legacy_revision = _revision(model_files(folder, _COUNTED_IN_FORMAT_1))
        if legacy_revision in stored:
            revision = legacy_revision
    return ModelRef(name=folder, revision=revision, on_hub=False)


@contextmanager
def opened(model: ModelRef, patience: float = 0) -> Iterator[Path]:
    """Yield a local folder with the pinned model for `from_pretrained`, and raise if it changes during the block.

    `patience` is the number of seconds to wait for a hub that is busy or away.
    """
    if model.on_hub or files.is_s3(model.name):
        folder = fetch(model, patience)
        try:
            yield folder
        except UsageError as error:  # the user knows the model by its name, and not by its place in a cache
            error.args = (str(error).replace(str(folder), model.name),)
            raise
        return
    before = model_files(model.name)
    try:
        yield fetch(model)
    finally:  # an error of the loader's may have the same cause
        if model_files(model.name) != before:
            raise _changed(model)


def fetch(model: ModelRef, patience: float = 0) -> Path:
    """Return a local folder that holds the model, downloading it from the hub or S3 if this node lacks it."""
    with heartbeat.waiting(f"the weights of {model.name}"):
        return _fetch_from_hub(model, patience) if model.on_hub else _fetch_folder(model)


def _fetch_folder(model: ModelRef) -> Path:
    if not files.is_s3(model.name):
        _require_unchanged(model)
        return Path(model.name)
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "recam" / "models"
    folder = cache / digest([model.name, model.revision])
    cache.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            draft, recorded = folder.with_suffix(".draft"), model_digests.recorded(model.name)
            files.delete_matching(str(draft), ".*")
            for file in model_files(model.name):
                files.copy(file.uri, str(draft / files.basename(file.uri)))
            _require_unchanged(model)
            model_digests.require_intact(model.name, model_files(str(draft)), recorded, MODEL_FILE)
            draft.rename(folder)
    return folder


def fetch_config(model: ModelRef) -> dict[str, Any]:
    """Return the content of a model's config.json, without downloading its weights."""
    if not model.on_hub:
        return json.loads(files.read(files.join(model.name, "config.json")))
    download = partial(hub.hf_hub_download, _repository(model), "config.json", revision=model.revision)
    return ask_hub(model.name, lambda: json.loads(Path(download()).read_bytes()))


def _fetch_from_hub(model: ModelRef, patience: float) -> Path:
    download = partial(hub.snapshot_download, _repository(model), revision=model.revision, ignore_patterns="*/*")
    for weights in _WEIGHT_FILES:
        snapshot = ask_hub(model.name, partial(download, allow_patterns=[*_TEXT_FILES, weights]), patience)
        _refuse_adapter(str(snapshot), model.name)
        if any(Path(snapshot).glob(weights)):
            return Path(snapshot)
    raise UsageError(f"{model.name} has no PyTorch weights on the hub or in its cache. Choose another model.")


def _refuse_adapter(folder: str, name: str) -> None:
    if files.stat(files.join(folder, "adapter_config.json")):
        raise UsageError(
            f"{name} holds a LoRA or other PEFT adapter, which recam would not apply. "
            "Merge it with peft's merge_and_unload(), and save the model and its tokenizer into a new folder."
        )


def _repository(model: ModelRef) -> str:
    return model.name.partition("@")[0]


def model_files(folder: str, names: str = MODEL_FILE) -> list[File]:
    return [file for file in files.walk(folder, recursive=False) if re.fullmatch(names, files.basename(file.uri))]


def _revision(model: Iterable[File]) -> str:
    """Return a digest of the names and content of a model's files."""
    # Modification times are left out: a folder that is copied, or shipped with each job, holds the same weights.
    return digest(
        {files.basename(file.uri): file.version if files.is_s3(file.uri) else files.sha256(file) for file in model}
    )


def _require_unchanged(model: ModelRef) -> None:
    revisions = (_revision(model_files(model.name, names)) for names in (MODEL_FILE, _COUNTED_IN_FORMAT_1))
    if model.revision not in revisions:
        raise _changed(model)


def _changed(model: ModelRef) -> RecamError:
    return RecamError(f"{model.name} changed while the job ran. Put the model back, or run again with the new one.")
