"""This package holds our own Pegasus, BART and T5, and the beam search that they share."""
