"""This package holds plain values, and the arithmetic on them. Nothing here does I/O."""
