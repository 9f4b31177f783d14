"""What every scoring or training worker does first."""

import os
import sys
from functools import partial

import torch
import transformers

from recam.engine.capacity import Placement
from recam.nn.runtime import Runtime
from recam.settings import Hardware
from recam.store import models
from recam.store.summaries import SummaryCache
from recam.systems.chain import Scorer


def start_worker(hardware: Hardware, placement: Placement, summary_cache: str) -> Scorer:
    torch.set_num_threads(placement.threads)
    os.environ["RAYON_NUM_THREADS"] = str(placement.threads)  # the tokenizers'
    if not hardware.verbose:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
    runtime = Runtime.choose(placement.use_gpu, hardware.precision, hardware.tuned_gpu)
    if placement.use_gpu:
        # Each kernel's launch gives up the interpreter, and would wait 5 ms for a thread that is parsing rows.
        sys.setswitchinterval(1e-4)
    return Scorer(models.fetch, runtime, partial(SummaryCache, summary_cache))
