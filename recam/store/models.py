"""Model weights: pinned once by the driver, then fetched once per node."""

import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from filelock import FileLock

from recam.errors import RecamError, UsageError, first_line
from recam.settings import ModelRef, digest
from recam.store import files
from recam.store.files import File

_HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
_TEXT_FILES = ["*.json", "*.txt", "*.model", "*.spm"]
_WEIGHT_FILES = [
    "model*.safetensors",
    "pytorch_model*.bin",
]  # by preference; Pegasus-XSum has only the second
_MODEL_FILES = _TEXT_FILES + _WEIGHT_FILES
_OWN_FILES = ("system.json", "lease.json")  # what training keeps beside a model


def pin(name: str, known: Iterable[ModelRef] = ()) -> ModelRef:
    """Identify the weights that `name` stands for now. A hub model among `known` keeps its revision."""
    if _HUB_NAME.fullmatch(name) and not Path(name).is_dir():
        for model in known:
            if model.on_hub and model.name == name:
                return model
        with _hub_errors(name):
            config = hub.hf_hub_download(name, "config.json")
        return ModelRef(name=name, revision=Path(config).parent.name, on_hub=True)
    return pin_folder(files.normalize(name))


def pin_folder(folder: str) -> ModelRef:
    contents = {files.basename(file.uri): _content_id(file) for file in model_files(folder)}
    if "config.json" not in contents:
        raise UsageError(f"{folder} holds no config.json. Give a model's hub name, or its folder or s3:// URI.")
    return ModelRef(name=folder, revision=digest(contents), on_hub=False)


def fetch(model: ModelRef) -> Path:
    """A folder on this node that `from_pretrained` opens."""
    if model.on_hub:
        return _fetch_from_hub(model)
    if not files.is_s3(model.name):
        return Path(model.name)
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "recam" / "models"
    folder = cache / digest([model.name, model.revision])
    cache.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            draft = folder.with_suffix(".draft")
            files.delete_matching(str(draft), ".*")
            for file in model_files(model.name):
                files.copy(file.uri, str(draft / files.basename(file.uri)))
            if pin_folder(model.name) != model:
                raise RecamError(f"{model.name} changed while the job ran. Run the command again.")
            draft.rename(folder)
    return folder


def fetch_config(model: ModelRef) -> dict[str, Any]:
    """Without the weights."""
    if not model.on_hub:
        return json.loads(files.read(files.join(model.name, "config.json")))
    with _hub_errors(model.name):
        return json.loads(Path(hub.hf_hub_download(model.name, "config.json", revision=model.revision)).read_bytes())


def _fetch_from_hub(model: ModelRef) -> Path:
    for weights in _WEIGHT_FILES:
        with _hub_errors(model.name):
            snapshot = hub.snapshot_download(
                model.name,
                revision=model.revision,
                allow_patterns=[*_TEXT_FILES, weights],
                ignore_patterns="*/*",
            )
        if any(Path(snapshot).glob(weights)):
            return Path(snapshot)
    raise UsageError(f"{model.name} has no PyTorch weights on the hub or in its cache. Choose another model.")


def model_files(folder: str) -> list[File]:
    return [
        file
        for file in files.walk(folder, recursive=False)
        if any(map(Path(file.uri).match, _MODEL_FILES)) and files.basename(file.uri) not in _OWN_FILES
    ]


def _content_id(file: File) -> str:
    if files.is_s3(file.uri):
        return file.version
    # Not the time: a folder that is copied, or shipped with each job, holds the same weights.
    with Path(file.uri).open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()


@contextmanager
def _hub_errors(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub's client and its transports share no base class
        raise UsageError(
            f"{name} is no folder, and the model hub did not give it: {first_line(error.__cause__ or error)}.\n"
            "Check the name and HF_TOKEN, or choose another hub name, folder or s3:// URI "
            "with --model or --summarizer."
        ) from error
