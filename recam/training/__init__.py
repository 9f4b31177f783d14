"""The Ray Train job, its loop, and the fitting of ensembles."""
