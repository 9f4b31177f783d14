"""Count the FLOP of the matrix products that a work cannot do without. Padding and second passes do not count."""

from recam.experiments.bench.peers import PlainMlm, PlainSummarizer
from recam.experiments.bench.timing import Rows
from recam.models.seq2seq.beam_config import BeamConfig
from recam.models.seq2seq.pegasus import Pegasus


def of_scoring(mlm: PlainMlm, rows: Rows) -> float:
    """Return the FLOP of scoring the rows, or 0 for an architecture that is not BERT's.

    Each row takes one pass, whose last layer makes keys and values only.
    """
    config = mlm.outline.config
    if not hasattr(config, "intermediate_size"):
        return 0
    width, lower_layers = config.hidden_size, config.num_hidden_layers - 1
    lengths = map(len, mlm.encode(mlm.texts(rows)))
    return sum(
        lower_layers * _layer(length, width, config.intermediate_size) + 4 * length * width**2 for length in lengths
    )


def of_summaries(summarizer: PlainSummarizer, beam_config: BeamConfig | None, rows: Rows) -> float:
    """Return the FLOP of summarizing the rows with beam search, or 0 if that is not known.

    It is known only if every summary has the same length, which fixes the number of steps.
    """
    config = summarizer.outline.config
    if not beam_config or beam_config.min_length != beam_config.max_length or not Pegasus.supports(config):
        return 0
    width, steps, total = config.d_model, beam_config.max_length - 1, 0.0
    for length in map(len, summarizer.inputs(rows)):
        keys_and_values = 4 * length * width**2
        step = 12 * width**2 + 4 * width * (config.decoder_ffn_dim + length + steps / 2)
        total += config.encoder_layers * _layer(length, width, config.encoder_ffn_dim)
        total += config.decoder_layers * (keys_and_values + beam_config.beams * steps * step)
        total += beam_config.beams * steps * 2 * width * config.vocab_size
    return total


def _layer(length: int, width: int, feed_forward: int) -> int:
    """Return the FLOP of one Transformer encoder layer on a sequence of `length` tokens."""
    return length * (8 * width**2 + 4 * width * (feed_forward + length))
