"""This package works out metrics, comparisons and status from finished runs, with no model."""
