"""This package defines the names, the columns and the input versions of slices of results."""
