"""Our own Pegasus and BART, and their beam search."""
