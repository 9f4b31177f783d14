"""This package turns text into token ids, on the CPU."""
