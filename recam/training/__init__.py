"""This package trains systems: it holds the Ray Train job, its loop, and the fitting of ensembles."""
