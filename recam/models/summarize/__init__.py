"""Summaries from any sequence-to-sequence model, and which texts need one."""
