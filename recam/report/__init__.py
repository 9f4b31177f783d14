"""This package shows stored results to people, as text, HTML pages and pictures."""
