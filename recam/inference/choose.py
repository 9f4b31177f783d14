"""This module turns the flags into complete descriptions of systems, with their weights pinned to a revision."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from recam.core.errors import UsageError
from recam.core.formats import ANY_SUBTASK, SUMMARIZING, ModelRef, ScoreSettings, StageSpec, SystemSpec
from recam.core.options import FastOptions, LoadOptions, ModelChoices, ScoreOptions
from recam.core.presets import PRESETS
from recam.outputs import trained
from recam.storage import files, weights
from recam.systems import DEFAULT_SYSTEM, ENSEMBLE, STAGES, SUMMARIZER, SYSTEMS, stages_of
from recam.systems.word_vectors import revision_of

log = logging.getLogger(__name__)


def choose_systems(arguments: Sequence[str], choices: ModelChoices, known: Sequence[ModelRef]) -> dict[str, SystemSpec]:
    """Return the system for each subtask, from the arguments of --system.

    Each argument is NAME or DIR, for every subtask, or the same after `SUBTASK=`. A model among `known` keeps the
    revision that it has there.
    """
    pin_vectors = cache(revision_of)
    choose = cache(lambda system: _with_vector_revisions(choose_system(system, choices, known), pin_vectors))
    systems = {subtask: choose(system) for subtask, system in _by_subtask(arguments).items()}
    summarizes = any(chain.summarizer for system in systems.values() for chain in system.chains)
    if choices.summarizer and not (summarizes or choices.context):
        log.warning("--summarizer is not used, since no system reads a summary. To give it one, add --context summary.")
    if choices.prompt and not any(model.prompt for system in systems.values() for model in system.models):
        log.warning("--prompt is not used, since no system reads a summary, and none is likelihood.")
    return systems


def choose_summarizer(name: str, prompt: str | None, known: Sequence[ModelRef]) -> ModelRef:
    """Return a reference to the summarization model `name`, with its weights pinned to a revision and its prompt set.

    Without a `prompt`, a model that recam has fine-tuned keeps its own.
    """
    model = weights.pin(name, known)
    if not prompt and (tuned := trained.system_of(model, SUMMARIZER)):
        return tuned.stages[0].model
    return model.prompted(prompt)


def choose_settings(options: LoadOptions | ScoreOptions, known: Sequence[ModelRef] = ()) -> ScoreSettings:
    """Build a scoring run's settings from its options: the systems, the precision and all else that decides answers.

    The systems' weights are pinned to a revision.
    """
    return ScoreSettings(
        agreement=options.promised_agreement if isinstance(options, FastOptions) else None,
        systems=choose_systems(options.system, options.choices, known),
        subtask=options.subtask,
        precision=options.precision,
        min_confidence=options.min_confidence or None,
    )


def without_vector_digests(settings: ScoreSettings) -> ScoreSettings:
    """Return a copy of a run's settings in which the digest of every stage's word vectors is cleared.

    Those are the settings of a run that has not pinned its word vectors.
    """
    systems = {key: _with_vector_revisions(system, lambda _: None) for key, system in settings.systems.items()}
    return settings.model_copy(update={"systems": systems})


def trained_rows_by_subtask(arguments: Sequence[str], systems: dict[str, SystemSpec]) -> dict[str, set[str]]:
    """Return the keys of the rows that each subtask's system was trained on. `arguments` are those of --system."""
    keys = {subtask: trained.rows_seen(system.models) for subtask, system in systems.items()}
    for subtask, folder in _by_subtask(arguments).items():
        if systems[subtask].ensemble:
            keys[subtask] |= trained.row_keys(files.normalize(folder)) or set()
    return keys


def _by_subtask(arguments: Sequence[str]) -> dict[str, str]:
    """Split the arguments of --system into a name or folder for each subtask."""
    systems: dict[str, str] = {}
    for argument in arguments or [DEFAULT_SYSTEM]:
        subtask, equals, system = argument.partition("=")
        if not equals or "/" in subtask:  # a path may hold "=" too
            subtask, system = ANY_SUBTASK, argument
        if subtask in systems:
            which = "every subtask" if subtask == ANY_SUBTASK else f"subtask {subtask}"
            raise UsageError(f"--system is given twice for {which}. Write --system 1=DIR --system 2=DIR.")
        systems[subtask] = system
    return systems


def _with_vector_revisions(system: SystemSpec, revision: Callable[[str], str | None]) -> SystemSpec:
    """Return the system with each stage's word vectors pinned to what `revision` gives for them."""

    def pinned(stage: StageSpec) -> StageSpec:
        return stage.model_copy(update={"vectors_revision": revision(stage.vectors) if stage.vectors else None})

    return system.with_chains(
        [chain.model_copy(update={"stages": tuple(map(pinned, chain.stages))}) for chain in system.chains]
    )


def named_system(
    name: str, choices: ModelChoices, known: Sequence[ModelRef] = (), preset_reading: bool = False
) -> SystemSpec:
    """Return the built-in system called `name`, with the preset's models and the flags' choices.

    With `preset_reading`, its stages read the context that the preset trains them on, unless a flag says what to read.
    """
    reading = PRESETS[choices.preset].reading if preset_reading and not _says_what_to_read(choices) else {}
    names = {kind.name: choices.model or getattr(PRESETS[choices.preset], kind.model) for kind in stages_of(name)}
    stages = tuple(
        STAGES[stage].spec(weights.pin(model, known), **reading.get(stage, {})) for stage, model in names.items()
    )
    if name not in SYSTEMS and _says_what_to_read(choices):
        raise UsageError(f"A {name} reads the passage and starts from --model. Leave out --context and --summarizer.")
    return _with_choices(SystemSpec(name=name, stages=stages, summarizer=None), choices, known)


def _says_what_to_read(choices: ModelChoices) -> bool:
    return bool(choices.context or choices.summarizer)


def choose_system(argument: str, choices: ModelChoices, known: Sequence[ModelRef]) -> SystemSpec:
    """Return the system that a name or a trained folder stands for, or raise UsageError if it cannot score as it is."""
    command = "--preset best" if argument == "best" else argument
    untrained = f"{argument} has to be trained first. Run `recam train {command}`, and give its folder as --system."
    if argument in SYSTEMS:
        stages = SYSTEMS[argument]
        # One model cannot be both a masked LM and a classifier.
        if any(stage.needs_training for stage in stages):
            if len(stages) > 1 or not choices.model:
                raise UsageError(untrained)
            # A new head has seen only one kind of context, and does worse with any other.
            if head := trained.system_of(weights.pin(choices.model, known), argument):
                return _with_choices(head, choices, known)
        return named_system(argument, choices, known)
    stored = trained.open_system(files.normalize(argument), known)
    if stored is None and argument in (ENSEMBLE, "best"):
        raise UsageError(untrained)
    if stored is None:
        raise UsageError(
            f"'{argument}' is neither a system ({', '.join(SYSTEMS)}) nor a folder that `recam train` finished."
        )
    if stored.name not in (*SYSTEMS, ENSEMBLE):
        raise UsageError(f"{argument} holds a {stored.name}, and no system. Give it as --summarizer.")
    if not all(chain.stages and all(stage.name in STAGES for stage in chain.stages) for chain in stored.chains):
        raise UsageError(f"The system.json of {argument} is damaged, or names a stage that this recam does not know.")
    if choices.model:
        raise UsageError(f"{argument} has its own weights. Leave out --model, or give a system's name.")
    system = stored.with_chains(
        [
            _with_choices(chain, for_member(chain.name, choices) if stored.ensemble else choices, known)
            for chain in stored.chains
        ]
    )
    if system != stored and (choices.context or choices.max_tokens or choices.summarizer or choices.prompt):
        log.warning("%s was trained with other settings than the flags give; the flags win.", argument)
    return system


def for_member(system: str, choices: ModelChoices) -> ModelChoices:
    """Return the model flags that apply to one of several systems, dropping --vectors unless it reads word vectors."""
    return choices if "vectors" in stages_of(system)[0].settings else replace(choices, vectors=None)


def _with_choices(system: SystemSpec, choices: ModelChoices, known: Sequence[ModelRef]) -> SystemSpec:
    """Return a copy of a system's description with flags such as --context and --max-tokens applied to its stages.

    If a stage then reads summaries, the system also gets a summarization model with pinned weights.
    """
    stages: list[StageSpec] = []
    for stage in system.stages:
        context = choices.context or stage.context
        if stages and choices.context == "fit":  # in the paper, `fit` is for the masked LM alone
            context = STAGES[stage.name].default_context
        if context == "windows" and not STAGES[stage.name].takes_likeliest:
            raise UsageError(f"{stage.name} answers from one list of top words. Choose another --context than windows.")
        limits = {"max_tokens": choices.max_tokens or stage.max_tokens, "reread_below": choices.reread_below}
        model = stage.model
        if choices.prompt and STAGES[stage.name].takes_prompt:
            model = model.prompted(choices.prompt)
        stages.append(
            stage.model_copy(
                update={"model": model, "context": context, **limits, **_stage_specific_settings(stage, choices)}
            )
        )
    summarizer = None
    if any(stage.context in SUMMARIZING for stage in stages):
        if choices.summarizer or not system.summarizer:
            name = choices.summarizer or PRESETS[choices.preset].summarizer
            summarizer = choose_summarizer(name, choices.prompt, [*known, *system.models])
        else:
            stored = system.summarizer
            summarizer = stored if stored.on_hub else weights.pin(stored.name, [*known, *system.models])
            summarizer = summarizer.prompted(choices.prompt or stored.prompt)
    return system.model_copy(update={"stages": tuple(stages), "summarizer": summarizer})


def _stage_specific_settings(stage: StageSpec, choices: ModelChoices) -> dict[str, Any]:
    """Return the values of --similarity and --vectors, or raise UsageError if the stage does not take a given one."""
    vectors = choices.vectors
    if vectors and Path(vectors).is_dir():
        vectors = files.normalize(vectors)
    given = {name: value for name, value in {"similarity": choices.similarity, "vectors": vectors}.items() if value}
    for name in given:
        if name not in STAGES[stage.name].settings:
            owners = " and ".join(kind.name for kind in STAGES.values() if name in kind.settings)
            raise UsageError(f"--{name} is for {owners}, not for {stage.name}. Leave it out.")
    return given
