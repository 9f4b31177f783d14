"""Load the spaCy pipeline whose word vectors `top5-cosine` reads, from an installed package or a folder."""

import hashlib
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from recam.core.digests import digest
from recam.core.errors import RecamError, UsageError, first_line


def revision_of(name: str) -> str | None:
    """Return a digest of a spaCy pipeline's vocabulary and tokenizer, or None if this machine does not have it."""
    package = find_spec(name) if name.isidentifier() else None
    folder = Path(package.origin).parent if package and package.origin else Path(name)
    contents = {}
    for path in (path for pattern in ("vocab/*", "tokenizer") for path in folder.rglob(pattern) if path.is_file()):
        with path.open("rb") as content:
            contents[str(path.relative_to(folder))] = hashlib.file_digest(content, "sha256").hexdigest()
    return digest(contents) if contents else None


def load_vectors(name: str, revision: str | None = None) -> Any:
    """Load a spaCy pipeline, and raise an error if it is missing, has no word vectors, or is not at `revision`."""
    try:
        import spacy

        pipeline = spacy.load(name)
    except (ImportError, OSError) as error:
        raise UsageError(
            f"top5-cosine needs spaCy and its vectors {name}: {first_line(error)}.\n"
            "Run `pip install spacy && python -m spacy download en_core_web_md`, or give a folder as --vectors."
        ) from error
    if revision and revision_of(name) != revision:
        raise RecamError(f"{name} changed while the job ran, or differs between the nodes. Run the command again.")
    if not pipeline.vocab.vectors.n_keys:
        raise UsageError(f"The spaCy pipeline {name} has no word vectors. Use one such as en_core_web_md.")
    return pipeline
