"""Read the generation settings that our beam search honours."""

from dataclasses import dataclass
from typing import Any

from transformers import GenerationConfig

_HONOURED = {
    *("num_beams", "length_penalty", "early_stopping", "no_repeat_ngram_size"),
    *("max_length", "max_new_tokens", "min_length", "min_new_tokens"),
    *("decoder_start_token_id", "eos_token_id", "forced_bos_token_id", "forced_eos_token_id"),
}
_WITHOUT_EFFECT = {
    *("bos_token_id", "pad_token_id", "use_cache", "transformers_version", "_from_model_config", "_commit_hash"),
    *("temperature", "top_k", "top_p", "typical_p", "output_attentions", "output_hidden_states"),
}


@dataclass(frozen=True)
class BeamConfig:
    """A `BeamConfig` holds a beam search's settings, as `generate` reads them. Lengths count the start token."""

    beams: int
    length_penalty: float
    early_stopping: bool | str
    no_repeat: int  # the length of a run of tokens that may not occur twice, or 0
    min_length: int
    max_length: int
    start: int
    end: int
    forced_first: int | None
    forced_last: int | None

    @classmethod
    def of(cls, settings: Any) -> "BeamConfig | None":
        """Convert a Transformers `GenerationConfig` to the settings of recam's own beam search.

        The result is None if it asks for what that search cannot do. The settings must state a greatest length.
        """
        defaults = GenerationConfig._get_default_generation_params()
        stated = {name: value for name, value in settings.to_dict().items() if value is not None}
        if any(stated[name] != defaults.get(name) for name in stated.keys() - _HONOURED - _WITHOUT_EFFECT):
            return None
        given = defaults | stated
        start, end, forced_last = map(given.get, ("decoder_start_token_id", "eos_token_id", "forced_eos_token_id"))
        if not (isinstance(start, int) and isinstance(end, int) and isinstance(forced_last, int | None)):
            return None
        greedy = given["num_beams"] == 1  # which is one beam that stops at its first end
        return cls(
            beams=given["num_beams"],
            length_penalty=given["length_penalty"],
            early_stopping=greedy or given["early_stopping"],
            no_repeat=given["no_repeat_ngram_size"],
            min_length=given["min_new_tokens"] + 1 if "min_new_tokens" in given else given["min_length"],
            max_length=given["max_new_tokens"] + 1 if "max_new_tokens" in given else given["max_length"],
            start=start,
            end=end,
            forced_first=given["forced_bos_token_id"],
            forced_last=forced_last,
        )

    def forced(self, length: int) -> int | None:
        """Return the token that must follow a summary's first `length` tokens, or None if the model may choose."""
        if length == self.max_length - 1 and self.forced_last is not None:
            return self.forced_last
        return self.forced_first if length == 1 else None
