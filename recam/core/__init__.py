"""Plain values, and arithmetic on them. Nothing here does I/O."""
