"""From text to token ids, on the CPU."""
