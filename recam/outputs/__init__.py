"""This package holds the folders that jobs write, and the rules by which their contents are replaced."""
