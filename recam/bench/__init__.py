"""Benchmarks against peers, and the rows and models that they run on."""
