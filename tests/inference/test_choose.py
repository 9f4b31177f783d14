import logging

import pytest

from recam.core.errors import UsageError
from recam.core.formats import ModelRef
from recam.core.options import ModelChoices
from recam.inference.choose import choose_systems, named_system

HUB = [
    ModelRef(name=name, revision="abc", on_hub=True)
    for name in ("FacebookAI/roberta-large", "FacebookAI/roberta-base", "google/pegasus-xsum", "google-t5/t5-small")
]


def test_the_default_is_mlm_on_roberta_large_with_no_summarizer():
    [system] = choose_systems([], ModelChoices(), HUB).values()
    assert (system.name, system.stages[0].context, system.models) == ("mlm", "passage", HUB[:1])


@pytest.mark.parametrize(
    ("choices", "stages", "summarizer"),
    [
        (ModelChoices(), [("fit", None), ("summary", 128)], HUB[2]),
        (ModelChoices(preset="small", context="fit"), [("fit", None), ("summary", 128)], HUB[3]),
        (ModelChoices(context="summary3", max_tokens=200), [("summary3", 200)] * 2, HUB[2]),
        (ModelChoices(context="none"), [("none", None), ("none", 128)], None),
    ],
)
def test_what_the_cascades_stages_read(choices, stages, summarizer):
    system = named_system("cascade", choices, HUB)
    assert [(stage.context, stage.max_tokens) for stage in system.stages] == stages
    assert system.summarizer == summarizer


@pytest.mark.parametrize(
    ("choices", "stages", "summarizer"),
    [
        (ModelChoices(), [("fit", None), ("summary", 128)], HUB[2]),
        (ModelChoices(preset="large"), [("passage", 128), ("none", 128)], None),
        (ModelChoices(preset="large", max_tokens=200), [("passage", 200), ("none", 200)], None),
        (ModelChoices(preset="large", context="fit"), [("fit", None), ("summary", 128)], HUB[2]),
        (ModelChoices(preset="small"), [("fit", None), ("none", 128)], HUB[3]),
        (ModelChoices(preset="small", summarizer=HUB[2].name), [("fit", None), ("summary", 128)], HUB[2]),
    ],
)
def test_what_a_preset_trains_them_to_read(choices, stages, summarizer):
    system = named_system("cascade", choices, HUB, preset_reading=True)
    assert [(stage.context, stage.max_tokens) for stage in system.stages] == stages
    assert system.summarizer == summarizer


def test_no_preset_changes_what_an_untrained_system_reads():
    [system] = choose_systems(["top5"], ModelChoices(preset="large"), HUB).values()
    assert system == named_system("top5", ModelChoices(), HUB) and system.stages[0].context == "fit"


@pytest.mark.parametrize("system", ["top5", "cascade"])
def test_windows_are_refused_where_they_cannot_be_pooled(system):
    with pytest.raises(UsageError, match="top5 answers from one list"):
        named_system(system, ModelChoices(context="windows"), HUB)


def test_each_subtask_can_have_its_own_system():
    systems = choose_systems(["1=top5", "mlm"], ModelChoices(), HUB)
    assert {subtask: system.name for subtask, system in systems.items()} == {"1": "top5", "*": "mlm"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["cascade"], "recam train cascade"),
        (["classifier"], "recam train classifier"),
        (["bert-s"], "recam train bert-s"),
        (["mln"], "mlm, electra, top5, classifier, cascade"),
        (["/models/lr=1"], "'/models/lr=1' is neither"),
        (["mlm", "top5"], "twice for every subtask"),
        (["1=mlm", "1=top5"], "twice for subtask 1"),
    ],
)
def test_a_wrong_system_gets_its_remedy(arguments, message):
    with pytest.raises(UsageError, match=message):
        choose_systems(arguments, ModelChoices(), HUB)


@pytest.mark.parametrize(("system", "is_used"), [("mlm", False), ("top5", True)])
def test_a_summarizer_that_nothing_reads_gets_a_notice(caplog, monkeypatch, system, is_used):
    monkeypatch.setattr(logging.getLogger("recam"), "propagate", True)
    [chosen] = choose_systems([system], ModelChoices(summarizer=HUB[3].name), HUB).values()
    assert (chosen.summarizer == HUB[3]) == is_used == ("--summarizer is not used" not in caplog.text)
