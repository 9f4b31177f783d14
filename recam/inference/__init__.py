"""Choosing and loading a system, and answering in this process. No Ray."""
