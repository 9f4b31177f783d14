"""Define the models and settings that each --preset stands for."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from recam.core.formats import Context, Recipe

Preset = Literal["paper", "large", "small"]


@dataclass(frozen=True)
class PresetValues:
    """`PresetValues` holds the models that one preset names, and how it trains each stage."""

    model: str
    summarizer: str
    top_layers: int | None
    t5: str = "google-t5/t5-large"
    electra: str = "google/electra-large-discriminator"
    language_model: str = "google/flan-t5-large"
    bert: str = "google-bert/bert-base-uncased"
    tuning: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # by stage, where it is not the paper's
    # By stage, what replaces `tuning` if the training rows have many gaps.
    many_gaps_tuning: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    # What each stage is trained to read, where that is not the paper's choice. The trained folder keeps it.
    reading: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)


_SCHEDULED = {"warmup": 0.1, "schedule": "linear", "clip_norm": 1.0}
_ADAMW = {**_SCHEDULED, "weight_decay": 0.01}
# On a few thousand rows, a classifier learns much less if it has a context to search as well.
_QUESTION_ALONE = {"context": "none"}
_FIRST_TOKENS = 128
_START_OF_PASSAGE = {"context": "passage", "max_tokens": _FIRST_TOKENS}
_RANKING_MLM: dict[str, Any] = {"loss": "options", "top_layers": 8, "dropout": False}
_LARGE_MLM = {**_RANKING_MLM, "learning_rate": 4e-6, "batch_size": 4}
_LARGE_TOP5 = {**_ADAMW, "learning_rate": 3e-5, "top_layers": 6, "batch_size": 8, "dropout": False}

PRESETS: dict[Preset, PresetValues] = {
    "paper": PresetValues(
        "FacebookAI/roberta-large",
        "google/pegasus-xsum",
        top_layers=None,
        # The papers have no rows with many gaps, and on CLOTH their recipe lowers the accuracy.
        many_gaps_tuning={"mlm": {**_SCHEDULED, **_RANKING_MLM}},
    ),
    "large": PresetValues(
        "FacebookAI/roberta-large",
        "google/pegasus-xsum",
        top_layers=8,
        tuning={
            "mlm": _LARGE_MLM,
            "top5": _LARGE_TOP5,
            "top5-cosine": _LARGE_TOP5,
            "classifier": {**_ADAMW, "learning_rate": 5e-5, "top_layers": 4, "batch_size": 16, "dropout": False},
        },
        reading={**dict.fromkeys(("mlm", "top5", "top5-cosine"), _START_OF_PASSAGE), "classifier": _QUESTION_ALONE},
    ),
    "small": PresetValues(
        "FacebookAI/roberta-base",
        "google-t5/t5-small",
        top_layers=4,
        t5="google-t5/t5-small",
        language_model="google/flan-t5-base",
        electra="google/electra-base-discriminator",
        tuning={
            # With more layers or epochs, it learns the training rows' right words by heart.
            "classifier": {**_ADAMW, "learning_rate": 1e-4, "top_layers": 2, "batch_size": 16},
            "summarizer": {**_SCHEDULED, "learning_rate": 5e-4},
        },
        reading={"classifier": _QUESTION_ALONE},
    ),
}

AGREEMENT = 0.97  # what --fast promises by default
ASK_BELOW = 0.95  # an ensemble's default

# In `best`, a tuned masked LM reads the start of each passage, and all of it where that leaves it unsure.
BEST_FIRST_TOKENS = _FIRST_TOKENS
BEST_SECOND_CONTEXT: Context = "windows"
# The held-out rows are those that the ensemble learns on. The temperature is for rows that are harder than those.
BEST_RECIPE = Recipe(**_LARGE_MLM, holdout=0.15, dev_rows=0)
BEST_BLENDING: dict[str, Any] = {"ask_below": 0.85, "in_passage": True, "rarity": True, "temperature": 1.5}
