"""Make models with random weights, for where no hub can be reached. They take as long to run as real ones."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from random import Random
from typing import Any

import torch
import transformers as hf
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from recam.core.errors import UsageError, first_line
from recam.core.presets import PRESETS
from recam.core.records import Question
from recam.models.pretrained import load_pretrained
from recam.models.sample_text import sample_rows

NEW_TOKENS = 28  # a random model never chooses to end, so its summaries get the length of a dev question
TOP5_COVERAGE = 0.83  # of the dev rows, by untrained RoBERTa-large
_FAVOURITE = "certainty"
_PAPER = PRESETS["paper"]
KNOWN_CONFIGS: dict[str, dict[str, Any]] = {
    _PAPER.model: {
        "model_type": "roberta",
        "vocab_size": 50265,
        "hidden_size": 1024,
        "num_hidden_layers": 24,
        "num_attention_heads": 16,
        "intermediate_size": 4096,
        "max_position_embeddings": 514,
        "type_vocab_size": 1,
    },
    _PAPER.summarizer: {
        "model_type": "pegasus",
        "vocab_size": 96103,
        "encoder_layers": 16,
        "decoder_layers": 16,
        "max_position_embeddings": 512,
        "activation_function": "relu",
        "scale_embedding": True,
    },
}


def write_masked_lm(config: dict[str, Any], rows: Sequence[Question], folder: Path) -> None:
    """Save a masked LM with random weights, and a tokenizer for the rows' words, to `folder`.

    Its likeliest word is always the one that `with_real_coverage` puts among the options.
    """
    model = _random(hf.AutoModelForMaskedLM, config)
    tokenizer = _word_tokenizer(model.config, rows, "<s> $A </s>")
    if (bias := model.get_output_embeddings().bias) is not None:
        bias.data[tokenizer.convert_tokens_to_ids(_FAVOURITE)] = 10
    _save(model, tokenizer, folder)


def with_real_coverage(rows: Sequence[Question]) -> list[Question]:
    """Return the rows, with the word that a benchmark's random model always predicts put among some rows' options.

    It replaces the first option, in the share of rows where a real model's top five words hold an option. Otherwise a
    random model's top five words would hold no option, and every row would go to the classifier.
    """
    covered = set(Random(0).sample(range(len(rows)), round(TOP5_COVERAGE * len(rows))))
    return [
        replace(row, options=(_FAVOURITE, *row.options[1:])) if index in covered else row
        for index, row in enumerate(rows)
    ]


def write_summarizer(config: dict[str, Any], rows: Sequence[Question], folder: Path) -> None:
    """Save a random summarizer to `folder`, which searches as Pegasus-XSum does but always for NEW_TOKENS tokens."""
    model = _random(hf.AutoModelForSeq2SeqLM, config)
    tokens = {name: getattr(model.config, name) for name in ("decoder_start_token_id", "pad_token_id", "eos_token_id")}
    lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    model.generation_config = hf.GenerationConfig(num_beams=8, length_penalty=0.6, **lengths, **tokens)
    _save(model, _word_tokenizer(model.config, rows, "$A </s>"), folder)


def write_classifier(masked_lm: Path, folder: Path) -> None:
    """Save a classifier to `folder` that has the masked LM's layers under a random head."""
    torch.manual_seed(0)
    _save(*load_pretrained(hf.AutoModelForSequenceClassification, masked_lm, torch.float32, new_head=True), folder)


def _random(auto_class: Any, config: dict[str, Any]) -> Any:
    """Build a model from its config, with seeded random weights."""
    torch.manual_seed(0)
    try:
        model = auto_class.from_config(hf.AutoConfig.for_model(**config), dtype=torch.float32)
    except (ValueError, TypeError) as error:
        raise UsageError(f"{auto_class.__name__} cannot be built from that config: {first_line(error)}.") from error
    # Biases start at 0 and scales at 1, and code that forgot them would give the same answers.
    for weight in model.parameters():
        if weight.ndim == 1:
            weight.data += 0.02 * torch.randn_like(weight)
    return model


def _save(model: Any, tokenizer: Any, folder: Path) -> None:
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def _word_tokenizer(config: Any, rows: Sequence[Question], template: str) -> Any:
    """Return a tokenizer with one token for each word of the rows.

    The model's other tokens are one word each too, so that a summary keeps its length.
    """
    splitter = pre_tokenizers.Whitespace()
    texts = [text for row in rows for text in (*row.options, row.text, row.passage)]
    texts += [row["article"] for row in sample_rows()]  # which a model is checked on as it loads
    words = dict.fromkeys([_FAVOURITE, *(word for text in texts for word, _ in splitter.pre_tokenize_str(text))])
    fixed = {config.pad_token_id: "<pad>", config.eos_token_id or 2: "</s>"}
    fillers = (f"the{number}" for number in range(config.vocab_size))
    others = iter(dict.fromkeys(["<s>", "<unk>", "<mask>", *words, *fillers]))
    vocabulary = {fixed.get(token) or next(others): token for token in range(config.vocab_size)}
    backend = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    backend.pre_tokenizer = splitter
    frame = [(token, vocabulary[token]) for token in ("<s>", "</s>")]
    backend.post_processor = processors.TemplateProcessing(template, special_tokens=frame)
    special = {"bos": "<s>", "eos": "</s>", "pad": "<pad>", "unk": "<unk>", "mask": "<mask>"}
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=backend, **{f"{role}_token": token for role, token in special.items()}
    )
