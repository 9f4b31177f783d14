"""List the systems. A system is a chain of stages, each of which takes the rows that the one before left open.

The table names each stage's processor and does not import it, so that a driver can plan a run without torch.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from recam.core.errors import UsageError
from recam.core.flags import as_flag
from recam.core.formats import Context, ModelRef, Recipe, StageSpec
from recam.core.presets import PRESETS, Preset

if TYPE_CHECKING:
    from recam.systems.processor import Processor

_SECOND_STAGE_PREFIX = "classifier_"  # marks an option that is for the cascade's second stage alone
_OPTIONS_LOSS_SETTINGS = ("label_smoothing", "hard_negatives")
_MLM_SETTINGS = ("loss", "pretraining_epochs", *_OPTIONS_LOSS_SETTINGS)
_HEAD_EVALUATIONS = 5  # in a whole run, since a checkpoint takes longer than an epoch


@dataclass(frozen=True)
class StageKind:
    """A `StageKind` describes one kind of stage: its processor, its defaults, and what it can take."""

    name: str
    path: str  # its processor, as `file:Class`
    batch_size: int  # in training
    default_context: Context = "passage"
    default_max_tokens: int | None = None
    needs_training: bool = False
    model: str = "model"  # which of a preset's models it starts from
    settings: Mapping[str, Any] = field(default_factory=dict)  # the fields of StageSpec that only it has
    recipe: Mapping[str, Any] = field(default_factory=dict)  # where its training differs from Recipe's defaults
    embeds: bool = False  # it trains on frozen vectors, which are computed beforehand
    takes_prompt: bool = False
    takes_many_gaps: bool = False
    takes_likeliest: bool = True  # its answer follows from the options' probabilities, so that those can be pooled

    @property
    def processor_class(self) -> "type[Processor]":
        return resolve_name(f"{__name__}.{self.path}")

    def spec(self, model: ModelRef, **others: Any) -> StageSpec:
        """Return the settings for running this kind of stage with `model`: its defaults, overridden by `others`."""
        limits = {"context": self.default_context, "max_tokens": self.default_max_tokens}
        return StageSpec(name=self.name, model=model, **{**limits, **self.settings, **others})


def _head(name: str, path: str, epochs: int, learning_rate: float, **others: Any) -> StageKind:
    """Return the definition and training defaults of a kind of stage that trains a small network on a frozen BERT."""
    recipe = {"epochs": epochs, "learning_rate": learning_rate, "top_layers": 0}
    return StageKind(name, path, 32, needs_training=True, model="bert", recipe=recipe, **others)


_TOP5 = StageKind("top5", "top5:Top5", 2, "fit", takes_many_gaps=True, takes_likeliest=False)
_CLASSIFIER = StageKind("classifier", "classifier:Classifier", 8, "summary", 128, needs_training=True)

# Rows that go through a system together on a GPU: enough to fill batches in the passes that only a few of them reach.
GPU_GROUP_ROWS = 2048

DEFAULT_SYSTEM = "mlm"
ENSEMBLE = "ensemble"  # of any of the systems below
SUMMARIZER = "summarizer"  # it trains as a system does, and its folder serves as --summarizer

SYSTEMS: dict[str, tuple[StageKind, ...]] = {
    "mlm": (StageKind("mlm", "mlm:Mlm", 2, takes_many_gaps=True),),
    "electra": (StageKind("electra", "electra:Electra", 4, model="electra"),),
    "top5": (_TOP5,),
    "classifier": (_CLASSIFIER,),
    "cascade": (_TOP5, _CLASSIFIER),
    "top5-cosine": (
        replace(_TOP5, name="top5-cosine", path="top5_cosine:Top5Cosine", settings={"vectors": "en_core_web_md"}),
    ),
    "t5": (StageKind("t5", "t5:T5", 8, model="t5", recipe={"learning_rate": 1e-4}),),
    "likelihood": (StageKind("likelihood", "likelihood:Likelihood", 8, model="language_model", takes_prompt=True),),
    "bert-s": (_head("bert-s", "bert_s:BertS", 100, 1e-3, embeds=True, settings={"similarity": "dot"}),),
    "bert-c": (_head("bert-c", "bert_c:BertC", 100, 1e-3, embeds=True),),
    "mlp": (_head("mlp", "mlp:Mlp", 100, 1e-2, embeds=True),),
    "ga-reader": (_head("ga-reader", "ga_reader:GaReader", 5, 1e-3),),
}
_SUMMARIZER = StageKind(
    SUMMARIZER, "summarizer:SummarizerTuning", 8, model="summarizer", recipe={"learning_rate": 1e-4}, takes_prompt=True
)

TRAINABLE = {**SYSTEMS, SUMMARIZER: (_SUMMARIZER,)}
STAGES = {stage.name: stage for stages in TRAINABLE.values() for stage in stages}


def stages_of(system: str) -> tuple[StageKind, ...]:
    """Return the kinds of a system's stages, or raise a `UsageError` for an ensemble or an unknown name."""
    if system == ENSEMBLE:
        raise UsageError("An ensemble fine-tunes nothing of its own. Name one of its members.")
    if system not in TRAINABLE:
        raise UsageError(f"There is no system called '{system}'. Choose from {', '.join(TRAINABLE)}, {ENSEMBLE}.")
    return TRAINABLE[system]


def why_not_many_gaps(system: str) -> str | None:
    """Return why a system cannot answer a row with many gaps, or None if it can.

    An ensemble always passes, since each of its members is checked when it is asked.
    """
    if all(stage.takes_many_gaps for stage in TRAINABLE.get(system, ())):
        return None
    return f"{system} takes one gap in a row; mlm, top5 and top5-cosine take many"


def is_head(system: str) -> bool:
    """True if the system trains only a small network of its own, on top of a frozen model."""
    return stages_of(system)[0].recipe.get("top_layers") == 0


def recipe_for(system: str, preset: Preset, many_gaps: bool = False, **chosen: Any) -> Recipe:
    """Return a system's training hyperparameters under a preset, with the user's `chosen` ones in place of defaults.

    `many_gaps` asks for the defaults for training rows with many gaps. A setting that does not apply to the system is a
    `UsageError`.
    """
    first, *later = stages_of(system)
    _require_applicable(system, chosen)
    tuning = dict(PRESETS[preset].tuning)
    if many_gaps:
        tuning.update(PRESETS[preset].many_gaps_tuning)
    defaults = {"top_layers": PRESETS[preset].top_layers, **first.recipe}
    if is_head(system):
        defaults["evaluations_per_epoch"] = _HEAD_EVALUATIONS / chosen.get("epochs", first.recipe["epochs"])
    defaults.update(tuning.get(first.name, {}))

    for_all_stages, for_second_stage = {}, {}
    for name, value in chosen.items():
        if name.startswith(_SECOND_STAGE_PREFIX):
            for_second_stage[name.removeprefix(_SECOND_STAGE_PREFIX)] = value
        else:
            for_all_stages[name] = value
    by_stage = {}
    for stage in later:
        tuned = {name: value for name, value in tuning.get(stage.name, {}).items() if name not in for_all_stages}
        if tuned or for_second_stage:
            by_stage[stage.name] = tuned | for_second_stage
    return recipe_with(Recipe(**defaults), {**for_all_stages, "by_stage": by_stage})


def _require_applicable(system: str, chosen: Mapping[str, Any]) -> None:
    """Raise a `UsageError` if the user has chosen a training setting that the system does not have."""
    for_mlm = [name for name in _MLM_SETTINGS if name in chosen]
    if for_mlm and system != "mlm":
        raise UsageError(f"{as_flag(for_mlm[0])} is for mlm, not for {system}. Leave it out.")
    for_fine_tuning = [name for name in ("top_layers", "weight_decay") if name in chosen]
    if for_fine_tuning and is_head(system):
        raise UsageError(f"{system} trains a head on a frozen model. Leave out {as_flag(for_fine_tuning[0])}.")
    for_second_stage = [name for name in chosen if name.startswith(_SECOND_STAGE_PREFIX)]
    if for_second_stage and len(stages_of(system)) == 1:
        name = for_second_stage[0]
        plain_flag = as_flag(name.removeprefix(_SECOND_STAGE_PREFIX))
        raise UsageError(f"{as_flag(name)} is for cascade. For {system}, pass {plain_flag}.")


def recipe_with(recipe: Recipe, chosen: Mapping[str, Any]) -> Recipe:
    """Return a copy of the training hyperparameters with the user's `chosen` ones applied.

    It raises a `UsageError` if they conflict.
    """
    all_layers = {"top_layers": None} if chosen.get("top_layers") == "all" else {}
    recipe = Recipe(**{**dict(recipe), **chosen, **all_layers})
    for_options_loss = [name for name in _OPTIONS_LOSS_SETTINGS if chosen.get(name)]
    if for_options_loss and recipe.loss != "options":
        raise UsageError(f"{as_flag(for_options_loss[0])} changes how the options compete. Add --loss options.")
    return recipe
