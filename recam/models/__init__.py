"""This package tokenizes, batches and runs models on one device. It needs only torch and Transformers."""
