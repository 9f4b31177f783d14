"""Implements `recam data`, which fetches, checks, reshards and generates input."""
