"""This package is the Ray Data job that scores a corpus."""
