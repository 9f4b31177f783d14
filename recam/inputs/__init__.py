"""This package lists and reads users' files, and turns their rows into checked questions."""
