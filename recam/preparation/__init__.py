"""This package implements `recam data`, which fetches, checks, reshards and generates input."""
