"""`top5` (Shukla et al.) answers with the first of a masked LM's five likeliest words that is an option, if any is."""

from collections.abc import Sequence

from recam.core.text import as_seen
from recam.systems.mlm import Mlm


class Top5(Mlm):
    question_first = False

    def choose(self, options: Sequence[str], probabilities: Sequence[float], top_words: Sequence[str]) -> int | None:
        for word in top_words:
            # An uncased model knows no capitals. Between options that differ only in them, the likelier wins.
            matches = [index for index, option in enumerate(options) if as_seen(option).casefold() == word.casefold()]
            if matches:
                return max(matches, key=probabilities.__getitem__)
        return None
