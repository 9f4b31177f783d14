"""Showing stored results to people."""
