"""The Ray Data job that scores a corpus."""
