"""This module answers one question in this process, and shows what the answer rests on."""

from dataclasses import asdict
from typing import Any

import torch

from recam.core.errors import UsageError
from recam.core.formats import FORMAT_VERSION, SystemSpec
from recam.core.options import LoadOptions
from recam.core.records import Answer, Question
from recam.inference.choose import choose_settings
from recam.inference.salience import salient_words
from recam.inputs.questions import all_usable
from recam.models.pretrained import set_transformers_verbosity
from recam.models.runtime import Runtime
from recam.storage import weights
from recam.systems.chain import Scorer
from recam.systems.probabilities import likeliest


def explain(question: Question, options: LoadOptions) -> tuple[dict[str, Any], SystemSpec]:
    """Return a question's answer with how much each word mattered to it, and the system that gave the answer."""
    set_transformers_verbosity(options.verbose)
    system = choose_settings(options).system_for(question.subtask)
    if not system:
        raise UsageError(f"No --system is given for subtask {question.subtask}.")
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    scorer = Scorer(weights.opened, Runtime(device, torch.float32, differentiable=True))
    [answer] = all_usable(scorer.answer(system, [question]))
    chain = system.chains[0]
    decided_by = answer.decided_by
    if system.ensemble and len(chain.stages) > 1:  # an ensemble's answer does not name its first member's stage
        [member_answer] = scorer.answer(chain, [question])
        decided_by = member_answer.decided_by if isinstance(member_answer, Answer) else None
    spec = next((spec for spec in chain.stages if spec.name == decided_by), chain.stages[-1])
    stage = scorer.stage(spec, chain.summarizer)
    explained = likeliest(answer.probabilities) if answer.prediction is None else answer.prediction
    words = salient_words(stage, stage.read([question])[0], explained)
    return {
        "format_version": FORMAT_VERSION,
        "system": system.name,
        "question": question.shown_text,
        "options": question.options,
        "label": question.label,
        **asdict(answer),
        "explained": explained,
        "words": list(map(asdict, words)),
    }, system
