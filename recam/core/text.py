"""Normalize users' text to what a reader sees, whichever way a program has encoded it."""

import re
import unicodedata

UNKNOWN_LETTER = "\ufffd"  # stands in a summary for what the summarizer's vocabulary lacks

# Soft hyphens, zero-width spaces, word joiners, byte order marks and marks of direction.
_INVISIBLE = re.compile("[\u00ad\u200b\u200e\u200f\u202a-\u202e\u2060\u2066-\u2069\ufeff]")
# After Latin text a joiner only shapes ligatures. In Persian, Hindi or an emoji it is part of the spelling.
_IDLE_JOINERS = re.compile("(?<![^\x00-\u024f])[\u200c\u200d]+")
_LIGATURES = {code: unicodedata.normalize("NFKC", chr(code)) for code in range(0xFB00, 0xFB07)}
# No-break, thin and wide spaces. A model would read their bytes, and the next word as if no space came before it.
_TYPESET_SPACE = re.compile(r"[^\S\x00-\x7f]")


def as_seen(text: str) -> str:
    """Return the text with composed accents and plain spaces, and without ligatures or invisible characters."""
    # Nearly all text is plain already, and these checks are far quicker than the searches below.
    if text.isascii() or (text.isprintable() and unicodedata.is_normalized("NFKC", text)):
        return text
    visible = _IDLE_JOINERS.sub("", _INVISIBLE.sub("", text))
    return unicodedata.normalize("NFC", _TYPESET_SPACE.sub(" ", visible).translate(_LIGATURES))
