"""This package makes summaries with any sequence-to-sequence model, and decides which texts need one."""
