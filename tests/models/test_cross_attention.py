"""An encoder-decoder projects a passage's keys and values once, however many options it scores."""

from contextlib import nullcontext

import torch
from torch.utils.flop_counter import FlopCounterMode

from recam.models import transformers_layers
from tests.helpers import load_stage, questions


def test_sharing_the_projections_saves_their_work_and_keeps_the_answer(t5, monkeypatch):
    stage = load_stage("likelihood", t5)
    [encoding] = encodings = stage.read(questions()[:1])

    def answer_and_work():
        with FlopCounterMode(display=False) as counter:
            [answer] = stage.answer(encodings)
        return answer.probabilities, counter.get_total_flops()

    shared, shared_work = answer_and_work()
    monkeypatch.setattr(transformers_layers, "_projected_once", lambda _, encoded, owners: nullcontext(encoded[owners]))
    repeated, repeated_work = answer_and_work()
    torch.testing.assert_close(shared, repeated, atol=1e-5, rtol=0)
    config = stage.processor.config
    per_token = 2 * 2 * config.num_decoder_layers * config.d_model * config.num_heads * config.d_kv
    tokens = len(stage.processor.prompt_ids(encoding))
    assert repeated_work - shared_work == (len(encoding.options) - 1) * tokens * per_token
