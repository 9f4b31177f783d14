"""Summarize passages with any Hugging Face sequence-to-sequence model, each only once."""

import hashlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from pathlib import Path

from recam.core.formats import SummarySettings
from recam.core.records import Summary
from recam.core.timings import UntimedLock, timed
from recam.models.cache_backend import CacheBackend
from recam.models.runtime import Runtime
from recam.models.summarize.summary_model import SummaryModel

_REMEMBERED = 100_000


class Summarizer:
    """A `Summarizer` returns passages' summaries from memory, from the cache, or else from its model.

    It loads the model only when a summary has to be made.
    """

    def __init__(
        self,
        opened: Callable[[], AbstractContextManager[Path]],
        runtime: Runtime,
        cache: CacheBackend[Summary] | None = None,
        settings: SummarySettings | None = None,
        prompt: str | None = None,
    ) -> None:
        self._opened, self._runtime, self._cache, self._settings = opened, runtime, cache, settings
        self._prompt = prompt
        self._known: dict[bytes, Summary] = {}
        self._lock = UntimedLock()

    @timed("summarizing")
    def __call__(self, passages: Sequence[str]) -> list[Summary]:
        keys = [hashlib.sha256(passage.encode()).digest() for passage in passages]
        with self._lock:
            if len(self._known) > _REMEMBERED:
                self._known.clear()
            if self._cache and (unknown := [key for key in keys if key not in self._known]):
                self._known.update(self._cache.find(unknown))
            new = {key: passage for key, passage in zip(keys, passages, strict=True) if key not in self._known}
            if new:
                made = dict(zip(new, self._model.summarize(list(new.values())), strict=True))
                self._known.update(made)
                if self._cache:
                    self._cache.add(made)
            return [self._known[key] for key in keys]

    @timed("writing")
    def save(self) -> None:
        """Write the new summaries to the cache's storage."""
        if self._cache:
            self._cache.save()

    def unload(self) -> None:
        """Drop the model to free its memory. It loads again when needed."""
        with self._lock:
            vars(self).pop("_model", None)

    def warm_up(self, passage: str) -> None:
        """Load the model and summarize a passage, without reading or writing any cache."""
        with self._lock:
            self._model.summarize([passage])

    @cached_property
    def _model(self) -> SummaryModel:
        with timed("loading"), self._runtime.model_lock, self._opened() as folder:
            return SummaryModel(folder, self._runtime, self._settings, self._prompt)
