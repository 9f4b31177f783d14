"""Every scoring or training worker begins by setting up torch and its scorer."""

import gc
import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch

from recam.cluster.paths import require_visible
from recam.cluster.placement import Placement
from recam.core.formats import SummarySettings
from recam.core.options import ExecutionOptions
from recam.models.pretrained import set_transformers_verbosity
from recam.models.runtime import Runtime
from recam.storage import weights
from recam.storage.cache_files import Caches
from recam.storage.caches import EmbeddingCache, SummaryCache
from recam.systems.chain import Scorer


def start_worker(
    execution: ExecutionOptions,
    placement: Placement,
    caches: Caches | None,
    paths: Sequence[str] = (),
    summaries: SummarySettings | None = None,
    fast: bool = False,
) -> Scorer:
    require_visible(paths)
    torch.set_num_threads(placement.process_threads)
    os.environ["RAYON_NUM_THREADS"] = str(placement.process_threads)  # the tokenizers'
    set_transformers_verbosity(execution.verbose)
    runtime = Runtime.choose(placement.use_gpu, execution.precision, execution.tuned_gpu and not placement.fallback)
    runtime = replace(runtime, processes=placement.processes)
    if fast:
        runtime = runtime.for_fast()
    if placement.fallback:
        runtime.fallbacks.append(placement.fallback)
    if placement.use_gpu:
        # Each kernel's launch gives up the interpreter, and would wait 5 ms for a thread that is parsing rows.
        sys.setswitchinterval(1e-4)
        gc.freeze()  # or each full collection would stop every thread to walk all that torch and Transformers hold
    opened = partial(weights.opened, patience=execution.max_wait)
    if not caches:
        return Scorer(opened, runtime)
    embeddings = partial(EmbeddingCache, caches.embeddings) if caches.embeddings else None
    summary_cache = partial(SummaryCache, caches.summaries, settings=summaries)
    return Scorer(opened, runtime, summary_cache, embeddings, summaries)
