"""The models and settings that --preset stands for."""

from dataclasses import dataclass
from typing import Any, Literal

from recam.core.formats import Context, Recipe

Preset = Literal["paper", "small"]


@dataclass(frozen=True)
class PresetValues:
    model: str
    summarizer: str
    top_layers: int | None
    t5: str = "google-t5/t5-large"
    electra: str = "google/electra-large-discriminator"
    bert: str = "google-bert/bert-base-uncased"


PRESETS: dict[Preset, PresetValues] = {
    "paper": PresetValues("FacebookAI/roberta-large", "google/pegasus-xsum", None),
    "small": PresetValues(
        "FacebookAI/roberta-base", "google-t5/t5-small", 4, "google-t5/t5-small", "google/electra-base-discriminator"
    ),
}

ASK_BELOW = 0.95  # an ensemble's default

# In `best`, a tuned masked LM reads the start of each passage, and all of it where that leaves it unsure.
BEST_FIRST_TOKENS = 128
BEST_SECOND_CONTEXT: Context = "windows"
# The held-out rows are those that the ensemble learns on. The temperature is for rows that are harder than those.
BEST_RECIPE = Recipe(
    loss="options", learning_rate=4e-6, batch_size=4, top_layers=8, dropout=False, holdout=0.15, dev_rows=0
)
BEST_BLENDING: dict[str, Any] = {"ask_below": 0.85, "in_passage": True, "rarity": True, "temperature": 1.5}
