"""This package holds the commands that run the jobs to measure or show them. The jobs know nothing of it."""
