"""Summaries from any Hugging Face sequence-to-sequence model, each made once."""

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
    """Loads its model at the first passage that it has not met lately, and that is not in the cache."""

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
        self._asking = UntimedLock()

    @timed("summarizing")
    def __call__(self, passages: Sequence[str]) -> list[Summary]:
        keys = [hashlib.sha256(passage.encode()).digest() for passage in passages]
        with self._asking:
            if len(self._known) > _REMEMBERED:
                self._known.clear()
            if self._cache and (unknown := [key for key in keys if key not in self._known]):
                self._known.update(self._cache.find(unknown))
            new = {key: passage for key, passage in zip(keys, passages, strict=True) if key not in self._known}
            if new:
                made = dict(zip(new, self._generator.summarize(list(new.values())), strict=True))
                self._known.update(made)
                if self._cache:
                    self._cache.add(made)
            return [self._known[key] for key in keys]

    @timed("writing")
    def save(self) -> None:
        if self._cache:
            self._cache.save()

    def unload(self) -> None:
        with self._asking:
            vars(self).pop("_generator", None)

    def warm_up(self, passage: str) -> None:
        """Run the model, whatever is known already, and keep nothing."""
        with self._asking:
            self._generator.summarize([passage])

    @cached_property
    def _generator(self) -> SummaryModel:
        with timed("loading"), self._runtime.model_lock, self._opened() as folder:
            return SummaryModel(folder, self._runtime, self._settings, self._prompt)
